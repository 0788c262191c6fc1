"""Measures the server under load, against a stock diffusers loop in the same run.

    python benchmarks/load.py [--clients 16] [--rounds 4] [--plan FILE] [--modes manual speed] [--device cpu]

Each client is the openai SDK, and sends its next request when it has the last one's image. Clients, server and
worker share the machine. The plan comes from `impasto tune --speedup 6`, and has seen none of these prompts.
A first burst is one request from each client, with nothing skipped, sent as soon as a new server is ready.
"""

import argparse
import asyncio
import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import openai
from plans import FIRST_SEED, PROMPTS, psnr, tune, unseen_prompts

from contenders import SCENES, STANDARD_CALL, Contender, interval, setting, stock

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
import serving
from serving import Server, image_of

serving.PATIENCE = 900  # the first compilation takes minutes

SCORED = 16  # images a round, which stock makes too
EXACT = {"quality": "exact"}
FIRST_BURSTS = {"manual": "the first burst", "speed": "speed mode, the first burst"}
# Each method's performance mode, its fields, and the requests that a client sends in a round.
METHODS = {
    "nothing skipped": ("manual", EXACT, 1),
    "the plan": ("manual", {"quality": "low"}, 4),
    "speed mode, nothing skipped": ("speed", EXACT, 2),
    "speed mode, block cache with the servers' defaults": ("speed", {"cache_dit_params": {}}, 2),
    "speed mode, the plan": ("speed", {"quality": "low"}, 8),
}


async def under_load(url, clients, samples, fields):
    """The seconds that it all took, and each sample's latency and image."""
    waiting, answers = list(enumerate(samples))[::-1], {}

    async def client(sdk):
        while waiting:
            number, (prompt, seed) = waiting.pop()
            start = time.perf_counter()
            reply = await sdk.images.generate(prompt=prompt, extra_body=STANDARD_CALL | fields | {"seed": seed})
            answers[number] = time.perf_counter() - start, reply.data[0]

    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as sdk:
        start = time.perf_counter()
        await asyncio.gather(*(client(sdk) for _ in range(clients)))
        return time.perf_counter() - start, [answers[number] for number in range(len(samples))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--plan", help="one that was tuned already")
    parser.add_argument("--modes", nargs="+", choices=FIRST_BURSTS, default=list(FIRST_BURSTS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    prompts = unseen_prompts(SCORED * options.rounds)
    methods = {name: method for name, method in METHODS.items() if method[0] in options.modes}
    stock_seconds, found = [], defaultdict(lambda: {"seconds": 0, "latencies": [], "psnrs": [], "ratios": []})

    def samples_from(first):
        count = max(SCORED, options.clients * max(each for *_, each in methods.values()))
        return [(prompts[(first + i) % len(prompts)], FIRST_SEED + first + i) for i in range(count)]

    def record(name, seconds, answers, theirs):
        found[name]["seconds"] += seconds
        found[name]["ratios"].append(statistics.fmean(stock_seconds[-SCORED:]) * len(answers) / seconds)
        found[name]["latencies"] += [latency for latency, _ in answers]
        pairs = zip(answers, theirs, strict=False)
        found[name]["psnrs"] += [psnr(np.asarray(image_of(a)), b["pixels"]) for (_, a), b in pairs]

    with tempfile.TemporaryDirectory() as folder:
        plan = options.plan or tune(
            SCENES, STANDARD_CALL, 6, options.device, [f"--prompt-path={PROMPTS}"], Path(folder)
        )
        # The prompts repeat, and stock encodes each every time.
        flags = ["--plan", f"low={plan}", "--dit-precision=fp32", "--embedding-cache-mb=0"]
        with contextlib.ExitStack() as stack:
            servers, bursts = {}, {}
            for mode in options.modes:
                server = Server(
                    stack.enter_context(tempfile.TemporaryDirectory()), SCENES, *flags, device=options.device
                )
                server.command.append(f"--performance-mode={mode}")
                servers[mode] = stack.enter_context(server)
                burst = under_load(server.url, options.clients, samples_from(0)[: options.clients], EXACT)
                bursts[FIRST_BURSTS[mode]] = asyncio.run(burst)
            for mode, fields, _ in methods.values():  # so that each has learnt its batch size
                asyncio.run(under_load(servers[mode].url, options.clients, [(prompts[0], 0)] * options.clients, fields))
            peer = Contender(stock, SCENES, options.device)
            peer(prompt=prompts[0], seed=0, **STANDARD_CALL)
            for first in range(0, len(prompts), SCORED):
                samples = samples_from(first)
                theirs = [peer(prompt=prompt, seed=seed, **STANDARD_CALL) for prompt, seed in samples[:SCORED]]
                stock_seconds += [sample["seconds"] for sample in theirs]
                for name, burst in bursts.items() if first == 0 else ():
                    record(name, *burst, theirs)
                for name, (mode, fields, each) in methods.items():
                    asked = samples[: max(SCORED, options.clients * each)]
                    record(name, *asyncio.run(under_load(servers[mode].url, options.clients, asked, fields)), theirs)
            peer.close()

    alone = statistics.fmean(stock_seconds)
    print(f"{setting(options.device)}; {options.clients} clients; stock takes {alone:.2f} s an image\n")
    print("| Method | Requests | Throughput (range of rounds) | p50 | p99 | Mean PSNR (95% interval) | Worst |")
    print("|---|---|---|---|---|---|---|")
    for name, figures in found.items():
        latencies, psnrs, ratios = figures["latencies"], figures["psnrs"], figures["ratios"]
        speed = f"{alone * len(latencies) / figures['seconds']:.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
        p50, p99 = np.percentile(latencies, [50, 99])
        fidelity = "{:.1f} dB ({:.1f} to {:.1f})".format(statistics.fmean(psnrs), *interval(psnrs))
        print(f"| {name} | {len(latencies)} | {speed} | {p50:.1f} s | {p99:.1f} s | {fidelity} | {min(psnrs):.1f} dB |")


if __name__ == "__main__":
    main()

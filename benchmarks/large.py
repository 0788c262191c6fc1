"""Times a large model's steps against stock diffusers and cache-dit. The weights are random: nothing downloads.

    python benchmarks/large.py flux|wan|wide|tiny-flux|tiny-wan [--device cuda] [--rounds N] [--steps N]
        [--only NAME ...] [--output-file FILE]

flux is FLUX.1 (12B) at 1024 x 1024, and needs 80 GB. wan is Wan 2.1 (1.3B) at 832 x 480 x 81, left undecoded. wide has
FLUX's blocks 1,024 wide, for a CPU. The contenders take turns. The error is the last latent's, relative to stock's.
"""

import argparse
import contextlib
import dataclasses
import fcntl
import functools
import json
import multiprocessing
import os
import resource
import statistics
import tempfile
import threading
import time
import traceback
from pathlib import Path

import diffusers
import torch
import torch._dynamo
import transformers
from torch.utils.flop_counter import FlopCounterMode

from impasto.bench.report import format_speedup, speedup
from impasto.utils.files import write_text

from contenders import setting
from large_models import PROMPT, RECIPES

STOCK = "stock diffusers"
BLOCK_CACHE = dict(Fn_compute_blocks=1, residual_diff_threshold=0.24, max_warmup_steps=4, max_continuous_cached_steps=3)
SPEED = dict(performance_mode="speed")

for library in (diffusers, transformers):
    library.utils.logging.disable_progress_bar()
    library.utils.logging.set_verbosity_error()


class ContenderGroup:
    """The contenders of one process, which share one copy of the denoiser's weights."""

    def __init__(self, recipe, folder, device):
        self.recipe, self.folder, self.device = recipe, folder, device
        self.dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self.weights = recipe.denoiser_on(device, self.dtype)
        self._engines = {}

    def stock(self, compile=None, cache=False, offload=False):
        denoiser = self.weights if offload else self.recipe.sharing_weights(self.weights)
        kind = type(self.recipe.pipeline, (getattr(diffusers, self.recipe.pipeline),), {})  # cache-dit patches it
        dtypes = {"default": self.dtype} | ({"vae": torch.float32} if "num_frames" in self.recipe.call else {})
        pipe = kind.from_pretrained(self.folder, transformer=denoiser, dtype=dtypes)
        if offload:
            fastest = dict(use_stream=True, record_stream=True, non_blocking=True)
            denoiser.enable_group_offload(torch.device(self.device), num_blocks_per_group=1, **fastest)
        pipe.to(self.device)
        pipe.set_progress_bar_config(disable=True)
        if cache:
            import cache_dit

            separate = "num_frames" in self.recipe.call
            cache_dit.enable_cache(
                pipe, cache_config=cache_dit.DBCacheConfig(enable_separate_cfg=separate, **BLOCK_CACHE)
            )
        if compile == "whole":
            denoiser.compile(dynamic=False)
        elif compile:
            denoiser.compile_repeated_blocks(dynamic=False)
        return lambda **call: pipe(PROMPT, generator=torch.Generator().manual_seed(1), **call)

    def impasto(self, request=None, **options):
        from impasto.engine.engine import Engine
        from impasto.engine.open_model import open_model

        if (key := str(options)) not in self._engines:
            warmup = self._request(self.recipe.call | {"num_inference_steps": 2})
            precision = "bf16" if self.device == "cuda" else "fp32"
            common = dict(device=self.device, dit_precision=precision, batching_max_size=2, embedding_cache_mb=0)
            processor = open_model(dict(model_path=self.folder, warmup_request=warmup, **common, **options))
            # Load options rearrange, quantize or move the weights, so each set has its own process.
            denoiser = self.weights if options else self.recipe.sharing_weights(self.weights)
            self._engines[key] = Engine(processor, components={"transformer": denoiser})
            for choice in self._engines[key].stats()["speed"]:
                print(f"{options}: {choice}", flush=True)
        return lambda **call: self._engines[key].generate(PROMPT, seed=1, **self._request(call), **request or {})

    def _request(self, call):
        extra = {key: call[key] for key in ("output_type", "callback_on_step_end") if key in call}
        return {key: call[key] for key in call.keys() - extra} | {"diffusers_kwargs": extra}


# For each contender: its process, the method of ContenderGroup that builds it, and that method's arguments.
CONTENDERS = {
    STOCK: (0, "stock", {}),
    "stock, blocks compiled": (0, "stock", dict(compile="blocks")),
    "stock, compiled whole": (0, "stock", dict(compile="whole")),
    "Impasto": (0, "impasto", {}),
    "Impasto, speed mode": (1, "impasto", SPEED),
    "Impasto, speed mode, FP8 matmuls": (2, "impasto", SPEED | dict(quantization="fp8-matmul")),
    "Impasto, speed mode, int8 matmuls": (5, "impasto", SPEED | dict(quantization="int8-matmul")),
    "cache-dit": (0, "stock", dict(cache=True)),
    "cache-dit, blocks compiled": (0, "stock", dict(cache=True, compile="blocks")),
    "Impasto, speed mode, block cache": (1, "impasto", SPEED | dict(request=dict(cache_config=BLOCK_CACHE))),
    "stock, group offload": (3, "stock", dict(offload=True)),
    "Impasto, layerwise offload": (4, "impasto", dict(dit_layerwise_offload=True)),
}
FROM_THE_HOST = {2, 3, 4, 5}  # processes whose weights start in host memory
GPU_ONLY = {2, 3, 4}
BUILD_SECONDS = 120  # the longest wait for the other processes' weights, in case one has died


def measure(run, call, device):
    marks, last = [], {}

    def on_step(pipe, index, timestep, tensors):
        marks.append(torch.cuda.Event(enable_timing=True) if device == "cuda" else time.perf_counter())
        if device == "cuda":
            marks[-1].record()
        last.update(tensors)
        return {}

    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    run(**call, callback_on_step_end=on_step)
    latent = last["latents"].float().cpu()
    seconds = time.perf_counter() - start
    if device == "cuda":
        span, peak = marks[0].elapsed_time(marks[-1]), torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
    else:
        span, peak = (marks[-1] - marks[0]) * 1000, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return dict(step=span / (len(marks) - 1), seconds=seconds, peak=peak / 2**30, latent=latent.numpy())


def serve(pipe, built, names, recipe, folder, device):
    os.environ.update(CACHE_DIT_LOG_LEVEL="error", TQDM_DISABLE="1")
    group, runs = None, {}
    if CONTENDERS[names[0]][0] in FROM_THE_HOST:  # first, as the device has no room for every process's copy
        with device_lock(folder):
            group = ContenderGroup(recipe, folder, device)
            group.weights.cpu()
            torch.cuda.empty_cache()
    if built:
        with contextlib.suppress(threading.BrokenBarrierError):
            built.wait(BUILD_SECONDS)
    group = group or ContenderGroup(recipe, folder, device)

    def prepare(name):
        start, (_, method, arguments) = time.perf_counter(), CONTENDERS[name]
        with device_lock(folder):
            run = functools.partial(measure, getattr(group, method)(**arguments), device=device)
            run(recipe.call | {"num_inference_steps": 6 if "cache" in name else 2})
        print(f"{name}: ready in {time.perf_counter() - start:.0f} s", flush=True)
        return run

    for name in names:
        runs[name] = attempt(name, prepare, name)
    pipe.send(None)
    while name := pipe.recv():
        pipe.send(runs[name] and attempt(name, runs[name], recipe.call) if name in runs else matrix_rate(group))


def attempt(name, function, argument):
    """Return None on failure, so that the other contenders are still measured."""
    try:
        return function(argument)
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
    torch.cuda.empty_cache()


@contextlib.contextmanager
def device_lock(folder):
    """Hold the device except while compiling, so that no other process disturbs the timings of autotuning."""
    with open(os.path.join(folder, "device.lock"), "w") as file:

        def acquire(_=None):
            fcntl.flock(file, fcntl.LOCK_EX)

        def release(_=None):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            fcntl.flock(file, fcntl.LOCK_UN)

        compiling = torch._dynamo.callback_handler
        compiling.register_start_callback(release)
        compiling.register_end_callback(acquire)
        acquire()
        try:
            yield
        finally:
            compiling.remove_start_callback(release)
            compiling.remove_end_callback(acquire)


def matrix_rate(group):
    """Return the FLOP/s of square matmuls, sustained for as long as a request takes, since a hot GPU slows down."""
    size = 8192 if group.device == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=group.device, dtype=group.dtype)
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < 2:
        count += len([a @ b for _ in range(3)])
        float((a[0] @ b[0]).item())
    return 2 * size**3 * count / (time.perf_counter() - start)


def operations_in_a_step(recipe, folder):
    """Count the FLOPs of a step's matmuls and attention, on meta tensors."""
    real, counts = recipe.denoiser_on("meta", torch.float32), []
    forward = real.forward

    def counted(**arguments):
        with FlopCounterMode(display=False) as counter:
            output = forward(**{k: v.to("meta") if torch.is_tensor(v) else v for k, v in arguments.items()})
        counts.append(counter.get_total_flops())
        return (torch.zeros(output[0].shape),)

    real.forward = counted
    pipe = getattr(diffusers, recipe.pipeline).from_pretrained(folder, transformer=real)
    pipe.__class__ = type(recipe.pipeline, (type(pipe),), {"_execution_device": torch.device("cpu")})
    pipe.set_progress_bar_config(disable=True)
    pipe(PROMPT, **recipe.call | {"num_inference_steps": 2, "output_type": "latent"})
    return sum(counts) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=RECIPES)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="of a request, at least 2")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help="contenders besides stock")
    parser.add_argument("--output-file", type=Path, help="JSON, written after each round")
    options = parser.parse_args()
    recipe, context = RECIPES[options.model], multiprocessing.get_context("spawn")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.steps is not None:
        if options.steps < 2:
            parser.error("--steps must be at least 2, since a step is timed from the end of the one before")
        recipe = dataclasses.replace(recipe, call=recipe.call | {"num_inference_steps": options.steps})
    names = [name for name in CONTENDERS if name in (STOCK, *(options.only or CONTENDERS))]
    names = [name for name in names if CONTENDERS[name][0] not in GPU_ONLY or options.device == "cuda"]
    pipes, found, rates = {}, {name: [] for name in names}, []

    def ask(group, question):
        """Return None if the process has died. The question None ends it."""
        with contextlib.suppress(EOFError, OSError):
            pipes[group].send(question)
            return question and pipes[group].recv()

    with tempfile.TemporaryDirectory() as folder:
        recipe.save_all_but_weights(folder)
        groups = dict.fromkeys(CONTENDERS[name][0] for name in names)
        built = context.Barrier(len(groups)) if options.device == "cuda" else None
        for group in groups:
            pipes[group], theirs = context.Pipe()
            own = [name for name in names if CONTENDERS[name][0] == group]
            context.Process(
                target=serve, args=(theirs, built, own, recipe, folder, options.device), daemon=True
            ).start()
            theirs.close()
            if options.device == "cpu":  # or one process's compiling would disturb another's autotuning
                pipes[group].poll(None)
        operations = operations_in_a_step(recipe, folder)
        for pipe in pipes.values():
            with contextlib.suppress(EOFError):
                pipe.recv()
        for _ in range(options.rounds):
            for name in names:
                found[name].append(run := ask(CONTENDERS[name][0], name))
                if run:
                    print(f"{name}: {run['step']:.1f} ms a step, {run['peak']:.1f} GiB", flush=True)
            rates.append(ask(0, "matrix rate"))
            results = summarize(found)
            if options.output_file:
                write_text(options.output_file, json.dumps(results, indent=2))
        for group in pipes:
            ask(group, None)
    if results and all(rates):
        report(results, operations, statistics.median(rates), options.device)
    if failed := [name for name, runs in found.items() if not all(runs)]:
        raise SystemExit(f"These failed: {'; '.join(failed)}")


def summarize(found):
    """Return the figures of each contender that has run in every round. There are none if stock has not."""
    if not all(stock := found[STOCK]):
        return {}
    expected = torch.tensor(stock[0]["latent"])
    return {
        name: dict(
            rounds=len(runs),
            step_ms=statistics.median(run["step"] for run in runs),
            seconds=statistics.median(run["seconds"] for run in runs),
            step_speedup=speedup(*([run["step"] for run in each] for each in (stock, runs))),
            request_speedup=speedup(*([run["seconds"] for run in each] for each in (stock, runs))),
            peak_gib=max(run["peak"] for run in runs),
            error=float((torch.tensor(runs[-1]["latent"]) - expected).norm() / expected.norm()),
        )
        for name, runs in found.items()
        if all(runs)
    }


def report(results, operations, rate, device):
    card = f"{torch.cuda.get_device_name()}; " if device == "cuda" else ""
    print(f"\n{card}{setting(device)}")
    print(f"A step is {operations / 1e12:.3g} TFLOP, and products run at {rate / 1e12:.3g} TFLOP/s\n")
    print("| Method | A step | Speed (range of rounds) | Share of the matrix rate | A request | Peak memory | Error |")
    print("|---|---|---|---|---|---|---|")
    for name, each in results.items():
        share = "" if "cache" in name else f"{operations / rate / each['step_ms'] * 1000:.0%}"
        row = "| {name} | {step_ms:.1f} ms | {speed} | {share} | {seconds:.2f} s | {peak_gib:.1f} GiB | {error:.1e} |"
        print(row.format(name=name, speed=format_speedup(each["step_speedup"]), share=share, **each))


if __name__ == "__main__":
    main()

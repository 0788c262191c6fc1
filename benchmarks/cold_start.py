"""Measures a start in the speed mode against a plain load, and how long a call of a new form holds up another job.

    python benchmarks/cold_start.py scenes|full-width [--rounds 3] [--device cpu] [--keep FOLDER] [--no-stall]

Each start is a new process, timed from its launch until the engine is ready. The first start in the speed mode has an
empty cache, unless `--keep` names the folder of an earlier run. `full-width` is FLUX.1 with one block of each kind, its
real VAE and random weights. The new form is a prompt of one token, which kernels for dynamic sizes do not serve.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCENES_CALL = dict(height=64, width=64, max_sequence_length=8, true_cfg_scale=3.0, negative_prompt="")
CALLS = {
    "scenes": SCENES_CALL | dict(num_inference_steps=50),
    "full-width": dict(height=256, width=256, max_sequence_length=64, num_inference_steps=4),
}


def model_folder(model, scratch):
    if model == "scenes":
        return Path(__file__).with_name("scenes-flux")
    if not (folder := scratch / model).exists():
        from dataclasses import replace

        import torch

        from impasto.utils.libraries import configure_libraries

        configure_libraries()
        from large_models import RECIPES

        recipe = replace(RECIPES["flux"], config=RECIPES["flux"].config | dict(num_layers=1, num_single_layers=1))
        recipe.save_all_but_weights(folder)
        recipe.denoiser_on("cpu", torch.float32).save_pretrained(folder / "transformer")
    return folder


def seconds_of(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def longest_step(engine, call, done=lambda: True):
    """Run requests until `done`, and return the longest wait between two steps of one."""
    waits = []
    while not waits or not done():
        times = [time.perf_counter()]
        engine.submit("a red ring", **call, listener=lambda _, times=times: times.append(time.perf_counter())).result()
        waits += [later - earlier for earlier, later in itertools.pairwise(times)]
    return max(waits)


def stalls(engine, call):
    """Return a job's longest wait: alone, and while a new form first arrives, is compiled, and is first used."""

    def beside_new_form():
        job = engine.submit("a blue cross", **call | dict(max_sequence_length=1))
        return longest_step(engine, call, job.done)

    found = {"alone": longest_step(engine, call), "as a new form arrives": beside_new_form()}
    started = time.perf_counter()
    found["while it is compiled"] = longest_step(engine, call)
    while engine.stats().get("compiling"):
        time.sleep(0.1)
    found["(the compilation took)"] = time.perf_counter() - started
    return found | {"as it is first used": beside_new_form()}


def serve(settings):
    """The child process: load, then time what `settings` asks for."""
    from impasto import Engine

    call, found = settings["call"], {}
    with Engine.from_pretrained(settings["folder"], **settings["options"]) as engine:
        found["ready"] = time.time() - settings["launched"]
        for name, prompt in [("first request", "a red ring"), ("second request", "a pink cross")]:
            found[name] = seconds_of(lambda prompt=prompt: engine.generate(prompt, **call))
        print(json.dumps(stalls(engine, call | dict(output_type="latent")) if settings["stalls"] else found))


def start(folder, call, options, cache, stalls=False):
    settings = dict(folder=str(folder), call=call, options=options, stalls=stalls, launched=time.time())
    env = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    command = [sys.executable, __file__, "--child", json.dumps(settings)]
    done = subprocess.run(command, env=env | {"IMPASTO_CACHE_DIR": str(cache)}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=CALLS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="keep the model and the cache in this folder")
    parser.add_argument("--no-stall", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch, call = options.keep or Path(temporary), CALLS[options.model]
        folder, cache = model_folder(options.model, scratch), scratch / f"{options.model}-cache"
        plain = dict(device=options.device)
        speed = plain | dict(performance_mode="speed", warmup_request=call | dict(num_inference_steps=2))
        rows = {} if cache.exists() else {"speed mode, first start": [start(folder, call, speed, cache)]}
        for _ in range(options.rounds):
            rows.setdefault("plain load", []).append(start(folder, call, plain, cache))
            rows.setdefault("speed mode, later start", []).append(start(folder, call, speed, cache))
        print("| Start | Ready | First request | Second request |\n|---|---|---|---|")
        for name, starts in rows.items():
            columns = [[each[column] for each in starts] for column in starts[0]]
            cells = (f"{statistics.median(times):.3g} s ({min(times):.3g} to {max(times):.3g})" for times in columns)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if not options.no_stall:
            print("\n| A job's longest wait for a step | |\n|---|---|")
            for name, seconds in start(folder, call, speed, cache, stalls=True).items():
                print(f"| {name} | {seconds:.3g} s |")


if __name__ == "__main__":
    serve(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--child"] else main()

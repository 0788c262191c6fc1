"""The implementations that the benchmarks compare: stock diffusers, cache-dit and Impasto.

Each runs in its own process, so that none shares threads, patches or memory with another.
"""

import multiprocessing
import os
import platform
import random
import resource
import statistics
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

from impasto.runtime.host import cpu_name
from impasto.utils.libraries import configure_libraries

configure_libraries()  # in the baselines too, where bitsandbytes would fetch a kernel

SCENES = str(Path(__file__).with_name("scenes-flux"))
STANDARD_CALL = dict(
    height=64, width=64, max_sequence_length=8, num_inference_steps=50, true_cfg_scale=3.0, negative_prompt=""
)


def stock(model, device, cache=None, compiled=False):
    """Return a function that generates with stock diffusers, with cache-dit if `cache` gives its settings."""
    import diffusers
    import torch

    pipe = diffusers.DiffusionPipeline.from_pretrained(model, dtype=torch.float32).to(device)
    pipe.set_progress_bar_config(disable=True)
    if compiled and not cache:
        (pipe.components.get("transformer") or pipe.unet).compile()
    if cache:
        import cache_dit

        order = cache.pop("taylorseer_order", None)
        cache_dit.enable_cache(
            pipe,
            cache_config=cache_dit.DBCacheConfig(enable_separate_cfg=True, **cache),
            calibrator_config=cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=order) if order else None,
        )
        if compiled:  # the cache's decisions lie between the blocks
            pipe.transformer.compile_repeated_blocks()

    def run(seed, **call):
        """A list of seeds, with a list of prompts, makes a batch."""
        many = isinstance(seed, list)
        generator = (
            [torch.Generator().manual_seed(each) for each in seed] if many else torch.Generator().manual_seed(seed)
        )
        if many and "prompt" not in call:
            call["batch_size"] = len(seed)
        if many and "negative_prompt" in call:
            call["negative_prompt"] = [call["negative_prompt"]] * len(seed)
        output = pipe(generator=generator, **call)
        outputs = (output.frames * 255).round().astype(np.uint8) if "frames" in output else output.images
        return outputs if many else outputs[0]

    return run


def impasto(model, device, options=None):
    from impasto import Engine

    # Methods share an engine and its prompts, which stock encodes every time.
    engine = Engine.from_pretrained(model, device=device, dit_precision="fp32", embedding_cache_mb=0, **options or {})

    def run(seed, **call):
        many = isinstance(seed, list)  # which count up by one, as a request's do
        if many and "prompt" not in call:
            call["num_outputs_per_prompt"] = len(seed)
        result = engine.generate(seed=seed[0] if many else seed, **call)
        outputs = result.frames or result.images
        return outputs if many else outputs[0]

    return run


def _serve(pipe, factory, args):
    os.environ.update(CACHE_DIT_LOG_LEVEL="error", TQDM_DISABLE="1", DIFFUSERS_VERBOSITY="error")
    run = factory(*args)
    while call := pipe.recv():
        start = time.perf_counter()
        output = run(**call)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if platform.system() == "Darwin" else 2**10)
        pipe.send(dict(seconds=seconds, stages=getattr(run, "stages", None), pixels=np.asarray(output), peak_mb=peak))


class Contender:
    """A child process that runs `factory(*args)`. Calling it returns one generation's time, pixels and memory."""

    def __init__(self, factory, *args):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, factory, args), daemon=True)
        self._process.start()
        theirs.close()

    def __call__(self, **call):
        self._pipe.send(call)
        return self._pipe.recv()

    def close(self):
        self._pipe.send(None)
        self._process.join()


def interval(values, statistic=statistics.fmean):
    """Return a 95% bootstrap confidence interval."""
    draw = random.Random(0)
    estimates = sorted(statistic(draw.choices(values, k=len(values))) for _ in range(2000))
    return estimates[50], estimates[-51]


def setting(device):
    """Describe the hardware and library versions, for the head of a report."""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "diffusers"))
    return f"device {device}; {cpu_name()}, {os.cpu_count()} cores; {libraries}"

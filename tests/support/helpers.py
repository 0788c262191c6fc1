"""Constants and helpers that tests of every area use: stock diffusers as the reference, comparisons, and hooks."""

import functools
import re
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import diffusers
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

ROOT = Path(__file__).parents[2]
CIFAR = dict(model_path="google/ddpm-cifar10-32", revision="267b167dc01f0e4e61923ea244e8b988f84deb80")
PROMPT = "a large red ring on sand"
STANDARD_CALL = dict(
    height=64, width=64, max_sequence_length=8, num_inference_steps=50, true_cfg_scale=3.0, negative_prompt=""
)
QUICK = dict(prompt=PROMPT, seed=1, num_inference_steps=3)
GENERATE = ["generate", "--model-path", "demo", "--device", "cpu", "--num-inference-steps", 2]


def blocks(page, language):
    """Return the code blocks of one language in a page of the docs."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@functools.cache
def stock_pipeline(folder, pipeline=diffusers.DiffusionPipeline):
    pipe = pipeline.from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def stock(pipe, seed, **call):
    """Run stock diffusers, and return its first output as arrays: 8-bit pixels, then audio, whichever it has."""
    output_type = "np" if "audio_end_in_s" in call else "pil"
    output = pipe(generator=torch.Generator().manual_seed(seed), output_type=output_type, **call)
    tracks = [output[name][0] for name in ("images", "frames", "audio", "audios") if name in output]
    return [np.asarray(track.float().cpu() if torch.is_tensor(track) else track) for track in tracks]


def arrays(result, index=0):
    return [np.asarray(entries[index]) for entries in (result.images, result.frames, result.audio) if entries]


def same(ours, theirs):
    return len(ours) == len(theirs) > 0 and all(map(np.array_equal, ours, theirs))


def close(ours, theirs):
    """Return whether two outputs are equal except for the rounding that batching causes."""
    peaks = (255 if b.dtype == np.uint8 else np.abs(b).max() for b in theirs)
    return len(ours) == len(theirs) > 0 and min(map(psnr, ours, theirs, peaks)) > 65


def on_device(call, device):
    """Move a call's tensors to `device`, where a pipeline expects them."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), call)


def psnr(a, b, peak=255):
    return 10 * np.log10(peak**2 / max(np.mean((np.asarray(a, float) - np.asarray(b, float)) ** 2), 1e-20))


def error_line(run):
    """Return the error of a failed command, after checking that it is a single line."""
    assert run.status != 0
    assert len(run.err.splitlines()) == 1, run.err
    assert run.err.startswith("impasto: error: ")
    return run.err


@contextmanager
def watching(engine, on_call=None):
    """Yield a list that collects the arguments of each forward call of an engine's denoisers."""
    calls = []

    def hook(module, args, kwargs):
        calls.append(kwargs)
        if on_call:
            on_call(len(calls))

    handles = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in engine._model.denoisers]
    try:
        yield calls
    finally:
        for handle in handles:
            handle.remove()


@contextmanager
def blocked(engine):
    """Keep the engine from running the jobs that are submitted in the block, until it ends."""
    ended = threading.Event()

    def hold(model, job):
        yield from ()
        ended.wait(60)

    engine.submit_work(hold)
    try:
        yield
    finally:
        ended.set()


def together(engine, requests):
    """Submit requests while the engine is blocked, so that they are all queued when it next schedules."""
    with blocked(engine):
        return [engine.submit(**request) for request in requests]


class Gate:
    """A callback for `watching` that blocks the nth denoiser call until `opened` is set."""

    def __init__(self, nth):
        self.nth, self.reached, self.opened = nth, threading.Event(), threading.Event()

    def __call__(self, count):
        if count == self.nth:
            self.reached.set()
            assert self.opened.wait(60)


def idle_stats(graph):
    """Return a graph's stats, once no stage holds an earlier request."""
    deadline = time.monotonic() + 120
    while any(each["held"] for each in graph.stats().values()):
        assert time.monotonic() < deadline, graph.stats()
        time.sleep(0.02)
    return graph.stats()

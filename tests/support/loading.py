"""Helpers for the tests of load options."""

import time

import diffusers
import safetensors.torch
import torch

from impasto import Engine

import tiny
from helpers import arrays


def load(path, **options):
    return Engine.from_pretrained(path, device="cpu", **options)


def made(engine, family, **options):
    """Return the output arrays of a tiny family's standard call, with seed 1."""
    return arrays(engine.generate(seed=1, diffusers_kwargs=tiny.ALL_CALLS[family], **options))


def own_pipeline(path, **options):
    """Load a stock pipeline that is not shared, so that a test may change it."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(path, dtype=torch.float32, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_offloaded(modules):
    """Copy the modules' weights, as offload does: on some CPUs, a matmul's last bit depends on alignment."""
    for module in modules:
        for weight in module.parameters():
            if type(weight) is torch.nn.Parameter:  # quantized ones are copies already
                weight.data = weight.data.clone()


def write_lora(file, pipe, seed, endings=("to_q", "to_v"), parts=("transformer",), rank=2):
    generator, state = torch.Generator().manual_seed(seed), {}
    for part in parts:
        for name, layer in getattr(pipe, part).named_modules():
            if name.endswith(endings):
                for key, shape in (("A", (rank, layer.in_features)), ("B", (layer.out_features, rank))):
                    state[f"{part}.{name}.lora_{key}.weight"] = 0.3 * torch.randn(shape, generator=generator)
    safetensors.torch.save_file(state, file)
    return file


def addresses(module):
    return [weight.data_ptr() for weight in module.parameters()]


def counting_build(counts):
    """Return a replacement for `compiler.build` that runs graphs as traced, and counts the builds and the runs."""
    import traced_graphs  # it imports Dynamo

    return traced_graphs.counting_build(counts)


def finish_compiling(engine):
    deadline = time.monotonic() + 600
    while engine.stats()["compiling"]:
        assert time.monotonic() < deadline
        time.sleep(0.05)

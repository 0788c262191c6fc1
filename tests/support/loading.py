"""What the tests of load options share."""

import diffusers
import safetensors.torch
import torch

from impasto import Engine

import tiny
from helpers import arrays


def load(path, **options):
    return Engine.from_pretrained(path, device="cpu", **options)


def made(engine, family, **options):
    return arrays(engine.generate(seed=1, diffusers_kwargs=tiny.ALL_CALLS[family], **options))


def own_pipeline(path, **options):
    """A stock pipeline that a test may change."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(path, dtype=torch.float32, **options)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_offloaded(modules):
    """Copies their weights, as offload does: on some CPUs, a product's last bit depends on alignment."""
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
    """In place of `compiler.build`: runs each graph as it was traced, and counts those built and their runs."""

    def build(graph, inputs):
        def run(*arguments):
            counts["run"] += 1
            return graph(*arguments)

        counts["built"] += 1
        return run

    return build

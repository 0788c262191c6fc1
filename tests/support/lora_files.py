"""LoRA files as trainers write them, and stock pipelines with the same changes merged into their weights."""

import contextlib
from dataclasses import dataclass

import numpy as np
import peft
import safetensors.torch
import torch

import tiny
from helpers import arrays, psnr, stock
from loading import own_pipeline

RANK = 3


def fresh(path, family):
    """Load a stock pipeline that a test may change, and seed the generator for those changes."""
    pipe = tiny.load_modular(path) if family in tiny.MODULAR_CALLS else own_pipeline(path)
    torch.manual_seed(5)
    return pipe


def denoiser_of(pipe):
    return getattr(pipe, "unet", None) or pipe.transformer


def short_call(family):
    return tiny.ALL_CALLS[family] | dict(num_inference_steps=4 if "wan22" in family else 2)


def expected(pipe, family):
    if family in tiny.CALLS:
        return stock(pipe, 1, **short_call(family))
    state = pipe(generator=torch.Generator().manual_seed(1), output_type="pil", **short_call(family))
    return [np.asarray(state.get(name)[0]) for name in ("images", "videos", "audio") if state.get(name) is not None]


def generate(engine, family, **options):
    return engine.generate(seed=1, diffusers_kwargs=short_call(family), **options)


def decibels(ours, theirs):
    peaks = (255 if track.dtype == np.uint8 else np.abs(track).max() for track in theirs)
    assert len(ours) == len(theirs) > 0
    return min(map(psnr, ours, theirs, peaks))


def assert_as_merged(engine, family, pipe, **options):
    """Assert that a request gives the output of `pipe`. Compare each layer too, since a small one hardly shows."""
    right = expected(pipe, family)
    assert decibels(arrays(generate(engine, family, lora_path=[])), right) < 50
    result = generate(engine, family, **options)
    assert decibels(arrays(result), right) > 60
    for name, module in engine._model.modules.items():  # the last request's LoRAs are still switched on
        assert_same_layers(module, getattr(pipe, name))
    return result


@torch.no_grad()
def assert_same_layers(ours, merged):
    for path, theirs in merged.named_modules():
        layer = ours.get_submodule(path)
        if type(theirs) is torch.nn.Linear:
            inputs = torch.randn(2, theirs.in_features)
            pairs = [(layer(inputs), theirs(inputs))]
        else:
            pairs = [(getattr(layer, name), weight) for name, weight in theirs.named_parameters(recurse=False)]
        for found, right in pairs:
            assert torch.allclose(found, right, rtol=1e-4, atol=1e-4), path


def save(file, tensors, **header):
    file.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file({key: t.contiguous().clone() for key, t in tensors.items()}, file, header or None)
    return file


@dataclass
class Trainer:
    """A fake LoRA trainer, which names and scales its tensors as a real one does."""

    prefix: str
    down: str = "lora_down.weight"
    up: str = "lora_up.weight"
    alpha: float | None = None
    dots: str = "."
    dora_axis: int | None = None
    strength: float = 0.1
    diffs: bool = False  # of biases, norms and tables, as in a LoRA that was extracted from two models

    def train(self, state, factor=None):
        """Change every weight of a state dict in place, and return the tensors of a file that does the same."""
        tensors = {}
        for key, weight in state.items():
            is_matrix = key.endswith(".weight") and weight.dim() > 1
            name = self.prefix + key.removesuffix(".weight").replace(".", self.dots)
            if is_matrix:
                tensors |= {f"{name}.{role}": tensor for role, tensor in self._low_rank(weight, factor).items()}
            elif self.diffs:
                weight += (difference := 0.05 * torch.randn_like(weight))
                tensors[name.removesuffix(".bias") + (".diff_b" if key.endswith(".bias") else ".diff")] = difference
        return tensors

    def _low_rank(self, weight, factor):
        factor = factor or (self.alpha or RANK) / RANK
        down = torch.randn(RANK, *weight.shape[1:]) / weight[0].numel() ** 0.5
        up = torch.randn(len(weight), RANK, *[1] * (weight.dim() - 2)) * self.strength / factor
        weight += factor * (up.flatten(1) @ down.flatten(1)).view_as(weight)
        tensors = {self.down: down, self.up: up} | ({"alpha": torch.tensor(self.alpha)} if self.alpha else {})
        if self.dora_axis is not None:
            others = [axis for axis in range(weight.dim()) if axis != self.dora_axis]
            weight *= 0.8 + 0.4 * torch.rand_like(weight.sum(others, keepdim=True))
            tensors["dora_scale"] = torch.linalg.vector_norm(weight, dim=others, keepdim=True)
        return tensors

    def merge(self, module, endings="", factor=None):
        """Train a module under diffusers' names: all its layers, or those whose names have these `endings`."""
        named = module.named_parameters()
        return self.train({key: w.data for key, w in named if key.rpartition(".")[0].endswith(endings)}, factor)


KOHYA = Trainer("lora_unet_", alpha=1.0, dots="_")
COMFYUI = Trainer("diffusion_model.", diffs=True)
AI_TOOLKIT = Trainer("diffusion_model.", "lora_A.weight", "lora_B.weight")
DIFFSYNTH = Trainer("", "lora_A.default.weight", "lora_B.default.weight")
ONETRAINER = Trainer("lora_transformer_", alpha=6.0, dots="_", dora_axis=1)
DIFFUSERS = Trainer("transformer.", "lora_A.weight", "lora_B.weight")


@contextlib.contextmanager
def peft_trained(module, config):
    """Yield the module wrapped by PEFT with random adapter weights, and merge them into it on exit."""
    own = set(module.parameters())
    model = peft.get_peft_model(module, config)
    for weight in model.parameters():
        if weight not in own:
            weight.data += 0.15 * torch.randn_like(weight)
    yield model
    model.merge_and_unload()

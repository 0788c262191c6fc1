"""The transform that chooses a model's precision, where the options leave it open."""

import math

import torch

from impasto.errors import RequestError
from impasto.models import demo, devices
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.devices import default_precision
from impasto.models.model import Model, ModelTransform
from impasto.options import ModelOptions, Precision


class ChoosePrecision(ModelTransform):
    """Sets `Model.precision` and `Model.vae_precision`, and keeps float64 off devices that lack it."""

    def check(self, checkpoint: Checkpoint) -> None:
        if checkpoint.options.dit_precision == "bf16" and not checkpoint.family.takes_bf16:
            raise RequestError(f"the pipeline of {checkpoint.name} fails in bf16; use fp32 or fp16", "dit_precision")

    def prepare(self, model: Model) -> None:
        checkpoint, options = model.checkpoint, model.options
        model.precision = dit_precision(checkpoint, options, model.device, _denoiser_bytes(checkpoint))
        model.vae_precision = vae_precision(checkpoint, options, model.precision)

    def apply(self, model: Model) -> None:
        # Most diffusers models compute rotary embeddings in float32 on MPS by themselves. LTX-2's have a switch.
        if model.device.type in devices.WITHOUT_FLOAT64:
            for module in (layer for component in model.held.values() for layer in component.modules()):
                if vars(module).get("double_precision"):
                    vars(module)["double_precision"] = False


def dit_precision(
    checkpoint: Checkpoint, options: ModelOptions, device: torch.device | None, weight_bytes: int
) -> Precision:
    """Return the precision of every component but the VAE.

    A `device` of None is a recent GPU on another machine. `weight_bytes`, the denoisers' size, matters only on a CPU.
    """
    if options.dit_precision:
        return options.dit_precision
    if checkpoint.is_demo:
        return demo.PRECISION
    if not checkpoint.family.takes_bf16:
        return "fp32"
    return "bf16" if device is None else default_precision(device, weight_bytes)


def vae_precision(checkpoint: Checkpoint, options: ModelOptions, default: Precision) -> Precision:
    return options.vae_precision or checkpoint.family.vae_precision or default


def _denoiser_bytes(checkpoint: Checkpoint) -> int:
    """Return the size of the denoisers' files. A denoiser that a weight file replaces counts as 16-bit."""
    denoisers, replaced = parts_for(checkpoint, "denoiser"), checkpoint.replacements.components
    values = sum(math.prod(r.shape) for name in denoisers if name in replaced for r in replaced[name].recipes.values())
    return sum(file.stat().st_size for file in checkpoint.denoiser_files) + 2 * values

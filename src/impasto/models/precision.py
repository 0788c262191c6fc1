"""The precision of a pipeline's weights, where the options leave it open."""

import torch

from impasto.models import demo
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import default_precision
from impasto.options import ModelOptions, Precision


def dit_precision(
    checkpoint: Checkpoint, options: ModelOptions, device: torch.device | None, weight_bytes: int
) -> Precision:
    """The precision of every component but the VAE.

    A `device` of None is a recent GPU on another machine. `weight_bytes`, the size of the denoisers' files, matters
    only on a CPU.
    """
    if options.dit_precision:
        return options.dit_precision
    if checkpoint.is_demo:
        return demo.PRECISION
    if not checkpoint.family.takes_bf16:
        return "fp32"
    return "bf16" if device is None else default_precision(device, weight_bytes)


def vae_precision(checkpoint: Checkpoint, options: ModelOptions, others: Precision) -> Precision:
    return options.vae_precision or checkpoint.family.vae_precision or others

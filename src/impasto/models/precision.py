"""The precision of a pipeline's weights, where the options leave it open."""

import torch

from impasto.models import demo
from impasto.models.checkpoint import Checkpoint
from impasto.models.devices import default_precision
from impasto.options import ModelOptions, Precision


def dit_precision(checkpoint: Checkpoint, options: ModelOptions, device: torch.device, weight_bytes: int) -> Precision:
    """Of all but the VAE. `weight_bytes`, the size of the denoisers' files, matters only on a CPU."""
    if options.dit_precision:
        return options.dit_precision
    if checkpoint.is_demo:
        return demo.PRECISION
    return default_precision(device, weight_bytes) if checkpoint.family.takes_bf16 else "fp32"


def vae_precision(checkpoint: Checkpoint, options: ModelOptions, others: Precision) -> Precision:
    return options.vae_precision or checkpoint.family.vae_precision or others

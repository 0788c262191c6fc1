"""The device memory that a model's weights need, worked out from its configuration, and options that lower it."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

import torch

from impasto.models.checkpoint import VAE_NAMES, Checkpoint
from impasto.models.components import Role, class_of, layers_of, role_of, skeleton
from impasto.models.devices import DTYPES
from impasto.models.memory.offload import BLOCKS_ON_DEVICE, FLAGS, LAYERWISE, offloads
from impasto.models.precision import dit_precision, vae_precision
from impasto.models.transforms.quantization import method_for
from impasto.options import ModelOptions, Precision

WEIGHTS_SHARE = 0.8  # of the free memory; the rest is left for activations


@dataclass(frozen=True)
class Part:
    name: str
    role: Role | None
    values: int
    linear: int  # the values that a quantizer shrinks
    layers: tuple[int, ...]  # the values in each block


class Footprint:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._device = device
        self.parts: list[Part] = []
        self.unknown: list[str] = []  # components that only their own code can measure
        for name in checkpoint.components:
            found = class_of(checkpoint, name)
            if (shape := skeleton(checkpoint, name)) is not None:
                linear = sum(m.weight.numel() for m in shape.modules() if isinstance(m, torch.nn.Linear))
                layers = tuple(map(_values, layers_of(shape)))
                self.parts.append(Part(name, role_of(name, found), _values(shape), linear, layers))
            elif found is None or issubclass(found, torch.nn.Module):
                self.unknown.append(name)

    def precision(self, part: Part, options: ModelOptions) -> Precision:
        file_bytes = 2 * sum(part.values for part in self.parts if part.role == "denoiser")
        precision = dit_precision(self._checkpoint, options, self._device, file_bytes)
        return vae_precision(self._checkpoint, options, precision) if part.name in VAE_NAMES else precision

    def size(self, part: Part, options: ModelOptions) -> int:
        width = DTYPES[self.precision(part, options)].itemsize
        if part.role == "denoiser" and (method := method_for(options, "denoiser")):
            return int(part.linear * method.width + (part.values - part.linear) * width)
        if part.role == "denoiser" and options.transformer_weights_path:
            index = [other for other in self.parts if other.role == "denoiser"].index(part)
            file = os.path.expanduser(options.transformer_weights_path[index])
            if file.endswith(".gguf") and os.path.isfile(file):
                return os.path.getsize(file)
        return part.values * width

    def peak(self, options: ModelOptions) -> int:
        """The most bytes of weights that are on the device at once."""
        staying, visiting = 0.0, [0.0]
        for part in self.parts:
            size, block = float(self.size(part, options)), 0.0
            whole = size
            if part.role == "denoiser" and options.dit_layerwise_offload and part.layers:
                size, block = size * (1 - sum(part.layers) / part.values), size * max(part.layers) / part.values
            visiting.append(BLOCKS_ON_DEVICE * block + size * offloads(options, part.role))
            if self._device.type != "cuda":  # the host's copy is in the same memory
                staying += whole
            elif not offloads(options, part.role):
                staying += size
        return round(staying + max(visiting))

    def fitting(self, options: ModelOptions, free: int) -> dict[str, Any] | None:
        """The cheapest options to add so that it fits: those that keep the output come first. None if none do."""
        roles = {part.role for part in self.parts}
        lossy: list[dict[str, Any]] = [{}]
        precisions = {self.precision(part, options) for part in self.parts if part.role == "denoiser"}
        if "fp32" in precisions and not options.dit_precision and self._checkpoint.family.takes_bf16:
            lossy.append({"dit_precision": "bf16"})
        if not (options.quantization or options.transformer_weights_path):
            lossy.append(lossy[-1] | {"quantization": "int8"})
        fields = [field for role, field in FLAGS.items() if role in roles]
        if any(part.role == "denoiser" and part.layers for part in self.parts):
            fields.append(LAYERWISE)
        # In order of the time that they cost, so the dearest flag is tried last.
        sets = [list(itertools.compress(fields, mask[::-1])) for mask in itertools.product((0, 1), repeat=len(fields))]
        for changes in (first | dict.fromkeys(flags, True) for first in lossy for flags in sets):
            if self.peak(options.model_copy(update=changes)) <= free * WEIGHTS_SHARE:
                return changes
        return None


def _values(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())

"""The device memory and host memory that a model needs under given options, worked out from its configuration."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from impasto.models.checkpoint import VAE_NAMES, Checkpoint
from impasto.models.components import Role, class_of, role_of, skeleton
from impasto.models.devices import DTYPES
from impasto.models.formats.pruned import prune_like
from impasto.models.formats.replacements import local_matches, weight_sources
from impasto.models.formats.sizes import loaded_sizes
from impasto.models.lora.registry import Lora
from impasto.models.memory import activations
from impasto.models.memory.offload import BLOCKS_ON_DEVICE, offload_role, offloads, streams
from impasto.models.memory.stored import stored_bytes
from impasto.models.partial_load import Part, holds
from impasto.models.precision import dit_precision, vae_precision
from impasto.options import ModelOptions, Precision
from impasto.utils.blocks import all_blocks

# What is counted beside the weights: nothing, or all activations with the decode in tiles, or whole, or at its bound.
Counting = Literal["weights", "tiled", "whole", "bound"]


@dataclass(frozen=True)
class Weights:
    """One component's weights once they are loaded. Sizes are in bytes."""

    name: str
    role: Role | None
    values: int
    precision: Precision
    size: int
    blocks: tuple[int, ...]  # the size of each block that layerwise offload would stream
    loras: int  # the part of `size` that its LoRAs take

    @property
    def size_without_loras(self) -> int:
        return self.size - self.loras

    @property
    def is_quantized(self) -> bool:
        return self.size_without_loras < 0.9 * self.values * DTYPES[self.precision].itemsize


class Footprint:
    """A model's needs for outputs of one size. A `device` of None is a recent GPU on another machine."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device | None,
        request: Mapping[str, Any],
        part: Part | None = None,
        tensor_ranks: int = 1,
        loras: Sequence[Lora] = (),
    ) -> None:
        self._checkpoint, self._device, self._part, self._tensor_ranks = checkpoint, device, part, tensor_ranks
        self._loras, self._matches = loras, local_matches(checkpoint)
        shapes = {name: skeleton(checkpoint, name) for name in checkpoint.components}
        for name, matched in (self._matches or {}).items():
            prune_like(shapes[name], matched.weights)
        self._vae = next((shapes[name] for name in VAE_NAMES if shapes.get(name) is not None), None)
        self.size = activations.output_size(checkpoint, request, shapes, self._vae)
        self._shapes: dict[str, Any] = {}
        self.unknown: dict[str, Role | None] = {}  # the components that cannot be measured without loading them
        for name, shape in shapes.items():
            found = class_of(checkpoint, name)
            if (found and not issubclass(found, torch.nn.Module)) or (part and not holds(part, name, found)):
                continue
            if shape is None or (self._is_stored_quantized(name) and not stored_bytes(checkpoint, name)):
                self.unknown[name] = offload_role(name, found)
            else:
                self._shapes[name] = shape
        self._weights: dict[tuple[Any, ...], list[Weights]] = {}
        self._activations = functools.cache(self._measure_activations)

    def weights(self, options: ModelOptions) -> list[Weights]:
        key = options.dit_precision, options.quantization, options.text_encoder_quantization
        if key not in self._weights:
            self._weights[key] = [self._measure_weights(name, options) for name in self._shapes]
        return self._weights[key]

    def activations(self, weights: Weights, counting: Counting) -> int | None:
        """What the component needs beside its weights while it works, or None if that is not known."""
        if counting == "weights":
            return 0
        return self._activations(weights.name, DTYPES[weights.precision], counting if weights.role == "VAE" else None)

    def unmeasured(self, options: ModelOptions) -> list[str]:
        """The denoisers and the VAE, as far as their activations are not known."""
        vae = None if self._part == "encode" else self._vae
        main = [each for each in self.weights(options) if each.role == "denoiser" or self._shapes[each.name] is vae]
        return [each.name for each in main if self.activations(each, "whole") is None]

    def stages(self, options: ModelOptions, counting: Counting) -> dict[str, int]:
        """The bytes on the device while each component works."""
        resident, added = 0, {}
        for weights in self.weights(options):
            blocks = weights.blocks if streams(options, weights.role) else ()
            rest = weights.size - sum(blocks) if offloads(options, weights.role) else 0
            added[weights.name] = rest + BLOCKS_ON_DEVICE * max(blocks, default=0)
            added[weights.name] += self.activations(weights, counting) or 0
            resident += weights.size - (self._offloaded(weights, options) if self.has_own_memory else 0)
        return {name: resident + size for name, size in added.items()}

    def peak(self, options: ModelOptions, counting: Counting) -> int:
        return max(self.stages(options, counting).values(), default=0)

    def host_bytes(self, options: ModelOptions) -> int:
        """The weights that stay in host memory."""
        return sum(self._offloaded(w, options) if self.has_own_memory else w.size for w in self.weights(options))

    def private_bytes(self, options: ModelOptions) -> int:
        """The weights that loading surely makes in host memory. The others may just be mapped from their files."""
        return sum(weights.size for weights in self.weights(options) if self._is_private(weights, options))

    @property
    def has_own_memory(self) -> bool:
        """Whether the device's memory is apart from the host's, so that offload saves any."""
        return self._device is None or self._device.type == "cuda"

    @property
    def rewrites_prompts(self) -> bool:
        """Whether a language model writes text, which takes a pass over its weights for each token."""
        return any(role_of(name, type(m)) != offload_role(name, type(m)) for name, m in self._shapes.items())

    def _offloaded(self, weights: Weights, options: ModelOptions) -> int:
        if offloads(options, weights.role):
            return weights.size
        return sum(weights.blocks) if streams(options, weights.role) else 0

    def _is_private(self, weights: Weights, options: ModelOptions) -> bool:
        if weights.role == "denoiser" and (options.quantization or "").startswith("bnb"):
            return False  # it is made on the GPU
        if weights.name in (self._matches or [source.component for source in weight_sources(self._checkpoint)]):
            return True  # a weight file is copied as it is read
        if self._is_stored_quantized(weights.name):
            return False
        if weights.is_quantized:
            return True
        stored = stored_bytes(self._checkpoint, weights.name)
        return bool(stored) and not 2 / 3 < stored / weights.size_without_loras < 3 / 2  # it is cast to another width

    def _is_stored_quantized(self, name: str) -> bool:
        return "quantization_config" in self._checkpoint.config_of(name)

    def _measure_weights(self, name: str, options: ModelOptions) -> Weights:
        checkpoint, shape = self._checkpoint, self._shapes[name]
        role, values = offload_role(name, type(shape)), _values(shape)
        denoisers = [other for key, other in self._shapes.items() if role_of(key, type(other)) == "denoiser"]
        precision = dit_precision(checkpoint, options, self._device, 2 * sum(map(_values, denoisers)))
        if name in VAE_NAMES:
            precision = vae_precision(checkpoint, options, precision)
        by_name = loaded_sizes(checkpoint, options, name, shape, DTYPES[precision])
        sizes = {id(weight): by_name[key] for key, weight in shape.named_parameters()}
        blocks = [sum(sizes[id(weight)] for weight in block.parameters()) for block in dict.fromkeys(all_blocks(shape))]
        size = sum(sizes.values())
        if self._is_stored_quantized(name):
            share = stored_bytes(checkpoint, name) / size
            size, blocks = round(size * share), [int(block * share) for block in blocks]
        if role == "denoiser" and self._tensor_ranks > 1:
            size -= sum(blocks) - sum(blocks) // self._tensor_ranks
        # A LoRA is about as large as its file, and lies in the layers that it changes, so it is offloaded with them.
        targets = (name, None) if role == "denoiser" else (name,)
        loras = sum(lora.file.stat().st_size for lora in self._loras if lora.component in targets)
        blocks = [block + loras * block // sum(blocks) for block in blocks] if any(blocks) else blocks
        return Weights(name, role, values, precision, size + loras, tuple(blocks), loras)

    def _measure_activations(self, name: str, dtype: torch.dtype, counting: Counting | None) -> int | None:
        shape, size = self._shapes[name], self.size
        role = offload_role(name, type(shape))
        if role == "text encoder":
            return activations.encoder_bytes(shape, dtype)
        if size is None:
            return None
        if role == "denoiser":
            return activations.denoiser_bytes(self._checkpoint, shape, self._vae, size, dtype)
        if shape is not self._vae or self._part == "encode":
            return None
        if counting == "bound":
            return activations.decode_bound(shape, size, dtype)
        if counting is None:
            return activations.decode_bytes(shape, size, dtype)
        whole = self._activations(name, dtype, None)
        if whole and (counting == "tiled" or self._checkpoint.options.vae_tiling):
            return activations.tiled_decode_bytes(shape, size, dtype, whole, retry=counting == "tiled")
        return whole


def _values(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())

"""The VRAM and host memory that a model needs under given options, worked out from its configuration."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from impasto.models.checkpoint import VAE_NAMES, Checkpoint
from impasto.models.components import Role, class_of, role_of, skeleton
from impasto.models.devices import DTYPES
from impasto.models.formats.matching import Match, dtype_of, keeps_quantized, tied_names
from impasto.models.formats.replacements import local_matches, skeleton_for, weight_sources
from impasto.models.lora.registry import Lora
from impasto.models.memory import activations
from impasto.models.memory.offload import BLOCKS_ON_DEVICE, offload_role, offloads, streams, streams_controlnet
from impasto.models.partial_load import Part, holds
from impasto.models.sources import file_size
from impasto.models.transforms.precision import dit_precision, vae_precision
from impasto.models.transforms.quantization import method_for
from impasto.options import ModelOptions, Precision
from impasto.utils.blocks import all_blocks

# What an estimate counts: only weights, or also activations, with the decode tiled, whole, or at `decode_bound`.
Estimate = Literal["weights", "tiled", "whole", "bound"]


@dataclass(frozen=True)
class WeightSizes:
    """One component's weights once they are loaded. Sizes are in bytes."""

    name: str
    role: Role | None
    values: int  # the number of parameters
    precision: Precision
    size: int
    blocks: tuple[int, ...]  # the size of each block that layerwise offload would stream
    loras: int  # the part of `size` that its LoRAs take

    def streamed(self, options: ModelOptions) -> tuple[int, ...]:
        """Return the sizes of the blocks that these options stream."""
        return self.blocks if streams(options, self.role) or streams_controlnet(options, self.name) else ()

    @property
    def size_without_loras(self) -> int:
        return self.size - self.loras

    @property
    def is_quantized(self) -> bool:
        return self.size_without_loras < 0.9 * self.values * DTYPES[self.precision].itemsize


class Footprint:
    """A model's memory needs for outputs of one size. A `device` of None is a recent GPU on another machine."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device | None,
        request: Mapping[str, object],
        part: Part | None = None,
        tensor_ranks: int = 1,
        loras: Sequence[Lora] = (),
    ) -> None:
        """`request` gives the output's size, where that is not the model's default."""
        self.checkpoint, self._device, self._part, self.tensor_ranks = checkpoint, device, part, tensor_ranks
        self._loras, self._matches = loras, local_matches(checkpoint)
        modules = {name: skeleton(checkpoint, name) for name in checkpoint.components}
        modules |= {name: skeleton_for(checkpoint, name, m.weights) for name, m in (self._matches or {}).items()}
        self._vae = next((modules[name] for name in VAE_NAMES if modules.get(name) is not None), None)
        self.size = activations.output_size(checkpoint, request, modules, self._vae)
        self._modules: dict[str, torch.nn.Module] = {}
        attached = checkpoint.attachments.skeletons
        self.unknown: dict[str, Role | None] = {}  # the components that cannot be measured without loading them
        for name, module in (modules | attached).items():
            found = type(module) if name in attached else class_of(checkpoint, name)
            if (found and not issubclass(found, torch.nn.Module)) or (part and not holds(part, name, found)):
                continue
            if module is None or (self._is_stored_quantized(name) and not checkpoint.stored_bytes(name)):
                self.unknown[name] = offload_role(name, found)
            else:
                self._modules[name] = module
        self._weights: dict[tuple[str | None, ...], list[WeightSizes]] = {}
        self._activations = functools.cache(self._measure_activations)

    def weights(self, options: ModelOptions) -> list[WeightSizes]:
        key: tuple[str | None, ...] = options.dit_precision, options.quantization, options.text_encoder_quantization
        key += (*(options.quantization_ignored_layers or ()),)
        if key not in self._weights:
            self._weights[key] = [self._measure_weights(name, options) for name in self._modules]
        return self._weights[key]

    def activations(self, weights: WeightSizes, estimate: Estimate) -> int | None:
        """Return what a component needs beside its weights while it runs, or None if that is not known."""
        if estimate == "weights":
            return 0
        return self._activations(weights.name, DTYPES[weights.precision], estimate if weights.role == "VAE" else None)

    def unmeasured(self, options: ModelOptions) -> list[str]:
        """Return the names of those denoisers and the VAE whose activations are not known."""
        vae = None if self._part == "encode" else self._vae
        main = [each for each in self.weights(options) if each.role == "denoiser" or self._modules[each.name] is vae]
        return [each.name for each in main if self.activations(each, "whole") is None]

    def stages(self, options: ModelOptions, estimate: Estimate) -> dict[str, int]:
        """Return the bytes on the device while each component runs, by component."""
        resident, added = 0, {}
        for weights in self.weights(options):
            blocks = weights.streamed(options)
            rest = weights.size - sum(blocks) if offloads(options, weights.role) else 0
            added[weights.name] = rest + BLOCKS_ON_DEVICE * max(blocks, default=0)
            added[weights.name] += self.activations(weights, estimate) or 0
            resident += weights.size - (self._offloaded(weights, options) if self.has_own_memory else 0)
        return {name: resident + size for name, size in added.items()}

    def peak(self, options: ModelOptions, estimate: Estimate) -> int:
        return max(self.stages(options, estimate).values(), default=0)

    def host_bytes(self, options: ModelOptions) -> int:
        """Return the size of the weights that stay in host memory."""
        return sum(self._offloaded(w, options) if self.has_own_memory else w.size for w in self.weights(options))

    def private_bytes(self, options: ModelOptions) -> int:
        """Return the size of the weights that loading must allocate on the host. The others may be memory-mapped."""
        return sum(weights.size for weights in self.weights(options) if self._is_private(weights, options))

    @property
    def has_own_memory(self) -> bool:
        """Whether the device has VRAM separate from host memory, without which offload saves nothing."""
        return self._device is None or self._device.type == "cuda"

    @property
    def rewrites_prompts(self) -> bool:
        """Whether a language model writes text, which takes a pass over its weights for each token."""
        return any(role_of(name, type(m)) != offload_role(name, type(m)) for name, m in self._modules.items())

    def _offloaded(self, weights: WeightSizes, options: ModelOptions) -> int:
        if offloads(options, weights.role):
            return weights.size
        return sum(weights.streamed(options))

    def _is_private(self, weights: WeightSizes, options: ModelOptions) -> bool:
        if weights.role == "denoiser" and (options.quantization or "").startswith("bnb"):
            return False  # bitsandbytes creates its weights on the GPU
        if weights.name in (self._matches or [source.component for source in self.checkpoint.weight_sources]):
            return True  # a weight file is copied as it is read
        if self._is_stored_quantized(weights.name):
            return False
        if weights.is_quantized:
            return True
        stored = self.checkpoint.stored_bytes(weights.name)
        return bool(stored) and not 2 / 3 < stored / weights.size_without_loras < 3 / 2  # it is cast to another width

    def _is_stored_quantized(self, name: str) -> bool:
        return "quantization_config" in self.checkpoint.config_of(name)

    def _measure_weights(self, name: str, options: ModelOptions) -> WeightSizes:
        checkpoint, module = self.checkpoint, self._modules[name]
        role, values = offload_role(name, type(module)), _parameter_count(module)
        denoisers = [other for key, other in self._modules.items() if role_of(key, type(other)) == "denoiser"]
        precision = dit_precision(checkpoint, options, self._device, 2 * sum(map(_parameter_count, denoisers)))
        if name in VAE_NAMES:
            precision = vae_precision(checkpoint, options, precision)
        by_name = loaded_sizes(checkpoint, options, name, module, DTYPES[precision])
        sizes = {id(weight): by_name[key] for key, weight in module.named_parameters()}
        blocks = [sum(sizes[id(w)] for w in block.parameters()) for block in dict.fromkeys(all_blocks(module))]
        size = sum(sizes.values())
        if self._is_stored_quantized(name):
            share = checkpoint.stored_bytes(name) / size
            size, blocks = round(size * share), [int(block * share) for block in blocks]
        if role == "denoiser" and self.tensor_ranks > 1:
            size -= sum(blocks) - sum(blocks) // self.tensor_ranks
        if name == checkpoint.attachments.denoiser_name:  # an IP-Adapter's layers join the denoiser's
            size += sum(each.values for each in checkpoint.attachments.ip_adapters) * DTYPES[precision].itemsize
        # A LoRA is about as large as its file, and lies in the layers that it changes, so it is offloaded with them.
        targets = (name, None) if role == "denoiser" else (name,)
        loras = sum(lora.file.stat().st_size for lora in self._loras if lora.component in targets)
        blocks = [block + loras * block // sum(blocks) for block in blocks] if any(blocks) else blocks
        return WeightSizes(name, role, values, precision, size + loras, tuple(blocks), loras)

    def _measure_activations(self, name: str, dtype: torch.dtype, estimate: Estimate | None) -> int | None:
        module, size = self._modules[name], self.size
        role = offload_role(name, type(module))
        if role == "text encoder":
            return activations.encoder_bytes(module, dtype)
        if size is None:
            return None
        if role == "denoiser":
            return activations.denoiser_bytes(self.checkpoint, module, self._vae, size, dtype)
        if module is not self._vae or self._part == "encode":
            return None
        if estimate == "bound":
            return activations.decode_bound(module, size, dtype)
        if estimate is None:
            return activations.decode_bytes(module, size, dtype)
        whole = self._activations(name, dtype, None)
        if whole and (estimate == "tiled" or self.checkpoint.options.vae_tiling):
            return activations.tiled_decode_bytes(module, size, dtype, whole, retry=estimate == "tiled")
        return whole


def _parameter_count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def loaded_sizes(
    checkpoint: Checkpoint, options: ModelOptions, name: str, skeleton: torch.nn.Module, dtype: torch.dtype
) -> dict[str, int]:
    """Return the size in bytes of each parameter by name, allowing for quantization and weight files."""
    values = {key: weight.numel() for key, weight in skeleton.named_parameters()}
    widths: dict[str, float] = {key: dtype_of(skeleton, key, dtype).itemsize for key in values}
    if (matches := local_matches(checkpoint)) is not None:
        widths |= _stored_widths(skeleton, matches[name]) if name in matches else {}
    elif source := next((source for source in weight_sources(checkpoint) if source.component == name), None):
        widths = dict.fromkeys(values, min(dtype.itemsize, file_size(source.source) / sum(values.values())))
    if method := method_for(options, role_of(name, type(skeleton))):
        widths |= {key: method.width for path in method.layers(skeleton) if widths.get(key := f"{path}.weight")}
    return {key: int(count * widths[key]) for key, count in values.items()}


def _stored_widths(skeleton: torch.nn.Module, found: Match) -> dict[str, float]:
    """Return the bytes per element of the parameters that stay quantized, and 0 for those that the file omits."""
    ties = tied_names(skeleton)
    widths: dict[str, float] = {}
    for key, recipe in found.recipes.items():
        stored = [found.weights[source] for source in recipe.sources]
        if len(stored) == 1 and stored[0].format and keeps_quantized(skeleton, ties[key]):
            widths |= dict.fromkeys(ties[key], stored[0].nbytes / math.prod(stored[0].shape))
    return widths | {key: 0 for key in ties if key.startswith(tuple(f"{path}." for path in found.absent))}

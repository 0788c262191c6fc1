"""The VRAM that components need for their activations, for an output of a given size.

A VAE's decode is measured, by running it on the meta device. A denoiser's and a text encoder's arguments differ from
model to model, so their activations are estimated from the widths of their layers.
"""

import functools
import inspect
import math
import re
import statistics
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import ModelMixin
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from impasto.compilation.compiler import replace_forwards
from impasto.models.checkpoint import Checkpoint
from impasto.models.components import parts_for
from impasto.models.memory.tiling import spatial_ratio, temporal_ratio, tile_sides
from impasto.models.sampling.signature import signature_of
from impasto.utils.blocks import all_blocks
from impasto.utils.tensors import Args, Kwargs
from impasto.utils.this_thread import warnings_ignored

_PROMPT_TOKENS = 512
# How many tensors are live at a block's peak: of its hidden size, and of its feed-forward size.
_HIDDEN_TENSORS, _FEED_FORWARD_TENSORS = 12, 2
_MODULATION_TENSORS = 18  # six shifts, scales and gates for each token, in 16 bits and again in 32
_UNET_TENSORS = 24
_DEFAULT_SIDE, _DEFAULT_SECONDS = 1024, 5  # where neither the request nor the model gives a size
_OUTPUT_COPIES = 4  # of a tiled decode: its overlapping tiles, their rows, and the whole


@dataclass(frozen=True)
class OutputSize:
    """The size of an image or a video, in pixels and frames."""

    height: int
    width: int
    frames: int = 1

    def __str__(self) -> str:
        return f"{self.width} x {self.height}" + (f" x {self.frames} frames" if self.frames > 1 else "")


class PeakMemory(TorchDispatchMode):
    """Measures the peak size of the live tensors that are created inside this context.

    Use it under `torch.inference_mode`, where attention is one op that allocates no score matrix, as on a GPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.live = 0

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        output = func(*args, **(kwargs or {}))
        inputs = [value.untyped_storage() for value in args if isinstance(value, torch.Tensor)]
        for tensor in output if isinstance(output, list | tuple) else [output]:
            if isinstance(tensor, torch.Tensor) and all(tensor.untyped_storage() is not other for other in inputs):
                inputs.append(storage := tensor.untyped_storage())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes()).atexit = False
        return output

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def output_size(
    checkpoint: Checkpoint, request: Mapping[str, object], modules: Mapping[str, ModelMixin], vae: ModelMixin | None
) -> OutputSize | None:
    """Return the size that the request gives, or else the model's default. Return None for an audio model."""
    signature = signature_of(checkpoint.pipeline_class)
    if signature.kind == "sound":
        return None

    def value(field: str, otherwise: int) -> int:
        given = request.get(field), checkpoint.defaults.get(field)
        candidates = (*given, signature.defaults.get(signature.parameter(field) or ""))
        return next((each for each in candidates if type(each) is int and each > 0), otherwise)

    denoisers = [modules[name] for name in parts_for(checkpoint, "denoiser") if modules[name] is not None]
    latent_side = getattr(denoisers[0].config, "sample_size", None) if denoisers else None
    ratio = 1 if vae is None else spatial_ratio(vae)
    side = latent_side * ratio if type(latent_side) is int and ratio else _DEFAULT_SIDE
    frames = round(_DEFAULT_SECONDS * checkpoint.family.fps) + 1 if signature.parameter("num_frames") else 1
    return OutputSize(value("height", side), value("width", side), value("num_frames", frames))


def latent_shape(vae: ModelMixin, size: OutputSize) -> tuple[int, ...] | None:
    """Return the shape that the VAE decodes into `size`, or None if its configuration does not tell."""
    config, ratio = vae.config, spatial_ratio(vae)
    if not ratio or not (channels := config.get("latent_channels") or config.get("z_dim")):
        return None
    sides = -(-size.height // ratio), -(-size.width // ratio)
    # An image VAE that was made from a video one keeps the axis of frames, and the names of its layers.
    if not any(isinstance(layer, torch.nn.Conv3d) or type(layer).__name__.endswith("3d") for layer in vae.modules()):
        return size.frames, channels, *sides
    return 1, channels, (size.frames - 1) // temporal_ratio(vae) + 1, *sides


def decode_bytes(vae: ModelMixin, size: OutputSize, dtype: torch.dtype) -> int | None:
    """Measure the peak of a decode with a VAE on the meta device. Return None if it cannot run there."""
    if (shape := latent_shape(vae, size)) is None:
        return None
    torch.nn.Module.to(vae, dtype).eval()  # diffusers' own `to` warns of every cast
    memory = PeakMemory()
    try:
        quiet = warnings_ignored()  # they would be about kernels that never run
        memoized = replace_forwards({vae.decoder: _memoize_by_shape(vae.decoder.forward, memory)})
        with quiet, torch.inference_mode(), memory, memoized:
            vae.decode(torch.empty(shape, dtype=dtype, device="meta"))
    except Exception:  # as when it reads its tensors' values, or needs more arguments
        return None
    return int(memory.peak)


def _memoize_by_shape(forward: Callable[..., torch.Tensor], memory: PeakMemory) -> Callable[..., object]:
    """Run the decoder once for each input shape, and reuse the measurement. A tiled decode makes hundreds of calls."""
    known: dict[torch.Size, tuple[int, torch.Size]] = {}  # the peak and the output's shape

    def measured(x: torch.Tensor, *args: object, **kwargs: object) -> object:
        if args or kwargs:  # such as the cache of a causal decoder
            return forward(x, *args, **kwargs)
        if x.shape not in known:
            with PeakMemory() as own:
                shape = forward(x).shape
            known[x.shape] = own.peak, shape
        peak, shape = known[x.shape]
        memory.peak = max(memory.peak, memory.live + peak)
        return x.new_empty(shape)

    return measured


def decode_bound(vae: ModelMixin, size: OutputSize, dtype: torch.dtype) -> int:
    """Return a quick, loose upper bound for a decode: many frames at full size, at the decoder's widest layer."""
    layers = getattr(vae, "decoder", vae).modules()
    channels = max(getattr(layer, "in_channels", 0) or getattr(layer, "in_features", 0) for layer in layers)
    return int(size.height * size.width * (16 + size.frames) * channels * dtype.itemsize)


def tiled_decode_bytes(vae: ModelMixin, size: OutputSize, dtype: torch.dtype, whole: int, retry: bool) -> int:
    """Estimate the peak of a decode in the VAE's own tiles, or for a `retry` in the first that split the output."""
    sides = [side for side in tile_sides(vae) if not retry or side < max(size.height, size.width)]
    if not sides or vae.use_tiling:  # then `whole` was measured in its tiles
        return whole
    side = sides[0]
    share = min(1, side / size.height) * min(1, side / size.width)
    output = 3 * size.frames * size.height * size.width * dtype.itemsize
    return min(whole, round(whole * share) + _OUTPUT_COPIES * output)


def denoiser_bytes(
    checkpoint: Checkpoint, denoiser: ModelMixin, vae: ModelMixin | None, size: OutputSize, dtype: torch.dtype
) -> int | None:
    """Estimate one denoiser call of the pipeline. The engine splits a batch of several when memory runs out."""
    latent = (1, 3, size.height, size.width) if vae is None else latent_shape(vae, size)
    if latent is None:
        return None
    tokens = math.prod(latent) // latent[1]
    if not is_unet(denoiser):
        tokens = tokens // patch_volume(denoiser.config, latent[1]) + _PROMPT_TOKENS
    return (2 if batches_cfg(checkpoint.pipeline_class) else 1) * tokens * token_bytes(checkpoint, denoiser, dtype)


def token_bytes(checkpoint: Checkpoint, denoiser: torch.nn.Module, dtype: torch.dtype) -> int:
    """Estimate what a denoiser call needs for each token, which in a UNet is each position of the latent."""
    if is_unet(denoiser):  # its first level has the most values
        config: Any = denoiser.config
        return int(_UNET_TENSORS * config.block_out_channels[0] * dtype.itemsize)
    hidden = _HIDDEN_TENSORS + _MODULATION_TENSORS * checkpoint.family.timestep_per_token
    return _values_per_token(denoiser, hidden) * dtype.itemsize


def is_unet(denoiser: torch.nn.Module) -> bool:
    return bool(getattr(getattr(denoiser, "config", None), "block_out_channels", None))


def encoder_bytes(encoder: torch.nn.Module, dtype: torch.dtype) -> int:
    """Estimate the encoding of one prompt, including a language model's logits and all its hidden states."""
    head = getattr(encoder, "lm_head", None)
    kept = head.out_features + 2 * len(list(all_blocks(encoder))) * head.in_features if head is not None else 0
    return int(2 * _PROMPT_TOKENS * (kept + _values_per_token(encoder)) * dtype.itemsize)


def _values_per_token(model: torch.nn.Module, hidden_tensors: int = _HIDDEN_TENSORS) -> int:
    layers = [layer for block in [*all_blocks(model)] or [model] for layer in block.modules()]
    if not (widths := [layer.in_features for layer in layers if isinstance(layer, torch.nn.Linear)]):
        return 0
    return hidden_tensors * statistics.median_high(widths) + _FEED_FORWARD_TENSORS * max(widths)


@functools.cache
def batches_cfg(pipeline_class: type) -> bool:
    """Whether the pipeline puts both CFG branches in one call, which only its source tells before it runs."""
    try:
        source = inspect.getsource(inspect.unwrap(pipeline_class.__call__))
    except (OSError, TypeError):
        return True
    return re.search(r"torch\.cat\(\[\w+\] \* ", source) is not None


def patch_volume(config: Any, latent_channels: int) -> int:
    """Return the number of latent positions in one token."""
    config = config if isinstance(config, Mapping) else vars(config)
    patch = config.get("patch_size") or (config.get("all_patch_size") or [1])[0]
    volume = patch**2 * (config.get("patch_size_t") or 1) if isinstance(patch, int) else math.prod(patch)
    packed = (config.get("out_channels") or config.get("in_channels") or 0) // latent_channels  # as in FLUX
    return int(volume if volume > 1 else max(1, packed))

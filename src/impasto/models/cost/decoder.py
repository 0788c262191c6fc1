"""The arithmetic and the memory of a VAE's decode: measured on the meta device at a small size, and scaled up."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import torch
from diffusers import ModelMixin
from torch._ops import OpOverload

from impasto.models.cost.dimensions import Dimensions
from impasto.models.cost.work import Layer, Shapes, Work
from impasto.models.memory.activations import OutputSize, PeakMemory, latent_shape
from impasto.models.memory.tiling import spatial_ratio, temporal_ratio
from impasto.utils.tensors import Args, Kwargs, shape_of
from impasto.utils.this_thread import warnings_ignored

_SIDE = 8  # in latents
_FRAMES = 3  # in latents: by then a causal decoder's cache is full
# On the CPU, torch unfolds a 3D convolution's input 27-fold, but only if a column of it has at most 20,480 values.
_UNFOLDED_COLUMN = 20_480 * 27 * 4
_UNFOLDED_SHARE = 0.4  # of that, which adds to the peak: the layers that unfold are not those where it is
# Operators that never return a view of their input.
_ALWAYS_NEW = (
    *("conv", "linear", "linalg", "cat", "pad", "clone", "group_norm", "upsample", "scaled_dot_product"),
    *("add.", "mul.", "div.", "silu.", "clamp_min."),
)

_Outputs = dict[Hashable, tuple[torch.Size, torch.dtype]]  # by operator and arguments


@dataclass(frozen=True)
class _Sample:
    """One decode's figures, for each pixel of a frame or each second of a sound."""

    linear: float
    attention: float  # for each pair of pixels
    moved: float
    peak: float
    unfolded: float  # the largest input of a 3D convolution on the CPU, once it is unfolded
    shapes: Shapes


class DecoderWork:
    """A decode's cost. It is linear in the area and in the frames, apart from attention within a frame."""

    def __init__(self, vae: ModelMixin, first: _Sample, longer: _Sample) -> None:
        self.shapes = longer.shapes
        self._first, self._longer, self._frame_step = first, longer, temporal_ratio(vae)
        # Some VAEs always decode a long video in overlapping pieces.
        is_framewise = getattr(vae, "use_framewise_decoding", False)
        self._most_frames: int | None = getattr(vae, "tile_sample_min_num_frames", None) if is_framewise else None

    @classmethod
    def measure(cls, vae: ModelMixin, dtype: torch.dtype, device: torch.device, is_video: bool) -> Self | None:
        """`vae` is on the meta device. Return None if it cannot run there, or its config tells no latent's shape."""
        torch.nn.Module.to(vae, dtype).eval()  # diffusers' own `to` warns of every cast
        shapes: list[tuple[int, ...] | None]
        if (rate := latents_per_second(vae)) and (channels := vae.config.get("decoder_input_channels")):
            shapes, units = [(1, channels, _SIDE)], _SIDE / rate
        else:
            side = _SIDE * (spatial_ratio(vae) or 0)
            lengths = [1 + (n - 1) * temporal_ratio(vae) for n in (_FRAMES, _FRAMES + 1)] if is_video else [1]
            shapes, units = [latent_shape(vae, OutputSize(side, side, frames)) for frames in lengths], side**2
        outputs: _Outputs = {}
        samples = [shape and _sample(vae, shape, dtype, _Meter(device, outputs), units) for shape in shapes]
        return cls(vae, samples[0], samples[-1]) if samples[0] and samples[-1] else None

    def work(self, dimensions: Dimensions, tile_area: int | None) -> Work:
        units, first, longer = dimensions.seconds or dimensions.area, self._first, self._longer
        pairs = units * min(units, tile_area or units)
        linear = self._at(dimensions.frames, first.linear, longer.linear)
        attention = self._at(dimensions.frames, first.attention, longer.attention)
        return Work(units * linear, pairs * attention, units * self._at(dimensions.frames, first.moved, longer.moved))

    def peak(self, dimensions: Dimensions, tile_area: int | None) -> float:
        frames = min(dimensions.frames, self._most_frames or dimensions.frames)
        units = dimensions.seconds or min(dimensions.area, tile_area or dimensions.area)
        width = dimensions.width * min(1, (units / (dimensions.area or 1)) ** 0.5)
        unfolded = _UNFOLDED_SHARE * min(units * self._first.unfolded, width * _UNFOLDED_COLUMN)
        return float(units * self._at(frames, self._first.peak, self._longer.peak) + unfolded)

    def _at(self, frames: int, first: float, longer: float) -> float:
        """Extend the line through both samples to a length, or scale the first down to a shorter one."""
        if self._first is self._longer:
            return first * frames
        if (more := (frames - 1) / self._frame_step + 1 - _FRAMES) < 0:
            return first * min(1, (frames + 1) / ((_FRAMES - 1) * self._frame_step))
        return first + more * max(0, longer - first)


def latents_per_second(vae: Any) -> float | None:
    """Return the rate of an audio VAE's latents, if it states one."""
    rate, hop = getattr(getattr(vae, "config", None), "sampling_rate", None), getattr(vae, "hop_length", None)
    return float(rate / hop) if rate and hop else None


def _sample(
    vae: ModelMixin, shape: tuple[int, ...], dtype: torch.dtype, meter: "_Meter", units: float
) -> _Sample | None:
    try:
        with warnings_ignored(), torch.inference_mode(), meter:
            vae.decode(torch.empty(shape, dtype=dtype, device="meta"))
    except Exception:  # as when it reads its tensors' values, or needs more arguments
        return None
    linear, attention = meter.shapes.layers.total() / units, meter.shapes.head_sizes.total() / units**2
    return _Sample(linear, attention, meter.moved / units, meter.peak / units, meter.unfolded / units, meter.shapes)


class _Meter(PeakMemory):
    """Also counts operations. The CPU's convolutions hold a reordered copy of their input or their output."""

    def __init__(self, device: torch.device, outputs: _Outputs) -> None:
        super().__init__()
        self.shapes = Shapes()
        self.moved = self.unfolded = 0
        self._copies_convolutions, self._outputs = device.type == "cpu", outputs

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        memoized: Any = functools.partial(self._call, func)
        output: Any = super().__torch_dispatch__(memoized, types, args, kwargs)
        given: Any = args
        if (name := func.__name__).startswith(("conv", "linear")):
            outputs, inputs, *kernel = given[1].shape
            count = (given[0] if "transpose" in name else output).numel() * given[1].shape[1:].numel()
            self.shapes.layers[Layer(inputs, outputs, tuple(kernel))] += 2 * count
            if self._copies_convolutions and name.startswith("conv"):
                self.peak = max(self.peak, self.live + max(given[0].nbytes, output.nbytes))
                if output.ndim == 5:
                    self.unfolded = max(self.unfolded, output.nbytes // output.shape[1] * given[1].shape[1:].numel())
        elif "scaled_dot_product" in name:
            self.shapes.head_sizes[given[0].shape[-1]] += 4 * given[0].numel() * given[1].shape[-2]
        if name.startswith(_ALWAYS_NEW) and isinstance(output, torch.Tensor):
            self.moved += output.numel()
        return output

    def _call(self, func: OpOverload, /, *args: object, **kwargs: object) -> object:
        """Work out each new tensor's shape only once. Meta kernels are slow, and a causal decoder repeats them."""
        if (key := (func, shape_of((args, kwargs)))) in self._outputs:
            shape, dtype = self._outputs[key]
            return torch.empty(shape, dtype=dtype, device="meta")
        output = func(*args, **kwargs)
        if key[1] and func.__name__.startswith(_ALWAYS_NEW) and isinstance(output, torch.Tensor) and output.is_meta:
            self._outputs[key] = output.shape, output.dtype
        return output

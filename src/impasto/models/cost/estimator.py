"""Estimates what a request would cost on a loaded model, from its layers, the device's speed and finished jobs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import ModelMixin

from impasto.models.attention.settings import kernels_of
from impasto.models.components import skeleton
from impasto.models.cost.decoder import DecoderWork, latents_per_second
from impasto.models.cost.denoiser import DenoiserWork
from impasto.models.cost.dimensions import Dimensions, dimensions_of, usual_dimensions, works_in_pieces
from impasto.models.cost.work import Work, measure_speed
from impasto.models.devices import DTYPES
from impasto.models.memory.activations import batches_cfg, patch_volume, token_bytes
from impasto.models.memory.tiling import spatial_ratio, temporal_ratio, tile_side, tile_sides
from impasto.models.model import Model
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.models.sampling.signature import Signature, signature_of
from impasto.models.sampling.sizing import Size
from impasto.result import Result

_LONG_CALL = 0.05  # seconds by the arithmetic; a shorter call may be mostly overhead
_MOST_SLOWDOWN = 4  # a call that is slower still was held up by compiling, an upload or a busy host
_OUTPUT_BYTES, _FLOAT_BYTES = 4, 12  # of a finished pixel, and of one in float32
_FLOAT_COPIES = 2  # of an output on the host, beside the decoded one, while the pipeline converts it
DENOISER_SHARE = 0.7  # of the planner's estimate, which is one to two times the real peak
_SAMPLE_BYTES = 2 * 48_000 * 4  # of a second of sound
_ENCODE_SHARE = 0.5  # of a decode's time and memory
_QUANTIZED_SPEEDUP, _SPARSE_SPEEDUP = 2, 8  # the most that 8-bit matrix products and other attention kernels bring


@dataclass(frozen=True)
class Cost:
    """What one output of a request needs. Sizes are in bytes, beside the weights."""

    seconds: float = 0  # of its longest call
    denoiser: int = 0  # on the device, during a denoiser call
    decode: int = 0  # on the device, in the smallest tiles that it can fall back on
    floats: int = 0  # on the host, while the decoded output is converted
    output: int = 0  # on the host, once it is finished


class _Slowdown:
    """How many times longer than its arithmetic a call takes: the least that has been seen."""

    def __init__(self) -> None:
        self._least: float = _MOST_SLOWDOWN
        self._long_calls = 0

    @property
    def factor(self) -> float:
        """It is above 1 only after two long calls, since the first may be cold."""
        return self._least if self._long_calls > 1 else min(self._least, 1)

    def add(self, estimate: float, taken: Sequence[float]) -> None:
        if estimate and taken and min(taken):
            self._least = min(self._least, max(taken[1:] or taken) / estimate)
            self._long_calls += len(taken) * (estimate >= _LONG_CALL)


class Estimator:
    """Estimates costs in microseconds, on any thread. Make it, and call `learn`, on the engine thread."""

    def __init__(self, model: Model) -> None:
        checkpoint, options = model.checkpoint, model.options
        self.signature = signature_of(checkpoint.pipeline_class)
        self._checkpoint, self._device, self._dtype = checkpoint, model.device, DTYPES[model.precision]
        priors = [module for name, module in model.modules.items() if "prior" in name]
        denoiser = next((each for each in model.denoisers if each not in priors), torch.nn.Identity())
        name = next(iter(checkpoint.vae_names), "")
        vae: Any = found if isinstance(found := model.modules.get(name), ModelMixin) else None
        self._denoiser = DenoiserWork(denoiser)
        self._token_bytes = DENOISER_SHARE * token_bytes(checkpoint, denoiser, self._dtype) / options.ranks
        self.latent_side = None if vae is None else spatial_ratio(vae)
        self.frame_step = 1 if vae is None else temporal_ratio(vae)
        self._density = self._stated_density(denoiser, vae)
        self._learns_density = self._density is None or self.signature.kind == "sound"
        self._decoder, vae_dtype = None, DTYPES[model.vae_precision]
        if vae is not None and (copy := skeleton(checkpoint, name)) is not None:
            is_video = self.signature.kind in ("video", "video with sound")
            self._decoder = DecoderWork.measure(copy, vae_dtype, model.device, is_video)
        side = None if vae is None else tile_side(vae)
        # Only CUDA reports a lack of memory in time for the decode to be tried again in tiles.
        least = min(tile_sides(vae), default=side) if vae is not None and model.device.type == "cuda" else side
        self._tile_area, self._least_tile_area = side and side**2, least and least**2
        self._ranks = options.ranks
        self._linear_speedup = _QUANTIZED_SPEEDUP if options.quantization else 1
        self._attention_speedup = _SPARSE_SPEEDUP if kernels_of(options) else 1
        self._slowdowns = {"denoise": _Slowdown(), "decode": _Slowdown()}
        self._seen_size: Size | None = None  # of a request that gave none
        self._seen_frames = 0  # likewise
        self.usual = functools.cache(
            lambda signature: usual_dimensions(signature, checkpoint, self._seen_size, self._seen_frames or 1)
        )
        self._denoiser_speed = measure_speed(self._denoiser.shapes, model.device, self._dtype)
        self._decoder_speed = self._decoder and measure_speed(self._decoder.shapes, model.device, vae_dtype)

    def dimensions_of(self, call: ResolvedRequest) -> Dimensions:
        return dimensions_of(call, self._checkpoint, self.usual(call.signature), self.latent_side)

    def cost(self, dimensions: Dimensions, call: ResolvedRequest | None = None) -> Cost:
        """Return the cost of a request if it had these dimensions. With no `call`, it is that of a plain request."""
        seconds = max(self._slowdowns[stage].factor * each for stage, each in self._seconds(dimensions, call).items())
        denoiser = self._tokens(self._piece(dimensions, call)) * self._rows(call) * self._token_bytes
        decode = self._decoder.peak(dimensions, self._least_tile_area) * _vae_share(call) if self._decoder else 0
        pixels = dimensions.area * dimensions.frames
        if self._least_tile_area:
            decode += pixels * _FLOAT_BYTES
        output = pixels * _OUTPUT_BYTES + dimensions.seconds * _SAMPLE_BYTES
        floats = pixels * _FLOAT_BYTES * (_FLOAT_COPIES + (self._device.type != "cuda"))
        return Cost(seconds, int(denoiser), int(decode), floats, int(output))

    def whole_decode(self, dimensions: Dimensions) -> int:
        """Return the bytes that a decode needs so as not to fall back on smaller tiles."""
        if self._decoder is None:
            return 0
        return int(self._decoder.peak(dimensions, self._tile_area) + dimensions.area * dimensions.frames * _FLOAT_BYTES)

    def learn(self, call: ResolvedRequest, result: Result) -> None:
        """Correct the estimates by a finished job's times, and take from it what no config tells."""
        metrics, asked = result.metrics, call.request
        is_usual = all(each is None for each in (asked.width, asked.height, asked.image_path, asked.video_path))
        if (is_usual or not self.dimensions_of(call).area) and not self._seen_size and (size := _size_made(result)):
            self._seen_size = size
            self.usual.cache_clear()
        if result.frames and not (self._seen_frames or call.request.num_frames or call.input_frames):
            self._seen_frames = len(result.frames[0])
            self.usual.cache_clear()
        dimensions, calls, steps = self.dimensions_of(call), metrics["denoiser_calls_computed"], metrics["steps"]
        if calls and steps and not any(metrics["steps_skipped"]) and "resumed_from_step" not in metrics:
            volume, tokens = self._volume(self._piece(dimensions, call)), metrics["ranks"][0]["tokens"]
            if self._learns_density and volume and tokens:
                density = tokens / calls / self._rows(call) / volume
                self._density = min(density, self._density or density)
            seconds = self._seconds(dimensions, call)
            self._slowdowns["denoise"].add(seconds["denoise"], [step / 1000 * len(steps) / calls for step in steps])
            if _vae_share(call) == 1:
                self._slowdowns["decode"].add(
                    seconds["decode"], [metrics["stages"]["decode"] / 1000 / dimensions.outputs]
                )

    def _seconds(self, dimensions: Dimensions, call: ResolvedRequest | None) -> dict[str, float]:
        piece = self._piece(dimensions, call)
        work = self._denoiser.of(self._tokens(piece), self._latent_frames(piece), self._rows(call))
        linear, attention = work.linear / self._linear_speedup, work.attention / self._attention_speedup
        denoise = Work(linear, attention, work.moved).seconds_at(self._denoiser_speed) / self._ranks
        if not (self._decoder and self._decoder_speed):
            return {"denoise": denoise, "decode": 0}
        decode = self._decoder.work(dimensions, self._tile_area).seconds_at(self._decoder_speed)
        return {"denoise": denoise, "decode": decode * _vae_share(call)}

    def _piece(self, dimensions: Dimensions, call: ResolvedRequest | None) -> Dimensions:
        """Return the dimensions of one denoiser call."""
        signature: Signature = call.signature if call else self.signature
        if self._denoiser.is_unet:  # it takes its input images as channels, and not as tokens
            dimensions = replace(dimensions, reference_pixels=0)
        return dimensions.within(self.usual(signature)) if works_in_pieces(signature) else dimensions

    def _tokens(self, dimensions: Dimensions) -> float:
        return self._volume(dimensions) * (self._density or 0)

    def _volume(self, dimensions: Dimensions) -> float:
        return dimensions.seconds or dimensions.area * self._latent_frames(dimensions) + dimensions.reference_pixels

    def _latent_frames(self, dimensions: Dimensions) -> int:
        return (dimensions.frames - 1) // self.frame_step + 1

    def _rows(self, call: ResolvedRequest | None) -> int:
        signature, scale = (call.signature, call.request.guidance_scale) if call else (self.signature, None)
        return 2 if batches_cfg(signature.pipeline_class) and (scale is None or scale > 1) else 1

    def _stated_density(self, denoiser: torch.nn.Module, vae: Any) -> float | None:
        """Return the tokens for each pixel of a latent frame, or for each second of sound, if the configs tell."""
        if self.signature.kind == "sound":
            return latents_per_second(vae)
        if not (self.latent_side and hasattr(denoiser, "config")):
            return None
        if not (channels := vae.config.get("latent_channels") or vae.config.get("z_dim")):
            return None
        return 1 / self.latent_side**2 / (1 if self._denoiser.is_unet else patch_volume(denoiser.config, channels))


def _vae_share(call: ResolvedRequest | None) -> float:
    """Return how much of a decode the request asks of the VAE. With no decode, it may still encode an input."""
    if not (call and (call.request.use_tiny_decoder or call.arguments.get("output_type") == "latent")):
        return 1
    return _ENCODE_SHARE if call.request.image_path is not None or call.request.video_path is not None else 0


def _size_made(result: Result) -> Size | None:
    if result.frames:
        return result.frames[0].shape[2], result.frames[0].shape[1]
    return result.images[0].size if result.images else None

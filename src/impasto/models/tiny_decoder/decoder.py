"""A tiny decoder behind the interface of the VAE that it replaces."""

from collections.abc import Iterator

import diffusers
import torch
import torch.nn.functional as F
from diffusers.models.autoencoders.vae import DecoderOutput

from impasto.models.tiny_decoder.file import TinyDecoderFile


class TinyDecoder(torch.nn.Module):
    """Takes the latents that a pipeline gives to its VAE, and returns pixels in the VAE's layout and range."""

    def __init__(self, file: TinyDecoderFile, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.decoder = file.load(device, dtype)
        self._convention, self._config, self._device, self.dtype = file.convention, file.config, device, dtype

    def stand_in_for(self, vae: diffusers.ModelMixin, pipeline: object) -> None:
        """Take over the conventions of the VAE, once that is loaded."""
        self._scale, self._shift, self._patch = _normalization(vae) if self._convention.normalized else (1.0, 0.0, 1)
        self._chunk = getattr(vae, "tokens_chunk_size", None)  # latent frames that were encoded on their own
        self._pixel_mean, self._pixel_std = (getattr(pipeline, name, 0.5) for name in ("pixel_mean", "pixel_std"))

    @torch.no_grad()
    def decode(self, latents: torch.Tensor, return_dict: bool = True) -> DecoderOutput | tuple[torch.Tensor]:
        """Decode (batch, channels, height, width), or for a video VAE (batch, channels, frames, height, width)."""
        x = F.pixel_unshuffle(latents.to(self._device, torch.float32).movedim(1, -3), self._patch)
        x = F.pixel_shuffle(x * self._per_channel(self._scale) + self._per_channel(self._shift), self._patch)
        x = x / self._config.get("scaling_factor", 1) + (self._config.get("shift_factor") or 0)
        clips = (x if latents.ndim == 5 else x[:, None]).to(self.dtype)

        counts, ratio = self._frame_counts(clips.shape[1]), self.decoder.spatial_ratio
        pixels = clips.new_empty(len(clips), sum(counts), 3, x.shape[-2] * ratio, x.shape[-1] * ratio)
        mean, std = self._per_channel(self._pixel_mean), self._per_channel(self._pixel_std)
        for clip, output in zip(clips, pixels, strict=True):
            for frames, target in zip(self._frames(clip), output.split(counts), strict=True):
                target.copy_((frames[-len(target) :] - mean) / std)
        sample = pixels.movedim(2, 1) if latents.ndim == 5 else pixels[:, 0]
        return DecoderOutput(sample) if return_dict else (sample,)

    def _frames(self, clip: torch.Tensor) -> Iterator[torch.Tensor]:
        """Decode one latent frame at a time, so that the activations do not grow with a video's length."""
        past = self.decoder.empty_past(clip)
        for latent in clip.split(1):
            frames, past = self.decoder(latent.clone(memory_format=torch.channels_last), past)
            yield frames

    def _frame_counts(self, length: int) -> list[int]:
        """Return how many frames each latent frame stands for. In a causal VAE, the first stands for only one."""
        ratio = self.decoder.temporal_ratio or 1
        if length % 2 == 0 and not self._convention.trims_even:
            return [ratio] * length
        return [ratio if index % (self._chunk or length) else 1 for index in range(length)]

    def _per_channel(self, values: object) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.float32).to(self._device).view(-1, 1, 1)


def _statistic(vae: diffusers.ModelMixin, name: str) -> torch.Tensor | None:
    """Return `latents_mean` or `latents_std`, which a VAE keeps in its config or in a buffer."""
    values = vae.config.get(name) or dict(vae.named_buffers(recurse=False)).get(name)
    return None if values is None else torch.as_tensor(values).to("cpu", torch.float32)


def _normalization(vae: diffusers.ModelMixin) -> tuple[torch.Tensor | float, torch.Tensor | float, int]:
    """Return the scale and shift that turn the VAE's latents into the denoiser's, and the patch size they apply at."""
    if isinstance(norm := getattr(vae, "bn", None), torch.nn.BatchNorm2d):
        assert norm.running_mean is not None and norm.running_var is not None
        scale = (norm.running_var.float().cpu() + norm.eps).rsqrt()
        return scale, -norm.running_mean.float().cpu() * scale, vae.config.patch_size[0]
    factor = vae.config.get("scaling_factor") or 1.0
    mean, std = _statistic(vae, "latents_mean"), _statistic(vae, "latents_std")
    if mean is None or std is None:
        return factor, -(vae.config.get("shift_factor") or 0.0) * factor, 1
    return factor / std, -mean * factor / std, 1

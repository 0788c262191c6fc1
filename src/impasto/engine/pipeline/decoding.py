"""How one run decodes: with the VAE or the tiny decoder, and a whole video or the frame that its preview shows."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DecoderOutput

from impasto.models.model import Model

_CONTEXT = 1  # the latent frames that are decoded before the one that a preview shows


class RunDecoder:
    """A run's `decode_hook`."""

    def __init__(self, model: Model, is_tiny: bool, one_frame: bool) -> None:
        self.was_called = False
        self._model, self._one_frame = model, one_frame
        self._tiny = model.tiny_decoder if is_tiny else None

    def __call__(self, decode: Callable[..., Any], /, *args: Any, **kwargs: Any) -> object:
        self.was_called = True
        latents, *others = args or [kwargs.pop("z")]
        window = self._window(latents) if self._one_frame and latents.ndim == 5 else None
        latents = latents if window is None else latents[:, :, window]
        return_dict = kwargs.get("return_dict", True)
        output = self._tiny.decode(latents, return_dict) if self._tiny else decode(latents, *others, **kwargs)
        if window is None:
            return output
        last = output[0][:, :, -1:]
        return DecoderOutput(last) if return_dict else (last,)

    def _window(self, latents: torch.Tensor) -> slice | None:
        """Return the few latent frames that end nearest the video's middle, or None if it has no more than those."""
        vae = self._model.modules[self._model.checkpoint.vae_names[0]]
        # Some VAEs decode only whole chunks, with their overlap.
        chunk = getattr(vae, "tokens_chunk_size", 1)
        length, total = chunk + getattr(vae, "token_overlap", _CONTEXT), latents.shape[2]
        start = max(0, round((total // 2 + 1 - length) / chunk)) * chunk
        return slice(start, start + length) if total > length else None

"""Autotuning a VAE's decoder: stock, with channels-last weights, or compiled."""

import functools
from collections.abc import Hashable

import diffusers
import torch

from impasto.compilation.autotune import AutotuneResult, autotune, shape_label
from impasto.compilation.compiler import compile_forward, replace_forwards
from impasto.utils.tensors import Args, Kwargs, shape_of

STOCK, CHANNELS_LAST, COMPILED = "stock", "channels last", "compiled"

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class AutotunedDecoder:
    """Replaces a VAE's `decode`. The first call is autotuned, and later ones run the fastest variant."""

    def __init__(self, name: str, vae: diffusers.ModelMixin, device: torch.device) -> None:
        self.is_tuning = True
        self.results: list[AutotuneResult] = []
        self._name = name
        self._device = device
        self._decoder = vae.decoder
        self._decode = vae.decode
        # Tiles come in many shapes, and a causal decoder carries a cache from one frame to the next.
        self._can_compile = not (getattr(vae, "use_tiling", False) or hasattr(vae, "clear_cache"))
        self._forwards = {self._decoder: compile_forward(self._decoder.forward, dynamic=False)}
        self._compiled_shape: Hashable = ()
        vae.decode = functools.wraps(vae.decode)(functools.partial(self))

    def __call__(self, *args: object, **kwargs: object) -> object:
        shape = shape_of((args, kwargs))
        output = self._run(shape == self._compiled_shape, args, kwargs)
        if self.is_tuning and shape is not None and not self.results:
            self._autotune(shape, args, kwargs)
        return output

    def _run(self, use_compiled: bool, args: Args, kwargs: Kwargs) -> object:
        with replace_forwards(self._forwards if use_compiled else {}):
            return self._decode(*args, **kwargs)

    def _autotune(self, shape: Hashable, args: Args, kwargs: Kwargs) -> None:
        stock = {weight: weight.data for weight in self._decoder.parameters() if weight.ndim in _FORMATS}
        with torch.inference_mode(False):
            last = {weight: data.contiguous(memory_format=_FORMATS[data.ndim]) for weight, data in stock.items()}

        def set_layout(variant: str) -> None:
            for weight, data in (stock if variant == STOCK else last).items():
                weight.data = data

        def run(variant: str) -> object:
            set_layout(variant)
            return self._run(variant == COMPILED, args, kwargs)

        variants = [STOCK, CHANNELS_LAST, COMPILED] if self._can_compile else [STOCK, CHANNELS_LAST]
        candidates = {variant: functools.partial(run, variant) for variant in variants}
        try:
            self.results.append(autotune(f"{self._name} on {shape_label(args, kwargs)}", candidates, self._device))
        finally:
            chosen = self.results[0].chosen if self.results else STOCK
            set_layout(chosen)
        if chosen == COMPILED:
            self._compiled_shape = shape

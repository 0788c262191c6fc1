"""A VAE whose decoder is compiled, or has its channels last, where the warm-up measured that as faster."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from impasto.compilation.autotune import AutotuneResult, race, size_of
from impasto.compilation.compiler import compiled, replacing
from impasto.utils.tensors import shape_of

STOCK, CHANNELS_LAST, COMPILED = "stock", "channels last", "compiled"

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class FastDecoder:
    """Takes the place of the VAE's `decode`."""

    def __init__(self, name: str, vae: Any, device: torch.device) -> None:
        self.learning = True  # while set, the first call is raced
        self.races: list[AutotuneResult] = []
        self._name = name
        self._device = device
        self._decoder = vae.decoder
        self._decode = vae.decode
        # Tiles come in many shapes, and a causal decoder carries a cache from one frame to the next.
        self._compiles = not (getattr(vae, "use_tiling", False) or hasattr(vae, "clear_cache"))
        self._forwards = {vae.decoder: compiled(vae.decoder.forward, dynamic=False)}
        self._compiled_for: Hashable = ()
        vae.decode = functools.wraps(vae.decode)(lambda *args, **kwargs: self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        shape = shape_of((args, kwargs))
        output = self._run(shape == self._compiled_for, args, kwargs)
        if self.learning and shape is not None and not self.races:
            self._race(shape, args, kwargs)
        return output

    def _run(self, use_compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with replacing(self._forwards if use_compiled else {}):
            return self._decode(*args, **kwargs)

    def _race(self, shape: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        stock = {weight: weight.data for weight in self._decoder.parameters() if weight.ndim in _FORMATS}
        with torch.inference_mode(False):
            last = {weight: data.contiguous(memory_format=_FORMATS[data.ndim]) for weight, data in stock.items()}

        def run(weights: dict[Any, torch.Tensor], use_compiled: bool) -> Any:
            _load(weights)
            return self._run(use_compiled, args, kwargs)

        entrants = {STOCK: lambda: run(stock, False), CHANNELS_LAST: lambda: run(last, False)}
        if self._compiles:
            entrants[COMPILED] = lambda: run(last, True)
        try:
            self.races.append(race(f"{self._name} on {size_of(args, kwargs)}", entrants, self._device))
        finally:
            winner = self.races[0].winner if self.races else STOCK
            _load(stock if winner == STOCK else last)
        if winner == COMPILED:
            self._compiled_for = shape


def _load(weights: dict[Any, torch.Tensor]) -> None:
    for weight, data in weights.items():
        weight.data = data

"""Autotuning a VAE's decoder: stock, with channels-last weights, or compiled."""

import functools
import itertools
from collections.abc import Hashable, Iterable

import diffusers
import torch

from impasto.compilation.autotune import AutotuneResult, Tolerance, autotune, shape_label
from impasto.compilation.compiler import replace_forwards
from impasto.compilation.forwards import Compiler, Graphs
from impasto.compilation.shapes import ShapeTuner
from impasto.compilation.timing import timed
from impasto.utils.tensors import Args, Kwargs, shape_of

STOCK, CHANNELS_LAST, COMPILED = "stock", "channels last", "compiled"

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


class AutotunedDecoder(ShapeTuner):
    """Replaces a VAE's `decode`. Its first shape decides the weights' layout, and whether compiling is worth trying."""

    def __init__(self, name: str, vae: diffusers.ModelMixin, compiler: Compiler) -> None:
        super().__init__(name, compiler)
        self._decoder = vae.decoder
        self._decode = vae.decode
        # Tiles come in many shapes, and a causal decoder carries a cache from one frame to the next.
        can_compile = not (getattr(vae, "use_tiling", False) or hasattr(vae, "clear_cache"))
        self._tolerance = Tolerance.of(vae)
        self._forwards = compiler.forwards([self._decoder] if can_compile else [], False, self._tolerance)
        self._compiled_shapes: set[Hashable] = set()
        self._calls = itertools.count()
        vae.decode = functools.wraps(vae.decode)(functools.partial(self))

    def __call__(self, *args: object, **kwargs: object) -> object:
        shape = shape_of((args, kwargs))
        if shape is not None and self._compiler.is_warming_up and not self.results and not self.recall(shape):
            return self._autotune_first(shape, args, kwargs)
        may_tune = shape is not None and self._compiled_shapes and not self._compiler.is_warming_up
        if may_tune and self._needs_tuning(shape, next(self._calls)):
            usual, static = (functools.partial(self._run, compiled, args, kwargs) for compiled in (False, True))
            return self._tune_recurring(shape, usual, static, lambda: self._autotune_other(shape, args, kwargs))
        return self._watch(shape, lambda: self._run(shape in self._compiled_shapes, args, kwargs))

    @property
    def graphs_in_use(self) -> Iterable[Graphs]:
        return [forward.graphs for forward in self._forwards.values() if self._compiled_shapes]

    def _adopt(self, shape: Hashable, result: AutotuneResult) -> None:
        if result.chosen != STOCK:
            self._set_layout(self._channels_last())
        if result.chosen == COMPILED:
            self._compiled_shapes.add(shape)

    def _run(self, use_compiled: bool, args: Args, kwargs: Kwargs) -> object:
        with replace_forwards(self._forwards if use_compiled else {}):
            return self._decode(*args, **kwargs)

    def _autotune_first(self, shape: Hashable, args: Args, kwargs: Kwargs) -> object:
        last = self._channels_last()
        stock = {weight: weight.data for weight in last}

        def run(variant: str) -> object:
            self._set_layout(stock if variant == STOCK else last)
            return self._run(variant == COMPILED, args, kwargs)

        variants = [STOCK, CHANNELS_LAST, COMPILED] if self._forwards else [STOCK, CHANNELS_LAST]
        candidates = {variant: self._candidate(run, variant) for variant in variants}
        label, device = f"{self.name} on {shape_label(args, kwargs)}", self._compiler.device
        reference = timed(candidates[STOCK], device)
        try:
            result = autotune(label, candidates, device, *self._tolerance, reference)
        finally:
            self._set_layout(stock)
        self._record(shape, result, is_lasting=not result.errors)
        return reference.output

    def _autotune_other(self, shape: Hashable, args: Args, kwargs: Kwargs) -> object:
        candidates = {v: self._candidate(self._run, v == COMPILED, args, kwargs) for v in (CHANNELS_LAST, COMPILED)}
        label, device = f"{self.name} on {shape_label(args, kwargs)}", self._compiler.device
        reference = timed(candidates[CHANNELS_LAST], device)
        result = autotune(label, candidates, device, *self._tolerance, reference, is_brief=True)
        self._record(shape, result, is_lasting=not result.errors)
        return reference.output

    def _channels_last(self) -> dict[torch.nn.Parameter, torch.Tensor]:
        weights = [weight for weight in self._decoder.parameters() if weight.ndim in _FORMATS]
        with torch.inference_mode(False):
            return {weight: weight.data.contiguous(memory_format=_FORMATS[weight.ndim]) for weight in weights}

    @staticmethod
    def _set_layout(layout: dict[torch.nn.Parameter, torch.Tensor]) -> None:
        for weight, data in layout.items():
            weight.data = data

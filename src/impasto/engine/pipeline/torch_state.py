"""State that torch and diffusers keep on the thread or on shared modules, kept apart for each run.

Runs take turns on one thread. Without this, one run's grad mode, autocast, attention processors, LoRAs
or draws from the global generator would reach the others, and would outlive a run that was cancelled.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from impasto.models.lora.registry import loras_by_stage, target_warnings
from impasto.models.model import Model
from impasto.request import Request


class TorchState:
    def __init__(self, model: Model, request: Request) -> None:
        assert request.seed is not None
        device, attention_layers = model.device, model.attention_layers
        # Not the seed itself: noise from the global generator would then repeat the starting noise.
        seed = request.seed ^ 0x9E3779B9
        self._device = device.type
        self._adapters = model.adapters
        self._loras, self._second_stage_loras = loras_by_stage(request)
        loras = self._loras | self._second_stage_loras
        self._adapters.load(loras)  # one that does not fit is refused before the pipeline starts
        self.warnings = target_warnings(model.checkpoint, request)
        self.warnings += [warning for lora in loras for warning in self._adapters.warnings(lora)]
        self._layers = attention_layers
        self._stock = self._processors = [layer.processor for layer in attention_layers]
        self._inference, self._grad = False, False
        self._autocast = False, torch.get_autocast_dtype(device.type)
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._random = [torch.Generator(g.device).manual_seed(seed).get_state() for g in self._generators]

    @property
    def swaps_processors(self) -> bool:
        return self._processors != self._stock

    @property
    def state(self) -> Hashable:
        """Runs of equal state get equal outputs from the shared weights."""
        own = tuple(map(id, self._processors)) if self.swaps_processors else None
        return tuple(self._loras.items()), own, self._inference, self._grad, self._autocast

    @property
    def kind(self) -> Hashable:
        """Runs of one kind take the same path through the denoiser's code."""
        return tuple(map(type, self._processors)) if self.swaps_processors else None, self._autocast

    def exported(self) -> Any:
        """What another rank needs of it."""
        return self._loras, self._inference, self._grad, self._autocast

    def adopt(self, exported: Any) -> None:
        self._loras, self._inference, self._grad, self._autocast = exported

    def use_loras(self) -> None:
        """It may load them, which cannot be done while stand-ins take the place of the denoiser's blocks."""
        self._adapters.use(self._loras)

    def begin_second_stage(self) -> None:
        self._loras = self._second_stage_loras
        self.use_loras()

    @contextmanager
    def modes(self) -> Iterator[None]:
        self.use_loras()  # and left on, since the next turn most often wants the same
        # Leaving inference_mode also puts back the grad mode and autocast, whatever the run did to them.
        with torch.inference_mode(self._inference):
            torch.set_grad_enabled(self._grad)
            torch.set_autocast_enabled(self._device, self._autocast[0])
            torch.set_autocast_dtype(self._device, self._autocast[1])
            self._install(self._processors, over=self._stock)
            try:
                yield
            finally:
                self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
                self._autocast = torch.is_autocast_enabled(self._device), torch.get_autocast_dtype(self._device)
                self._processors = [layer.processor for layer in self._layers]
                self._install(self._stock, over=self._processors)

    @contextmanager
    def randomness(self, keep: bool = True) -> Iterator[None]:
        """Lend the run the global generators. Unless `keep`, its draws are forgotten."""
        outside = self._swap(self._random)
        try:
            yield
        finally:
            inside = self._swap(outside)
            if keep:
                self._random = inside

    def _swap(self, states: list[torch.Tensor]) -> list[torch.Tensor]:
        before = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
        return before

    def _install(self, processors: list[Any], over: list[Any]) -> None:
        if processors != over:
            for layer, processor in zip(self._layers, processors, strict=True):
                layer.processor = processor

"""The state that torch and diffusers keep on the thread or on shared modules, saved and restored for each run.

Runs take turns on one thread. Without this, one run's grad mode, autocast, attention processors, LoRAs or draws from
the global generator would affect the others, and would outlive a run that was cancelled.
"""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from impasto.models.controls.ip_scales import Scales
from impasto.models.lora.registry import Lora, loras_by_stage, target_warnings
from impasto.models.model import Model
from impasto.request import Request
from impasto.utils.generators import Generators, drawing_from

_RUN_IDS = itertools.count()


class TorchModes(NamedTuple):
    """The part of a run's torch state that is plain data, which other ranks get with each call."""

    loras: dict[Lora, float]  # with their scales
    inference: bool
    grad: bool
    autocast: tuple[bool, torch.dtype]
    ip_scales: Scales


class TorchState:
    """One run's grad and autocast modes, LoRAs, attention processors, IP-Adapter scales and global random state."""

    def __init__(self, model: Model, request: Request) -> None:
        """With no seed in the request, the run has no random state of its own, and draws from the process's."""
        self.run_id = next(_RUN_IDS)
        device = model.device
        self._device_type = device.type
        self._adapters = model.adapters
        first_stage_loras, self._second_stage_loras = loras_by_stage(request)
        self._ip_scales = model.ip_scales
        autocast = False, torch.get_autocast_dtype(device.type)
        scales = self._ip_scales.for_request(request.ip_adapter_scale)
        self.modes = TorchModes(first_stage_loras, False, False, autocast, scales)
        loras = first_stage_loras | self._second_stage_loras
        self._adapters.load(loras)  # so that a LoRA that does not fit is refused before the pipeline starts
        self.warnings = target_warnings(model.checkpoint, request)
        self.warnings += [warning for lora in loras for warning in self._adapters.warnings(lora)]
        self._layers = model.attention_layers
        self._stock_processors = self._processors = [layer.processor for layer in self._layers]
        # Not the seed itself, or noise from the global generator would repeat the starting noise.
        self._generators = None if request.seed is None else Generators.seeded(request.seed ^ 0x9E3779B9)

    @property
    def swaps_processors(self) -> bool:
        return self._processors != self._stock_processors

    @property
    def own_processors(self) -> list[Any]:
        """The attention processors that the run's pipeline has put in."""
        if not self.swaps_processors:
            return []
        return [own for own, stock in zip(self._processors, self._stock_processors, strict=True) if own is not stock]

    @property
    def generators(self) -> Generators | None:
        """What the run draws from in place of torch's global generators."""
        return self._generators

    @property
    def key(self) -> Hashable:
        """Equal for runs that get the same outputs from the shared weights."""
        processors = tuple(map(id, self._processors)) if self.swaps_processors else None
        return tuple(self.modes.loras.items()), processors, *self.modes[1:]

    @property
    def code_path(self) -> Hashable:
        """Equal for runs that take the same path through the denoiser's code."""
        return tuple(map(type, self._processors)) if self.swaps_processors else None, self.modes.autocast

    def use_loras(self) -> None:
        """Activate the run's LoRAs. This may load them, which is impossible while proxies replace the blocks."""
        self._adapters.use(self.modes.loras)

    def begin_second_stage(self) -> None:
        self.modes = self.modes._replace(loras=self._second_stage_loras)
        self.use_loras()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Apply the run's modes, processors and generators, and on leaving save what the run has changed in them."""
        self.use_loras()  # they are left on, since the next run most often wants the same
        device_type = self._device_type
        # Leaving inference_mode also restores the grad mode and autocast, whatever the run did to them.
        with torch.inference_mode(self.modes.inference), drawing_from(self._generators):
            torch.set_grad_enabled(self.modes.grad)
            torch.set_autocast_enabled(device_type, self.modes.autocast[0])
            torch.set_autocast_dtype(device_type, self.modes.autocast[1])
            self._set_processors(self._processors)
            stock_scales = self._ip_scales.swap(self.modes.ip_scales)
            try:
                yield
            finally:
                autocast = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
                inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
                self.modes = TorchModes(self.modes.loras, inference, grad, autocast, self._ip_scales.swap(stock_scales))
                self._processors = [layer.processor for layer in self._layers]
                self._set_processors(self._stock_processors)

    def _set_processors(self, processors: list[Any]) -> None:
        if self.swaps_processors:
            for layer, processor in zip(self._layers, processors, strict=True):
                layer.processor = processor

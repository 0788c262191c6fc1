"""`--performance-mode speed` for a loaded model."""

from typing import TYPE_CHECKING, Any

import torch

from impasto.compilation.autotune import AutotuneResult
from impasto.compilation.decoder import FastDecoder
from impasto.compilation.denoiser import FastDenoiser
from impasto.models.components import role_of
from impasto.models.memory.offload import offloads
from impasto.models.transforms.base import ModelTransform
from impasto.options import ModelOptions

if TYPE_CHECKING:
    from impasto.models.model import Model


class SpeedMode(ModelTransform):
    """Applies `--performance-mode speed`."""

    def apply(self, model: "Model") -> None:
        if model.options.performance_mode == "speed":
            model.speed = Speed(model.held, model.options, model.device)


class Speed:
    def __init__(self, modules: dict[str, Any], options: ModelOptions, device: torch.device) -> None:
        self._denoisers: list[FastDenoiser] = []
        self._decoders: list[FastDecoder] = []
        moves = bool(options.dit_cpu_offload or options.dit_layerwise_offload)
        for name, module in modules.items():
            role = role_of(name, type(module))
            if role == "denoiser":
                self._denoisers.append(FastDenoiser(name, module, device, moves, options.enable_torch_compile))
                parts = list(module.modules())
                module._impasto_fast = self._denoisers[-1], parts, [part.forward for part in parts]
            elif role == "VAE" and hasattr(module, "decoder") and not offloads(options, role):
                self._decoders.append(FastDecoder(name, module, device))

    @property
    def races(self) -> list[AutotuneResult]:
        attention = [part.attention for part in self._denoisers if part.attention]
        return attention + [race for part in self._parts for race in part.races]

    @property
    def longest_call(self) -> float:
        return max((race.seconds[race.winner] for part in self._denoisers for race in part.races), default=0)

    def settle(self) -> None:
        """Race no more: calls of other shapes take what serves all."""
        for part in self._parts:
            part.learning = False

    def release(self) -> None:
        for denoiser in self._denoisers:
            denoiser.release()

    @property
    def _parts(self) -> list[FastDenoiser | FastDecoder]:
        return [*self._denoisers, *self._decoders]


def fast_route(denoiser: Any) -> FastDenoiser | None:
    """None too while a pipeline has hooked one of its layers, as skip-layer guidance does between a step's calls."""
    route, parts, forwards = vars(denoiser).get("_impasto_fast", (None, [], []))
    return route if [part.forward for part in parts] == forwards else None

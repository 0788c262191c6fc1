"""`--performance-mode speed` for a loaded model."""

from typing import Any

import torch

from impasto.models.offload import offloads
from impasto.models.parts import role_of
from impasto.options import ModelOptions
from impasto.speed.decoder import FastDecoder
from impasto.speed.denoiser import FastDenoiser
from impasto.speed.race import Race


class Speed:
    def __init__(self, modules: dict[str, Any], options: ModelOptions, device: torch.device) -> None:
        self._denoisers: list[FastDenoiser] = []
        self._decoders: list[FastDecoder] = []
        moves = options.dit_cpu_offload or options.dit_layerwise_offload
        for name, module in modules.items():
            role = role_of(name, type(module))
            if role == "denoiser":
                module._impasto_fast = FastDenoiser(name, module, device, moves, options.enable_torch_compile)
                self._denoisers.append(module._impasto_fast)
            elif role == "VAE" and hasattr(module, "decoder") and not offloads(options, role):
                self._decoders.append(FastDecoder(name, module, device))

    @property
    def races(self) -> list[Race]:
        return [race for part in self._parts for race in part.races]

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
    route: FastDenoiser | None = vars(denoiser).get("_impasto_fast")
    return route

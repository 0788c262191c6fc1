"""The transform for `--performance-mode speed`, which autotunes the denoisers and VAE decoders."""

from weakref import WeakValueDictionary

import torch

from impasto.compilation.autotune import AutotuneResult
from impasto.compilation.decoder import AutotunedDecoder
from impasto.compilation.denoiser import AutotunedDenoiser
from impasto.models.memory.offload import offloads, streams
from impasto.models.model import Model, ModelTransform

# By the id of the wrapped module, which stays valid since each value holds its module. The Autotuner owns the values.
_AUTOTUNED: WeakValueDictionary[int, AutotunedDenoiser] = WeakValueDictionary()


class SpeedMode(ModelTransform):
    """Sets `Model.autotuner`. The autotuning itself happens during the warm-up."""

    def apply(self, model: Model) -> None:
        if model.options.performance_mode == "speed":
            model.autotuner = Autotuner(model)


class Autotuner:
    """Owns a model's autotuned denoisers and decoders, and collects their results."""

    def __init__(self, model: Model) -> None:
        options, device, must_compile = model.options, model.device, model.options.enable_torch_compile
        offloaded = offloads(options, "denoiser") or streams(options, "denoiser")
        self._denoisers = []
        for name, module in model.held_in_role("denoiser").items():
            tuned = _AUTOTUNED[id(module)] = AutotunedDenoiser(name, module, device, offloaded, must_compile)
            self._denoisers.append(tuned)
        vaes = {} if offloads(options, "VAE") else model.held_in_role("VAE")
        self._decoders = [AutotunedDecoder(name, vae, device) for name, vae in vaes.items() if hasattr(vae, "decoder")]

    @property
    def results(self) -> list[AutotuneResult]:
        attention = [denoiser.attention for denoiser in self._denoisers if denoiser.attention]
        return attention + [result for tuned in self._denoisers + self._decoders for result in tuned.results]

    @property
    def longest_call(self) -> float:
        """The seconds that the slowest autotuned denoiser call takes in its chosen variant."""
        return max((result.seconds[result.chosen] for each in self._denoisers for result in each.results), default=0)

    def stop_tuning(self) -> None:
        """End the autotuning. From now on, a new shape runs in the variant that serves every shape."""
        for tuned in self._denoisers + self._decoders:
            tuned.is_tuning = False

    def release_graphs(self) -> None:
        for denoiser in self._denoisers:
            denoiser.release_graphs()


def autotuned(denoiser: torch.nn.Module) -> AutotunedDenoiser | None:
    """Return a denoiser's autotuned wrapper, or None if it has none or a pipeline has hooked one of its layers."""
    tuned = _AUTOTUNED.get(id(denoiser))
    return None if tuned is None or tuned.is_hooked() else tuned

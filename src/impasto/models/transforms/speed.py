"""The transform for `--performance-mode speed`, which autotunes the denoisers and VAE decoders."""

import pickle
from weakref import WeakValueDictionary

import torch

from impasto.compilation.autotune import AutotuneResult
from impasto.compilation.cache import CacheEntry
from impasto.compilation.decoder import AutotunedDecoder
from impasto.compilation.denoiser import AutotunedDenoiser
from impasto.compilation.forwards import Graphs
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
    """Owns a model's autotuned denoisers and decoders, collects their results, and carries them to the next start."""

    def __init__(self, model: Model) -> None:
        assert model.compiler is not None
        options, compiler, must_compile = model.options, model.compiler, model.options.enable_torch_compile
        self._compiler = compiler
        self._has_ranks = model.shard is not None
        offloaded = offloads(options, "denoiser") or streams(options, "denoiser")
        self._denoisers = []
        for name, module in model.held_in_role("denoiser").items():
            tuned = _AUTOTUNED[id(module)] = AutotunedDenoiser(name, module, compiler, offloaded, must_compile)
            self._denoisers.append(tuned)
        vaes = {} if offloads(options, "VAE") else model.held_in_role("VAE")
        vaes |= {"tiny decoder": model.tiny_decoder} if model.tiny_decoder else {}
        decoders = [AutotunedDecoder(name, vae, compiler) for name, vae in vaes.items() if hasattr(vae, "decoder")]
        self._tuners = [*self._denoisers, *decoders]

    @property
    def results(self) -> list[AutotuneResult]:
        return [result for tuner in self._tuners for result in list(tuner.results.values())]

    @property
    def longest_call(self) -> float:
        """The seconds that the slowest autotuned denoiser call takes in its chosen variant."""
        return max((denoiser.longest_call for denoiser in self._denoisers), default=0)

    @property
    def has_short_calls(self) -> bool:
        return all(denoiser.has_short_calls for denoiser in self._denoisers)

    def limit_shapes(self) -> None:
        """For the rest of the warm-up, run a new shape in the variant that serves every shape."""
        for tuner in self._tuners:
            tuner.is_tuning = False

    def stop_tuning(self) -> None:
        """End the warm-up. From now on, whatever is new is compiled in the background."""
        self._compiler.end_warm_up()

    def save(self, warmup: object) -> None:
        """Record which choices and graphs this warm-up has left in the cache, unless some could not be stored."""
        forms = {graphs.key: graphs.stored_forms for graphs in self._graphs_in_use}
        if None not in forms.values():
            self._entry(warmup).write(pickle.dumps(([list(tuner.results) for tuner in self._tuners], forms)))

    def restore(self, warmup: object) -> bool:
        """Load what an earlier start saved after this warm-up. Return whether nothing is left to compile or time."""
        if self._has_ranks or (data := self._entry(warmup).read()) is None:  # other ranks load theirs at a call
            return False
        shapes, forms = pickle.loads(data)
        if not all(tuner.recall(shape) for tuner, own in zip(self._tuners, shapes, strict=True) for shape in own):
            return False
        return all(graphs.key in forms and all(map(graphs.load, forms[graphs.key])) for graphs in self._graphs_in_use)

    def release_graphs(self) -> None:
        for denoiser in self._denoisers:
            denoiser.release_graphs()

    @property
    def _graphs_in_use(self) -> list[Graphs]:
        return [graphs for tuner in self._tuners for graphs in tuner.graphs_in_use]

    def _entry(self, warmup: object) -> CacheEntry:
        return CacheEntry("warmups", (self._compiler.key, warmup), self._compiler.device)


def autotuned(denoiser: torch.nn.Module) -> AutotunedDenoiser | None:
    """Return a denoiser's autotuned wrapper, or None if it has none or a pipeline has hooked one of its layers."""
    tuned = _AUTOTUNED.get(id(denoiser))
    return None if tuned is None or tuned.is_hooked() else tuned

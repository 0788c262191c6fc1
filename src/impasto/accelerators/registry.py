"""The accelerators that a model's requests can ask for: the built-in ones, and those in the user's files."""

import copy
import importlib.util
import sys
import traceback
import uuid
from pathlib import Path
from typing import Self

from impasto.accelerators.attention import ApproximateAttention
from impasto.accelerators.base import Accelerator
from impasto.accelerators.block_cache.cache import BlockCache
from impasto.accelerators.cfg_truncation import CFGTruncation
from impasto.accelerators.forecast.forecast import Forecast
from impasto.accelerators.forecast.planned import PlannedForecast
from impasto.accelerators.forecast.speedup import SpeedupForecast
from impasto.errors import RequestError, one_line, suggestion
from impasto.models.checkpoint import Checkpoint
from impasto.request import Request

_MODULE_PREFIX = "impasto_accelerator_"


class AcceleratorRegistry:
    """Creates the accelerators of each run from its request."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._custom: dict[str, type[Accelerator]] = {}
        for path in checkpoint.options.accelerator_path or ():
            for found in _import_accelerators(path):
                if found.name in (*self._custom, Forecast.name, ApproximateAttention.name, BlockCache.name):
                    raise RequestError(f"the name {found.name} in {path} is taken; choose another", "accelerator_path")
                self._custom[found.name] = found

    def for_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Return this registry for a later state of a pipeline in memory. The users' files are not run again."""
        registry = copy.copy(self)
        registry._checkpoint = checkpoint
        return registry

    def is_custom(self, name: str) -> bool:
        return name in self._custom

    def create(self, request: Request) -> list[Accelerator]:
        """Return new accelerators for one run, in the order in which they see a denoiser call."""
        checkpoint = self._checkpoint
        if request.cache_plan and (planned := request.cache_plan.accelerators):
            request = request.but(accelerators=planned | (request.accelerators or {}))
        # A user's file may take CFG truncation's name, as it could before that was built in.
        built_in: dict[str, type[Accelerator]] = {CFGTruncation.name: CFGTruncation}
        kinds = self._custom if CFGTruncation.name in self._custom else built_in | self._custom
        for name in (request.accelerators or {}).keys() - {*kinds, ApproximateAttention.name}:
            known = f"the loaded ones are {', '.join(self._custom)}" if self._custom else "no accelerator is loaded"
            raise RequestError(f"there is no {name[:100]}; {suggestion(name, kinds, known)}", "accelerators")
        # The forecast skips whole steps, so it comes first. The block cache is last, as it expects its call to run.
        named = [self._create_named(kind, request) for kind in kinds.values()]
        forecast_kind = SpeedupForecast if request.cache_plan is None else PlannedForecast
        forecast, attention, cache = (
            kind.from_request(request, checkpoint) for kind in (forecast_kind, ApproximateAttention, BlockCache)
        )
        accelerators = list(filter(None, [forecast, *named, attention, cache]))
        for each in accelerators:
            if other := next((other for other in accelerators if other.name in each.conflicts), None):
                raise RequestError(f"{each.name} cannot be combined with {other.name}; drop one", "accelerators")
        return accelerators

    def _create_named(self, kind: type[Accelerator], request: Request) -> Accelerator | None:
        name = kind.name
        try:
            accelerator = kind.from_request(request, self._checkpoint)
        except Exception as error:
            cause = error if isinstance(error, RequestError) else f"{type(error).__name__}: {one_line(error)}"
            raise RequestError(f"{name}: {cause}", "accelerators") from error
        # Other ranks would not be patched, and compiled code would ignore a hook on its layers.
        options = self._checkpoint.options
        conflict = options.parallel_fields[0] if options.ranks > 1 else options.compiling_option
        if accelerator and accelerator.patches_forward and conflict:
            raise RequestError(f"{name} patches the denoiser, which rules out {conflict}; drop one", "accelerators")
        return accelerator


def file_at_fault(error: BaseException) -> str | None:
    """Return the name of the user's accelerator file in which an error arose, if it arose in one."""
    frames = [frame.f_globals for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next((each for each in frames[::-1] if each.get("__name__", "").startswith("impasto")), {})
    return Path(innermost["__file__"]).name if innermost.get("__name__", "").startswith(_MODULE_PREFIX) else None


def _import_accelerators(path: Path) -> list[type[Accelerator]]:
    """Run a Python file, and return the Accelerator subclasses with a `name` that it defines."""
    spec = importlib.util.spec_from_file_location(_MODULE_PREFIX + uuid.uuid4().hex, path)
    if not (spec and spec.loader and path.is_file()):
        raise RequestError(f"{path} is not a Python file; give a .py file", "accelerator_path")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        cause = f"{path} raised {type(error).__name__}: {one_line(error)}"
        raise RequestError(f"{cause}; correct it", "accelerator_path") from error
    classes = [each for each in vars(module).values() if isinstance(each, type) and each.__module__ == spec.name]
    if not (found := [each for each in classes if issubclass(each, Accelerator) and "name" in vars(each)]):
        raise RequestError(f"{path} has no subclass of Accelerator with a name; define one", "accelerator_path")
    return found

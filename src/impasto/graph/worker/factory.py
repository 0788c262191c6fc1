"""Building a stage from its spec: importing its factory and hooks, validating them, and calling the factory."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from impasto.errors import RequestError, suggestion
from impasto.graph.api import Settings, settings_of
from impasto.graph.hooks import import_hook
from impasto.graph.spec import StageSpec

Function = Callable[..., Any]  # the user's code
_HOOK_PARAMETERS = {
    "route_fn": ("request_id", "output"),
    "wait_for_fn": ("request_id", "from_stage", "payload"),
    "merge_fn": ("payloads",),
    "stream_done_to_fn": ("request_id", "output"),
    "project_payload": ("payload",),
}


@dataclass(frozen=True)
class StageCode:
    """A stage's imported functions. The factory has its arguments bound, but has not been called."""

    factory: Function
    hooks: dict[str, Function]
    projections: dict[str, Function]


@dataclass(frozen=True)
class BuiltStage:
    """The function that a stage's factory returned, and how it is to be called."""

    call: Function
    settings: Settings
    takes_chunks: bool
    takes_context: bool
    stats: Function | None


def import_code(spec: StageSpec, folder: Path | None = None) -> StageCode:
    """Import a stage's factory and hooks, and validate their signatures. Modules in `folder` come first."""
    field = f"stages.{spec.name}"
    factory = import_hook(spec.factory, f"{field}.factory", folder)
    code = StageCode(
        functools.partial(factory, **_arguments(spec, factory)),
        {name: import_hook(path, f"{field}.{name}", folder) for name, path in spec.hooks.items()},
        {name: import_hook(path, f"{field}.project_payload", folder) for name, path in spec.projections.items()},
    )
    for name, hook in code.hooks.items():
        _check_hook(hook, name, field)
    for hook in code.projections.values():
        _check_hook(hook, "project_payload", field)
    return code


def _check_hook(hook: Function, name: str, owner: str) -> None:
    try:
        inspect.signature(hook).bind(*_HOOK_PARAMETERS[name])
    except TypeError:
        cause = f"is called with ({', '.join(_HOOK_PARAMETERS[name])}), but takes {inspect.signature(hook)}"
        raise RequestError(f"{cause}; change its parameters", f"{owner}.{name}") from None
    except ValueError:  # some built-in functions have no signature
        pass


def build(spec: StageSpec, code: StageCode) -> BuiltStage:
    """Call the factory, and refuse a result that cannot run as this stage."""
    call = code.factory()
    field = f"stages.{spec.name}.factory"
    if not callable(call):
        raise RequestError(f"{spec.factory} returned a {type(call).__name__}; return a function of the payload", field)
    named, stats = _parameters(call), getattr(call, "stats", None)
    settings = settings_of(call) or settings_of(code.factory) or Settings()
    built = BuiltStage(call, settings, "chunks" in named, "context" in named, stats if callable(stats) else None)
    if spec.streamers and not built.takes_chunks:
        raise RequestError(f"{', '.join(spec.streamers)} streams to this stage; give it a `chunks` parameter", field)
    if built.settings.batch and (built.takes_chunks or inspect.isgeneratorfunction(call)):
        raise RequestError("a stage that batches cannot stream; use @stage(concurrency=...) instead", field)
    if inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
        raise RequestError("the stage is async; write a plain function, with @stage(concurrency=...)", field)
    if spec.tp_size > 1 and built.settings.concurrency > 1:
        cause = "a tensor-parallel stage cannot have concurrency, as its ranks must make their calls in one order"
        raise RequestError(f"{cause}; use @stage(batch=...) instead", field)
    return built


def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # some built-in functions have no signature
        return {}


def _arguments(spec: StageSpec, factory: Function) -> dict[str, object]:
    """Return the factory's arguments: its `factory_args`, and those standard ones that it names as parameters."""
    parameters, field = _parameters(factory), f"stages.{spec.name}"
    named = {
        name: each for name, each in parameters.items() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    offered = {
        "model_path": spec.model_path,
        "device": "cpu" if spec.gpu is None else f"cuda:{spec.gpu}",
        "gpu_id": spec.gpu,
        "tp_rank": spec.tp_rank,
        "tp_size": spec.tp_size,
        "total_gpu_memory_fraction": spec.memory_fraction,
        "mem_fraction_static": spec.static_fraction,
    }
    arguments: dict[str, object] = {
        name: value
        for name, value in offered.items()
        if name in named and (value is not None or (name != "model_path" and named[name].default is named[name].empty))
    }
    if spec.static_fraction is not None:
        if "mem_fraction_static" not in named and not takes_any:
            raise RequestError(f"{spec.factory} takes no mem_fraction_static; drop the setting", f"{field}.runtime")
        arguments["mem_fraction_static"] = spec.static_fraction
    if spec.memory_fraction is not None and spec.gpu is None and "total_gpu_memory_fraction" not in named:
        raise RequestError("has a total_gpu_memory_fraction but no gpu; give it one, or drop the fraction", field)
    if spec.tp_size > 1:
        for name in sorted(spec.arguments.keys() & {"tp_rank", "tp_size", "gpu_id"}):
            if name != "tp_size" or spec.arguments[name] != spec.tp_size:
                raise RequestError(f"each rank is given its {name}; drop it", f"{field}.factory_args")
    arguments |= spec.arguments
    for name in arguments:
        if name not in named and not takes_any:
            hint = suggestion(name, named, f"it takes {', '.join(named) or 'nothing'}")
            raise RequestError(f"{spec.factory} takes no {name}; {hint}", f"{field}.factory_args")
    if "payload" in named and "payload" not in arguments:
        cause = f"{spec.factory} takes a payload, so it is a stage"
        raise RequestError(f"{cause}; name a function that returns it", f"{field}.factory")
    if missing := ", ".join(
        name for name, each in named.items() if each.default is each.empty and name not in arguments
    ):
        raise RequestError(f"{spec.factory} needs {missing}; give it a value", f"{field}.factory_args")
    return arguments

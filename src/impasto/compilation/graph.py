"""One compiled graph of a module's `forward`, which another process can load without tracing or compiling.

Torch's ahead-of-time compilation stores the kernels with Dynamo's guards on the module and the arguments. It drops the
guards on globals and does not notice edited source, so those two checks are made here.
"""

import functools
import importlib
import inspect
import operator
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from impasto.compilation import compiler, intercept
from impasto.compilation.autotune import AutotuneResult, kernel_results
from impasto.compilation.cache import digest
from impasto.compilation.example import Example, is_plain, outline, without_hooks
from impasto.utils.generators import own_generators
from impasto.utils.libraries import fast_imports
from impasto.utils.tensors import Args, Kwargs

OLDEST_TORCH = "2.14"
CAN_STORE = torch.__version__ >= OLDEST_TORCH  # which torch compares as a version

Globals = dict[tuple[str, str], Any]  # values, by a module's name and the path of an attribute in it

_GLOBAL = re.compile(r"G\['__import_(\w+)'\]\.([\w.]+)")  # how Dynamo names an attribute of a Python module
_FUNCTIONS = FunctionType, BuiltinFunctionType, type
_INTERCEPTING = intercept.__name__, "_state.is_intercepting"  # a trace reads it only once SDPA has been replaced


class _Stored(NamedTuple):
    function: bytes
    globals: Globals  # those that the trace read
    functions: Globals  # the `outline` of the global functions and classes that it used, which a program may replace
    sources: dict[str, str]  # a hash of each Python module that the trace ran through
    choices: dict[str, AutotuneResult]  # of the kernels that it calls
    imports: list[str]  # which may register the custom operators that the graph calls


class CompiledGraph:
    """A loaded graph. It holds no weights, and serves every module and call that it `accepts`."""

    def __init__(self, data: bytes) -> None:
        """Load the result of `compile_graph`. This raises if the model's code has changed since."""
        compiler.configure()
        from torch._dynamo.aot_compile import AOTCompiledFunction

        stored: _Stored = pickle.loads(data)
        for name in stored.imports:
            importlib.import_module(name)
        if stored.sources != _hash_sources(stored.sources):
            raise ValueError("the model's code has changed")
        with fast_imports(freeze=False):  # full garbage collections would take a third of the time
            function = AOTCompiledFunction.deserialize(stored.function, globals())
        for key, result in stored.choices.items():
            kernel_results().setdefault(key, replace(result, is_cached=True))
        self.globals = stored.globals
        self.is_lasting = not any(result.was_busy for result in stored.choices.values())  # its kernels are well chosen
        self._function = function.fn
        self._guards: Any = function._artifacts.guard_manager
        self._expected = stored.globals | stored.functions
        self._readers = [_reader(*path) for path in self._expected]
        self._matching: list[object] | None = None  # the globals' values when they last were as expected

    def accepts(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool:
        if not self._guards.check({"forward": type(module).forward, "module": module, "args": args, "kwargs": kwargs}):
            return False
        if (values := [read() for read in self._readers]) != self._matching:
            if list(map(_described, values)) != list(self._expected.values()):
                return False
            self._matching = values
        return True

    def run(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
        return self._function(type(module).forward, module, args, kwargs)


def compile_graph(example: Example) -> bytes:
    """Trace and compile a call as a single graph. The module is not run, but a rewrite may time kernels."""
    compiler.configure()
    from torch._dynamo.convert_frame import compile_lock  # which torch.compile takes, and `aot_compile` does not
    from torch._inductor import config as inductor_config

    paths = {_INTERCEPTING}
    # Dynamo would guard on the base of a view. A tensor that is passed twice must stay one tensor.
    detach = functools.cache(torch.Tensor.detach)
    args, kwargs = tree_map_only(torch.Tensor, detach, (example.args, example.kwargs))
    options: dict[str, Any] = {"guard_filter_fn": functools.partial(_storable_guards, paths)}
    traced: Any = torch.compile(
        _call, fullgraph=True, dynamic=example.dynamic, backend=compiler.backend, options=options
    )
    # Freezing would make one module's weights constants of the graph. A trace ends by rewinding the generators.
    with compile_lock, own_generators(), inductor_config.patch(freezing=False):
        function = traced.aot_compile(((type(example.module).forward, without_hooks(example.module), args, kwargs), {}))
    sources = _hash_sources({source.module for source in function.source_info().inlined_sources})
    function.source_info().inlined_sources.clear()  # each has its module's whole text
    imports = [name for name in sys.modules if name.startswith(f"{__package__}.")]
    data = type(function).serialize(function).serialized_data
    read = read_globals(paths)
    plain = {path: value for path, value in read.items() if is_plain(value)}
    functions = {path: _described(value) for path, value in read.items() if isinstance(value, _FUNCTIONS)}
    return pickle.dumps(_Stored(data, plain, functions, sources, kernel_results(), imports))


def read_globals(paths: Iterable[tuple[str, str]]) -> Globals:
    return {path: _reader(*path)() for path in paths}


def write_globals(values: Globals) -> None:
    """Give this process's globals the values that they have in the process for which it compiles."""
    for (module, path), value in values.items():
        if _reader(module, path)() != value:
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, sys.modules[module]), name, value)


def _call(forward: Callable[..., object], module: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
    return forward(module, *args, **kwargs)


def _storable_guards(paths: set[tuple[str, str]], guards: Sequence[Any]) -> list[bool]:
    """Say which guards torch can store, and add the globals that the others check to `paths`.

    What remains are the identities of classes and functions. A module's are in its `outline`, and so in the cache key.
    """
    from torch._dynamo.guards import CheckFunctionManager

    kept = []
    for guard in guards:
        kinds = {guard.guard_type, *guard.derived_guard_types}
        by_identity = not kinds.isdisjoint(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
        kept.append(not (guard.is_global or by_identity))
        if guard.has_value and (found := _GLOBAL.fullmatch(guard.name)):
            paths.add((found[1].replace("_dot_", "."), found[2]))
        elif by_identity and re.fullmatch(r"(kw)?args(\[[^]]*\])+", guard.name):
            raise ValueError(f"it depends on the identity of its argument {guard.name}")
    return kept


def _described(value: object) -> object:
    return outline(intercept.without_interception(value)) if callable(value) else value


def _reader(module: str, path: str) -> functools.partial[object]:
    return functools.partial(operator.attrgetter(path), importlib.import_module(module))


def _hash_sources(modules: Iterable[str]) -> dict[str, str]:
    return {name: digest(inspect.getsource(importlib.import_module(name))) for name in modules}

"""Compiled `forward` methods that never make a job wait for the compiler once the warm-up is over.

A call runs the first graph that accepts it. If none does, the call has a new form: its graph is looked for in the
cache, and else compiled, while the stock module answers. A graph is used and stored only once it has matched stock.
"""

import copy
import functools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from impasto.compilation.autotune import DIFFERS, AutotuneResult, Tolerance, shape_label
from impasto.compilation.background import BackgroundCompiler, CompiledMsg, CompileMsg
from impasto.compilation.cache import CacheEntry, digest
from impasto.compilation.compiler import compile_forward, configure, is_disabled
from impasto.compilation.example import Example, Modes, outline, without_hooks
from impasto.compilation.graph import CAN_STORE, OLDEST_TORCH, CompiledGraph, compile_graph, read_globals
from impasto.compilation.intercept import has_handler, without_handler
from impasto.compilation.timing import untimed
from impasto.errors import one_line
from impasto.utils.tensors import Args, Kwargs, tensors_in

_log = logging.getLogger(__name__)
_MAX_COMPILATIONS = 8  # for one form, whose calls may differ in flags, numbers and strides


class CompileError(Exception):
    """A call could not run compiled. It is raised only inside `Compiler.required`."""


class Compiler:
    """Compiles and keeps one model's graphs. Use it on the engine's thread, except for `pending` and `close`."""

    def __init__(self, key: str, device: torch.device, must_compile: bool) -> None:
        """`key` identifies the model and its options. With `must_compile`, a failure in the warm-up is an error."""
        self.key, self.device = key, device
        self.is_warming_up = True  # while set, a new form is compiled at once, on this thread
        self.misses = 0  # calls that ran stock while their graph was being compiled
        self.failures: list[AutotuneResult] = []  # the forms that stay stock
        self.background = BackgroundCompiler()
        self.globals: set[tuple[str, str]] = set()  # those that any graph depends on
        self._must_compile = must_compile
        self._is_required = False
        self._graphs: dict[str, Graphs] = {}
        if not CAN_STORE:
            cause = f"torch {torch.__version__} cannot store compiled code, which needs {OLDEST_TORCH}"
            _log.warning("%s: each start compiles, and calls unlike the warm-up's run uncompiled", cause)

    def forwards(
        self, modules: Iterable[torch.nn.Module], dynamic: bool, tolerance: Tolerance
    ) -> dict[torch.nn.Module, "CompiledForward"]:
        """Return a compiled `forward` for each module. Those of one structure share their graphs."""
        forwards = {}
        for module in modules:
            key = digest((self.key, outline(without_hooks(module)), dynamic))
            graphs = self._graphs.setdefault(key, Graphs(self, key, dynamic, tolerance))
            forwards[module] = CompiledForward(module, graphs)
        return forwards

    @contextmanager
    def required(self) -> Iterator[None]:
        """Raise a CompileError from any call that would run stock in place of a graph."""
        self._is_required = True
        try:
            yield
        finally:
            self._is_required = False

    @property
    def is_required(self) -> bool:
        return self._is_required or (self._must_compile and self.is_warming_up)

    @property
    def pending(self) -> int:
        return self.background.pending

    def end_warm_up(self) -> None:
        self.is_warming_up = False

    def close(self) -> None:
        self.background.close()


class CompiledForward:
    """Takes the place of one module's `forward`."""

    def __init__(self, module: torch.nn.Module, graphs: "Graphs") -> None:
        self.module, self.graphs = module, graphs
        self.stock = self.__wrapped__ = module.forward  # so that `inspect.signature` finds the real one
        self.is_wrapped = "forward" in vars(module)  # by a hook, which a stored graph would leave out

    def __call__(self, *args: object, **kwargs: object) -> object:
        for graph in self.graphs.checked if not self.is_wrapped else ():
            if graph.accepts(self.module, args, kwargs):
                return graph.run(self.module, args, kwargs)
        return self.graphs.run_new_form(self, args, kwargs)

    @functools.cached_property
    def traced(self) -> tuple[Callable[..., object], Callable[..., object]]:
        """Plain torch.compile, which allows graph breaks: a form that compiles, and one that runs only what exists."""
        return compile_forward(self.stock, self.graphs.dynamic), compile_forward(self.stock, None)


@dataclass
class _Form:
    """What is known of the calls that have one outline."""

    stored: int = 0  # the number of its entries in the cache that were loaded or written
    compilations: int = 0
    future: Future[CompiledMsg] | None = None
    unchecked: list[tuple[CompiledGraph, bytes]] = field(default_factory=list)
    is_traced: bool = False  # it has no graph that can be stored, and runs by plain torch.compile
    is_lasting: bool = True  # no graph of it was left out of the cache for its kernels' timings
    failure: str | None = None


class Graphs:
    """The graphs of all modules of one structure, such as a denoiser's blocks."""

    def __init__(self, compiler: Compiler, key: str, dynamic: bool, tolerance: Tolerance) -> None:
        self.key, self.dynamic = key, dynamic
        self.checked: list[CompiledGraph] = []
        self._compiler = compiler
        self._tolerance = tolerance
        self._forms: dict[str, _Form] = {}

    @property
    def stored_forms(self) -> list[str] | None:
        """The forms that a later start can `load`, or None if it would have to trace one of them."""
        if any(form.is_traced or not form.is_lasting for form in self._forms.values()):
            return None
        return [name for name, form in self._forms.items() if form.stored]

    def load(self, name: str) -> bool:
        """Load a form's graphs from the cache, unless that was done already. Return whether it has any."""
        if name not in self._forms:
            form = self._forms[name] = _Form()
            with untimed():
                while CAN_STORE and (data := self._entry(name, form.stored).read()):
                    try:
                        self._add(CompiledGraph(data))
                    except Exception as error:  # the next graph of this form replaces it
                        _log.info("a cached graph is out of date: %s", one_line(error))
                        break
                    form.stored += 1
        return bool(self._forms[name].stored)

    def run_new_form(self, forward: CompiledForward, args: Args, kwargs: Kwargs) -> object:
        """Answer a call that no checked graph accepts, and take the next step toward one that does."""
        if is_disabled():
            return forward.stock(*args, **kwargs)
        compiler = self._compiler
        example = Example(forward.module, args, kwargs, self.dynamic, Modes.current(compiler.device))
        name = digest((outline((args, kwargs), self.dynamic), example.modes, forward.is_wrapped))
        if name not in self._forms and self.load(name):
            return forward(*args, **kwargs)
        form = self._forms[name]
        if form.is_traced:
            return forward.traced[not compiler.is_warming_up](*args, **kwargs)
        if form.future and form.future.done():
            self._receive(form, form.future.result(), example)
        if found := next((pair for pair in form.unchecked if pair[0].accepts(forward.module, args, kwargs)), None):
            return self._try_graph(name, found, forward, example)
        if compiler.is_warming_up and not form.failure:
            return self._compile_now(name, forward, example)
        if compiler.is_required:
            raise CompileError(form.failure or "it is not compiled yet")
        output = forward.stock(*args, **kwargs)  # first, so that a bad request compiles nothing
        if not (form.failure or form.future):
            self._compile_later(form, forward, example)
        compiler.misses += not form.failure
        return output

    def _compile_now(self, name: str, forward: CompiledForward, example: Example) -> object:
        form = self._forms[name]
        try:
            self._count_attempt(form, forward)
            with untimed():
                data = compile_graph(example)
                graph = CompiledGraph(data)
            if not graph.accepts(example.module, example.args, example.kwargs):
                raise ValueError("its stored guards refuse the call")
        except Exception as error:
            cause = one_line(error, 200)
        else:
            form.unchecked.append((graph, data))
            return self._try_graph(name, (graph, data), forward, example)
        with untimed(), without_handler():  # torch.compile builds its graphs during the first call
            _, form.is_traced = self._check(form, forward.traced[0], forward, _with_copied_arguments(example))
        if form.is_traced and CAN_STORE:
            _log.warning("%s cannot be stored, so every start compiles it: %s", _label(example), cause)
        return (forward.traced[0] if form.is_traced else forward.stock)(*example.args, **example.kwargs)

    def _compile_later(self, form: _Form, forward: CompiledForward, example: Example) -> None:
        try:
            self._count_attempt(form, forward)
            message = CompileMsg(example.dumps(), pickle.dumps(read_globals(self._compiler.globals)))
        except Exception as error:  # pickling runs the model's own code
            self._fail(form, one_line(error, 200), example)
            return
        configure()  # the child must write its kernels where this process looks for them
        form.future = self._compiler.background.submit(message)
        _log.info("%s runs uncompiled while it is compiled in the background", _label(example))

    def _count_attempt(self, form: _Form, forward: CompiledForward) -> None:
        """Count an attempt to compile a graph, and raise if there can be none."""
        form.compilations += 1
        if not CAN_STORE:
            raise ValueError(f"compiling ahead of time needs torch {OLDEST_TORCH}")
        if forward.is_wrapped:
            raise ValueError("a hook has replaced its forward")
        if form.compilations > _MAX_COMPILATIONS:
            raise ValueError("its calls keep changing")

    def _receive(self, form: _Form, answer: CompiledMsg, example: Example) -> None:
        form.future = None
        if answer.graph is None:
            self._fail(form, answer.failure, example)
            return
        try:
            with untimed():
                graph = CompiledGraph(answer.graph)
        except Exception as error:
            self._fail(form, one_line(error, 200), example)
            return
        form.unchecked.append((graph, answer.graph))
        self._compiler.globals |= graph.globals.keys()

    def _try_graph(
        self, name: str, found: tuple[CompiledGraph, bytes], forward: CompiledForward, example: Example
    ) -> object:
        """Answer a call by an unchecked graph, and keep the graph if it matches stock."""
        form, (graph, data) = self._forms[name], found

        def compiled(*args: object, **kwargs: object) -> object:
            return graph.run(forward.module, args, kwargs)

        if has_handler():  # its lossy kernels amplify rounding, and it numbers the layers by counting their calls
            with untimed(), without_handler():
                _, matches = self._check(form, compiled, forward, _with_copied_arguments(example))
            output = (compiled if matches else forward.stock)(*example.args, **example.kwargs)
        else:
            output, matches = self._check(form, compiled, forward, example)
        if matches:
            form.unchecked.remove(found)
            self._add(graph)
            form.is_lasting &= graph.is_lasting
            if graph.is_lasting:
                self._entry(name, form.stored).write(data)
                form.stored += 1
        return output

    def _check(
        self, form: _Form, compiled: Callable[..., object], forward: CompiledForward, example: Example
    ) -> tuple[object, bool]:
        """Make a call both stock and compiled. Return a correct output, and whether the two were seen to match."""
        with untimed():
            own = _with_copied_arguments(example)
            expected = forward.stock(*own.args, **own.kwargs)
        if not all(tensor.isfinite().all() for tensor in tensors_in(expected)):
            return expected, False  # it would show nothing
        try:
            if self._tolerance.allows(output := compiled(*example.args, **example.kwargs), expected):
                return output, True
            failure = DIFFERS
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure = one_line(error, 200)
        self._fail(form, failure, example)
        return expected, False

    def _fail(self, form: _Form, failure: str, example: Example) -> None:
        form.failure, form.unchecked = failure, []
        if self._compiler.is_required:
            raise CompileError(failure)
        self._compiler.failures.append(AutotuneResult(_label(example), failures={"compiled": failure}))
        _log.warning("%s stays uncompiled: %s", _label(example), failure)

    def _add(self, graph: CompiledGraph) -> None:
        self.checked.append(graph)
        self._compiler.globals |= graph.globals.keys()

    def _entry(self, form: str, index: int) -> CacheEntry:
        return CacheEntry("graphs", (self.key, form, index), self._compiler.device)


def _with_copied_arguments(example: Example) -> Example:
    """Return the example for an extra call, since a module may write to its arguments."""
    args, kwargs = copy.deepcopy((example.args, example.kwargs))
    return example._replace(args=args, kwargs=kwargs)


def _label(example: Example) -> str:
    return f"{type(example.module).__name__} on {shape_label(example.args, example.kwargs)}"

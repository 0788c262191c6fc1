"""Gives a thread random generators of its own in place of torch's global ones, which other threads go on using.

Nearly every draw ends in one of a few ATen operators. Each gets a kernel here that fills in the thread's generator.
Unlike a torch function mode, that costs other operators nothing, and neither compiled code nor a model can see it.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.jit._builtins import _register_builtin

from impasto.utils.this_thread import replaced

_OPERATORS = (
    *("bernoulli", "bernoulli_", "binomial", "cauchy_", "exponential_", "geometric_", "log_normal_", "multinomial"),
    *("normal", "normal_", "poisson", "random_", "randperm", "uniform_", "_sample_dirichlet", "_standard_gamma"),
)
_CPU = torch.device("cpu")
# Every call passes this key, in any mode, after autograd and tracing, and just before the device's own kernel.
_KEY = "BackendSelect"
_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_LIBRARY = torch.library.Library("aten", "IMPL")


class Generators:
    """A generator for each device, made at its first use."""

    def __init__(self, make: Callable[[torch.device], torch.Generator]) -> None:
        self._make = make
        self._made: dict[torch.device, torch.Generator] = {}

    @classmethod
    def seeded(cls, seed: int) -> "Generators":
        return cls(lambda device: torch.Generator(device).manual_seed(seed))

    @classmethod
    def forked(cls) -> "Generators":
        """Return copies of those that this thread draws from now."""
        source = _thread.generators.on if _thread.generators else _global_generator
        return cls(lambda device: source(device).clone_state())

    def on(self, device: torch.device) -> torch.Generator:
        if device not in self._made:
            self._made[device] = self._make(device)
        return self._made[device]

    def manual_seed(self, seed: int) -> torch.Generator:
        self._make = Generators.seeded(int(seed))._make
        for generator in self._made.values():
            generator.manual_seed(int(seed))
        return self.on(_CPU)


class _Thread(threading.local):
    generators: Generators | None = None


_thread = _Thread()


def default_generator(device: torch.device) -> torch.Generator:
    """Return the generator from which this thread draws when it names none."""
    return _thread.generators.on(device) if _thread.generators else _global_generator(device)


@contextmanager
def own_generators() -> Iterator[None]:
    """Keep this thread off the global generators, whether it draws from them or seeds, saves or restores them."""
    with ExitStack() as stack:
        for package, functions in (torch, _CPU_FUNCTIONS), (torch.cuda, _CUDA_FUNCTIONS):
            for owner in package, package.random:
                for name, function in functions.items():
                    stack.enter_context(replaced(owner, name, functools.partial(_call_on_own, function)))
        for function in torch.manual_seed, torch.random.manual_seed:
            _register_builtin(function, "aten::manual_seed")  # or TorchScript would try to compile the patch
        with drawing_from(Generators.seeded(0)):
            yield


@contextmanager
def drawing_from(generators: Generators | None) -> Iterator[None]:
    """Inside `own_generators`, switch to these generators, or with None to the global ones."""
    outer, _thread.generators = _thread.generators, generators
    try:
        yield
    finally:
        _thread.generators = outer


def _global_generator(device: torch.device) -> torch.Generator:
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _global_generators() -> list[Any]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _gpu(device: int | str | torch.device = "cuda") -> torch.device:
    index = device if isinstance(device, int) else torch.device(device).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


_CPU_FUNCTIONS: dict[str, Callable[..., object]] = {
    "manual_seed": Generators.manual_seed,
    "seed": lambda own: own.manual_seed(torch.Generator().seed()).initial_seed(),
    "initial_seed": lambda own: own.on(_CPU).initial_seed(),
    "get_rng_state": lambda own: own.on(_CPU).get_state(),
    "set_rng_state": lambda own, new_state: own.on(_CPU).set_state(new_state),
}
_CUDA_FUNCTIONS: dict[str, Callable[..., object]] = {
    "manual_seed": lambda own, seed: torch.cuda.is_available() and own.on(_gpu()).manual_seed(seed),
    "manual_seed_all": lambda own, seed: [own.on(_gpu(i)).manual_seed(seed) for i in range(torch.cuda.device_count())],
    "get_rng_state": lambda own, *args, **kwargs: own.on(_gpu(*args, **kwargs)).get_state(),
    "set_rng_state": lambda own, new_state, *args, **kwargs: own.on(_gpu(*args, **kwargs)).set_state(new_state),
}


def _call_on_own(function: Callable[..., object], stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    return function(_thread.generators, *args, **kwargs) if _thread.generators else stock(*args, **kwargs)


def _draw(operator: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> object:
    """Run a random operator, whose generator is the argument at `position` unless that is a keyword."""
    if own := _thread.generators:
        if len(args) > position:
            args, kwargs = args[:position], kwargs | {"generator": args[position]}
        if (given := kwargs.get("generator")) is None:
            device = next(each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor))
            kwargs["generator"] = own.on(device) if device.type in ("cpu", "cuda", "mps") else None
        elif named := [each for each in _global_generators() if each._cdata == given._cdata]:  # in a new wrapper
            kwargs["generator"] = own.on(named[0].device)
    return operator.redispatch(keys & _LATER_KEYS, *args, **kwargs)


def _register_kernels() -> None:
    for packet in (getattr(torch.ops.aten, name) for name in _OPERATORS):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            names = [argument.name for argument in operator._schema.arguments]
            if "generator" in names and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CPU"):
                kernel = functools.partial(_draw, operator, names.index("generator"))
                _LIBRARY.impl(operator, kernel, _KEY, with_keyset=True)


skip_code(_draw.__code__)  # or torch.compile would compile it for each draw that it leaves outside a graph
_register_kernels()

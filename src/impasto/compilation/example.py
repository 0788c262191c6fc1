"""A call of a module, as the compiler sees it: its structure, its shapes and torch's modes, with no values."""

import enum
import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from impasto.compilation.intercept import intercept_attention, is_intercepting
from impasto.utils.tensors import Args, Kwargs

_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter


class Modes(NamedTuple):
    """The settings of torch that a trace depends on."""

    device_type: str
    inference: bool
    grad: bool
    autocast: tuple[bool, torch.dtype]
    threads: int
    deterministic: bool
    fp32_precision: str
    attention_kernels: tuple[int, ...]  # by priority
    intercepts_attention: bool

    @classmethod
    def current(cls, device: torch.device) -> "Modes":
        return cls(
            device.type,
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            (torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cuda.matmul.fp32_precision,
            tuple(torch._C._get_sdp_priority_order()),
            is_intercepting(),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Enter these modes in a process that does nothing else: the global ones are not restored."""
        torch.set_num_threads(self.threads)
        torch.use_deterministic_algorithms(self.deterministic)
        torch.backends.cuda.matmul.fp32_precision = self.fp32_precision
        kernels = [SDPBackend(number) for number in self.attention_kernels]
        attention = intercept_attention() if self.intercepts_attention else nullcontext()
        with torch.inference_mode(self.inference), sdpa_kernel(kernels, set_priority=True), attention:
            torch.set_grad_enabled(self.grad)
            torch.set_autocast_enabled(self.device_type, self.autocast[0])
            torch.set_autocast_dtype(self.device_type, self.autocast[1])
            yield


class Example(NamedTuple):
    """The call from which a graph is traced."""

    module: torch.nn.Module
    args: Args
    kwargs: Kwargs
    dynamic: bool  # whether the graph should serve other sizes too
    modes: Modes

    def dumps(self) -> bytes:
        """Pickle this for another process. Tensors keep only their layout, so no weight is read or copied."""
        file = io.BytesIO()
        _LayoutPickler(file).dump(self._replace(module=without_hooks(self.module)))
        return file.getvalue()

    @staticmethod
    def loads(data: bytes) -> "Example":
        example: Example = _LayoutUnpickler(io.BytesIO(data)).load()
        return example


def without_hooks(module: torch.nn.Module) -> torch.nn.Module:
    """Return a shallow copy that lacks what surrounds the class's own `forward`, such as offload's hooks."""
    copy = object.__new__(type(module))
    for name, value in vars(module).items():
        if name not in ("forward", "_hf_hook"):
            vars(copy)[name] = OrderedDict() if name.startswith("_forward_") else value
    return copy


def outline(value: object, dynamic: bool = False, _parents: tuple[object, ...] = ()) -> object:
    """Describe a module or arguments in the same way in every process: by classes, functions and tensors' shapes.

    An object's own numbers and strings are left out, as a graph's guards check those that matter. With `dynamic`, so
    are sizes over 1.
    """
    if isinstance(value, torch.Tensor):
        return type(value).__name__, value.dtype, [min(size, 2) if dynamic else size for size in value.shape]
    if isinstance(value, enum.Enum):
        return repr(value)
    if isinstance(value, int | float | str | set | None) or any(value is parent for parent in _parents):
        return type(value).__name__
    if isinstance(value, dict):
        return [(str(key), outline(item, dynamic, _parents)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [outline(item, dynamic, _parents) for item in value]
    if isinstance(value, functools.partial):
        return outline((value.func, value.args, value.keywords), dynamic, _parents)
    if hasattr(value, "__qualname__"):
        line = getattr(getattr(value, "__code__", None), "co_firstlineno", None)  # tells lambdas apart
        return getattr(value, "__module__", None), value.__qualname__, line
    # An object that is no module, such as an attention processor, is entered, but not the objects that it holds.
    enters = all(isinstance(parent, torch.nn.Module) for parent in _parents)
    members = getattr(value, "__dict__", {}) if enters else {}
    return outline(type(value)), _class_members(type(value)), outline(members, dynamic, (*_parents, value))


def is_plain(value: object) -> bool:
    """Whether a value is data that compares equal, and has the same `repr`, in every process."""
    if type(value) is dict:
        return is_plain(list(value.items()))
    if type(value) is list or type(value) is tuple:
        return all(map(is_plain, value))
    return isinstance(value, int | float | str | enum.Enum | torch.dtype | None)


def _class_members(kind: type) -> object:
    """Describe a class's methods and constants. A program may have replaced them, which no stored guard notices."""
    bases = [base for base in kind.__mro__ if base not in torch.nn.Module.__mro__]  # torch patches these as it traces
    members = [item for base in bases for item in vars(base).items() if item[0] == "__call__" or item[0][:2] != "__"]
    methods = [(name, outline(value)) for name, value in members if isinstance(value, FunctionType)]
    return methods, [(name, value) for name, value in members if is_plain(value)]


class _Layout(NamedTuple):
    identity: int
    is_parameter: bool
    is_inference: bool
    requires_grad: bool
    dtype: torch.dtype
    device: torch.device
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _LayoutPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._alive: list[torch.Tensor] = []  # or a temporary tensor's id could be used twice

    def persistent_id(self, value: Any) -> _Layout | None:
        if type(value) not in _PLAIN_TENSORS:
            return None
        self._alive.append(value)
        flags = type(value) is torch.nn.Parameter, value.is_inference(), value.requires_grad
        strided = value.storage_offset(), tuple(value.shape), value.stride()
        return _Layout(id(value), *flags, value.dtype, value.device, *strided)


class _LayoutUnpickler(pickle.Unpickler):
    """Makes uninitialized tensors. The parameters on a device share one buffer, the size of the largest."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._tensors: dict[int, torch.Tensor] = {}
        self._shared = functools.cache(lambda device: torch.UntypedStorage(0, device=device))

    def persistent_load(self, layout: _Layout) -> torch.Tensor:
        if layout.identity not in self._tensors:
            with torch.inference_mode(layout.is_inference):
                tensor = torch.empty(0, dtype=layout.dtype, device=layout.device)
                storage = self._shared(layout.device) if layout.is_parameter else tensor.untyped_storage()
                tensor.set_(storage, layout.offset, layout.shape, layout.strides)
                tensor = torch.nn.Parameter(tensor, layout.requires_grad) if layout.is_parameter else tensor
            self._tensors[layout.identity] = tensor
        return self._tensors[layout.identity]

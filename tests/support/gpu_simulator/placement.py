"""Which tensors are on the simulated GPU, and CUDA's rules for using them.

A tensor is on the GPU if its storage is marked, so views, `.data =` and parameters need no subclass. A torch function
mode in every thread answers `.device`, moves data, and checks each call. Torch suspends the mode during a call, so
the inside of an operator, or of a tensor subclass's handler, sees the CPU and takes no device memory.

The mode runs on every torch call and costs more than a tiny model's arithmetic, so plain tensors take short paths.
"""

import threading

import torch
from torch.overrides import TorchFunctionMode

from gpu_simulator.cuda_api import GPU, CudaGenerator, default_generator, is_cuda
from gpu_simulator.state import state

CPU = torch.device("cpu")

_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_NO_FLOAT64 = "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
_ATTRIBUTES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_UNCHECKED = {
    *("__set__", "_parse_to", "untyped_storage", "device", "_has_compatible_shallow_copy_type"),
    *("expand_as", "view_as", "reshape_as", "is_same_size", "result_type"),  # these read a shape or a dtype alone
}
_SYNCHRONIZING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"),
    *("nonzero", "masked_select", "unique", "unique_consecutive"),
}
_RANDOM = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "normal_", "uniform_", "multinomial"}


def install():
    start_thread = threading.Thread._bootstrap_inner

    def start_in_mode(thread):
        with Placement():
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_in_mode
    Placement().__enter__()


class Placement(TorchFunctionMode):
    """Runs every torch call on the CPU, as if the marked tensors were on a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs) if kwargs else {}, getattr(func, "__name__", "")
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            return _ATTRIBUTES[attribute] if attribute in _ATTRIBUTES and on_gpu(args[0]) else func(*args)
        if name in _UNCHECKED:
            return func(*args, **kwargs)
        if name in _HANDLERS:
            return _HANDLERS[name](func, *args, **kwargs)
        return _compute(func, name, args, kwargs)


class _Allocation:
    """The mark on a storage that is on the GPU. It counts as used VRAM until the storage is freed."""

    size = 0  # if the allocation fails

    def __init__(self, size):
        state.allocate(size)
        self.size = size

    def __del__(self, free=state.free):  # bound now, as globals may be gone at exit
        free(self.size)


def on_gpu(tensor):
    if type(tensor) in _PLAIN_TYPES:
        return "on_gpu" in tensor.untyped_storage().__dict__
    return any("on_gpu" in vars(part.untyped_storage()) for part in _plain_parts(tensor))


def _is_wrapper(tensor):
    """Return whether a tensor only wraps others that hold its bytes, as a quantized weight does."""
    return type(tensor) not in _PLAIN_TYPES and hasattr(tensor, "__tensor_flatten__")


def _plain_parts(tensor):
    if not _is_wrapper(tensor):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in _plain_parts(getattr(tensor, name))]


def _put_on_gpu(tensor):
    for part in _plain_parts(tensor):
        storage = part.untyped_storage()
        if "on_gpu" not in vars(storage) and not part.is_meta:
            if not state.has_float64 and part.dtype in (torch.float64, torch.complex128):
                raise TypeError(_NO_FLOAT64)
            storage.on_gpu = _Allocation(storage.nbytes())
    return tensor


def _tensors_in(values):
    """List the tensors in a sequence, at any depth."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)):
            found += _tensors_in(value.values() if isinstance(value, dict) else value)
    return found


def _compute(func, name, args, kwargs):
    inputs = _tensors_in((*args, *kwargs.values()) if kwargs else args)
    on_host = [tensor for tensor in inputs if not on_gpu(tensor)]
    gpu = len(on_host) < len(inputs)
    # A scalar may stay on the host, unless it is joined to others.
    if gpu and on_host and any(not tensor.is_meta and (tensor.ndim or name in ("cat", "stack")) for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu (in {name})")
    if kwargs.get("device") is not None and (gpu := is_cuda(kwargs["device"])):
        kwargs["device"] = CPU
    if (generator := kwargs.get("generator")) is not None and isinstance(generator, CudaGenerator) != gpu:
        expected, found = ("cuda", "cpu") if gpu else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{expected}' device type for generator but found '{found}'")
    if not gpu:
        return func(*args, **kwargs)
    state.check_context()
    if name in _RANDOM and generator is None:
        kwargs["generator"] = default_generator
    if name in _SYNCHRONIZING:
        state.synchronize()
    output = func(*args, **kwargs)
    if not on_host and type(output) is torch.Tensor:
        return _put_on_gpu(output)
    host_storages = {part.untyped_storage()._cdata for tensor in on_host for part in _plain_parts(tensor)}
    for tensor in _tensors_in([output]):
        if _is_wrapper(tensor) or tensor.untyped_storage()._cdata not in host_storages:
            _put_on_gpu(tensor)
    return output


def _to(_, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "meta":
        return tensor.to(device, dtype)
    if args and isinstance(args[0], torch.Tensor):
        to_gpu = on_gpu(args[0])
    else:
        to_gpu = on_gpu(tensor) if device is None else is_cuda(device)
    if tensor.is_meta and device is not None:
        return tensor.to(CPU)  # which torch refuses
    moved = tensor
    if to_gpu != on_gpu(tensor):
        state.count_copy(sum(part.nbytes for part in _plain_parts(tensor)), to_gpu, non_blocking)
        moved, copy = _clone(tensor), False
    if copy or memory_format or dtype not in (None, tensor.dtype):
        layout = {"memory_format": memory_format} if memory_format else {}
        moved = moved.to(dtype=dtype or tensor.dtype, copy=copy, **layout)
    return _put_on_gpu(moved) if to_gpu else moved


def _clone(tensor):
    """Copy a tensor. A wrapper's own `to` would share its parts with the result, as it sees the CPU on both sides."""
    if not _is_wrapper(tensor):
        return tensor.clone()
    names, context = tensor.__tensor_flatten__()
    parts = {name: _clone(getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())


def _copy_into(func, target, source, non_blocking=False):
    if isinstance(source, torch.Tensor) and on_gpu(target) != on_gpu(source):
        state.count_copy(source.nbytes, on_gpu(target), non_blocking)
    return func(target, source)


def _deepcopy(func, tensor, memo):
    return _put_on_gpu(func(tensor, memo)) if on_gpu(tensor) else func(tensor, memo)


def _to_numpy(func, tensor, *args, **kwargs):
    if on_gpu(tensor) and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
    return func(_to(None, tensor, CPU), *args, **kwargs)


def _from_data(func, data, *args, device=None, **kwargs):
    from_gpu = isinstance(data, torch.Tensor) and on_gpu(data)
    to_gpu = from_gpu if device is None else is_cuda(device)
    made = func(data, *args, device=CPU if to_gpu else device, **kwargs)
    if to_gpu != from_gpu:
        state.count_copy(made.nbytes, to_gpu)
        made = made.clone()
    return _put_on_gpu(made) if to_gpu else made


def _index(func, tensor, index, *value):
    gpu_indices = [part for part in _tensors_in([index]) if on_gpu(part)]
    if not on_gpu(tensor) and any(part.ndim for part in gpu_indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    if any(part.dtype == torch.bool or not part.ndim for part in gpu_indices):
        state.synchronize()
    try:
        output = func(tensor, index, *value)
    except IndexError as error:
        if "out of bounds" in str(error) and any(part.ndim for part in gpu_indices):  # only the kernel can tell
            state.broken = True
            state.check_context()
        raise
    return _put_on_gpu(output) if output is not None and on_gpu(tensor) else output


def _is_pinned(_, tensor):
    return any(0 <= tensor.data_ptr() - start < size for start, size in list(state.pinned.items()))


_HANDLERS = {
    "to": _to,
    "type_as": _to,
    "cuda": lambda _, tensor, device=None, **kwargs: _to(_, tensor, GPU if device is None else device, **kwargs),
    "cpu": lambda _, tensor, **kwargs: _to(_, tensor, CPU, **kwargs),
    "copy_": _copy_into,
    "__deepcopy__": _deepcopy,
    "is_pinned": _is_pinned,
    **dict.fromkeys(("numpy", "__array__"), _to_numpy),
    **dict.fromkeys(("tensor", "as_tensor", "asarray"), _from_data),
    **dict.fromkeys(("__getitem__", "__setitem__"), _index),
}

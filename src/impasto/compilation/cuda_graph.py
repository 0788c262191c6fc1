"""A whole call recorded once as a CUDA graph, and launched from then on without its Python code."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from impasto.utils.tensors import tensors_in

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_aten = torch.ops.aten
_COPIES = _aten._to_copy, _aten.copy_, _aten.to  # the last comes whole in inference mode
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_


class CudaGraph:
    def __init__(self, call: Call, stock: Call, args: tuple[Any, ...], kwargs: dict[str, Any], pool: Any) -> None:
        """`stock` is `call` uncompiled. Graphs may share a `pool`, as none leaves anything there for later."""
        if not all(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
            raise ValueError("an argument is in host memory")
        with torch.inference_mode(False):  # a later call may be in another mode
            inputs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        self._inputs = list(tensors_in(inputs))
        call(*inputs)  # nothing may compile or fill a cache while it is recorded
        with _Rehearsal() as rehearsal:
            stock(*inputs)
        self._held = rehearsal.outside  # a graph has only addresses, and a model may drop a table that it cached
        self._graph = torch.cuda.CUDAGraph()
        recording = torch.cuda.graph(self._graph, pool=pool, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), recording:  # one that fails stays on its own stream
            self._output = call(*inputs)
        self.pool = self._graph.pool()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for ours, given in zip(self._inputs, tensors_in((args, kwargs)), strict=True):
            ours.copy_(given)
        self._graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, self._output)  # samplers keep outputs


class _Rehearsal(TorchDispatchMode):
    """Collects the tensors that a call reads and did not make, and raises at what a graph could not repeat."""

    def __init__(self) -> None:
        super().__init__()
        self.outside: dict[int, torch.Tensor] = {}
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = list(tensors_in((args, kwargs)))
        on_device = any(tensor.is_cuda for tensor in read)
        if on_device and _needs_values(func, args):
            raise ValueError(f"the model reads a value back from the device ({func})")
        self.outside |= {id(tensor): tensor for tensor in read if id(tensor) not in self._made}
        output = func(*args, **kwargs or {})
        written = list(tensors_in(output))
        copies = func.overloadpacket in _COPIES
        if (copies and len({tensor.device for tensor in read + written}) > 1) or (
            on_device and func is _aten.lift_fresh.default
        ):
            raise ValueError("the model copies between the host and the device")
        self._made |= set(map(id, written))
        return output


def _needs_values(func: Any, args: Any) -> bool:
    if func.overloadpacket in _INDEXING:  # a mask is counted on the host, and indices there are copied
        return any(index.dtype == torch.bool or index.is_cpu for index in tensors_in(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))

"""Capturing a module's call as a CUDA graph, which is then replayed without running its Python code."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from impasto.utils.tensors import Args, Kwargs, tensors_in

Call = Callable[[Args, Kwargs], object]

_aten = torch.ops.aten
_COPIES = _aten._to_copy, _aten.copy_, _aten.to  # in inference mode, `to` is not decomposed
_INDEXING = _aten.index, _aten.index_put, _aten.index_put_


class CudaGraph:
    """One captured call. Calling it copies the new inputs into the graph's own, and replays the kernels."""

    def __init__(self, call: Call, stock: Call, args: Args, kwargs: Kwargs, pool: Any) -> None:
        """Capture `call`, whose uncompiled form is `stock`. Graphs may share a `pool`, as none keeps state in it."""
        if not all(tensor.is_cuda for tensor in tensors_in((args, kwargs))):
            raise ValueError("an argument is in host memory")
        with torch.inference_mode(False):  # a later call may be in another mode
            inputs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        self._inputs = list(tensors_in(inputs))
        call(*inputs)  # nothing may compile or fill a cache during the capture
        with _CaptureCheck() as check:
            stock(*inputs)
        self._held = check.external  # a graph holds only addresses, and a model may free a table that it cached
        self._graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(self._graph, pool=pool, capture_error_mode="thread_local")
        with torch.cuda.stream(torch.cuda.current_stream()), capture:  # a failed capture would not restore the stream
            self._output = call(*inputs)
        self.pool = self._graph.pool()

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        for ours, given in zip(self._inputs, tensors_in((args, kwargs)), strict=True):
            ours.copy_(given)
        self._graph.replay()
        return tree_map_only(torch.Tensor, torch.clone, self._output)  # schedulers keep earlier outputs


class _CaptureCheck(TorchDispatchMode):
    """Raises at ops that a graph cannot replay, and collects the tensors that a call reads but did not make."""

    def __init__(self) -> None:
        super().__init__()
        self.external: dict[int, torch.Tensor] = {}
        self._created: set[int] = set()

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        read = list(tensors_in((args, kwargs)))
        on_device = any(tensor.is_cuda for tensor in read)
        if on_device and _reads_back_values(func, args):
            raise ValueError(f"the model reads a value back from the device ({func})")
        self.external |= {id(tensor): tensor for tensor in read if id(tensor) not in self._created}
        output = func(*args, **kwargs or {})
        written = list(tensors_in(output))
        crosses = func.overloadpacket in _COPIES and len({tensor.device for tensor in read + written}) > 1
        if crosses or (on_device and func is _aten.lift_fresh.default):
            raise ValueError("the model copies between the host and the device")
        self._created |= set(map(id, written))
        return output


def _reads_back_values(func: OpOverload, args: Args) -> bool:
    if func.overloadpacket in _INDEXING:  # a mask is counted on the host, and host indices are copied
        return any(index.dtype == torch.bool or index.is_cpu for index in tensors_in(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))

"""Autotuning a denoiser: stock, compiled by blocks or whole, or replayed as a CUDA graph."""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from impasto.compilation.autotune import (
    AutotuneResult,
    autotune,
    autotune_attention,
    prefer_attention_kernel,
    shape_label,
    time_call,
)
from impasto.compilation.compiler import compile_forward, replace_forwards
from impasto.compilation.cuda_graph import Call, CudaGraph
from impasto.errors import ModelError
from impasto.utils.blocks import repeated_blocks
from impasto.utils.tensors import Args, Kwargs, quantizes_activations, shape_of

STOCK, DYNAMIC_BLOCKS, CUDA_GRAPH = "stock", "compiled blocks", "CUDA graph"
STATIC_BLOCKS, WHOLE = "blocks compiled for this size", "compiled whole"  # both are valid for one shape only

_SHORT_CALL = 0.1  # seconds; below this, the Python code between kernels is a noticeable cost
_LONG_CALL = 0.5  # seconds; above this, kernel launches are not
_MIN_BLOCKS_SHARE = 0.8  # of the weights; with less, as in a UNet, compiling by blocks leaves too much uncompiled
_MAX_TUNED_SHAPES = 6
_MAX_GRAPHS = 8
_CALLS_BEFORE_CAPTURE = 3  # a shape must recur to be worth a CUDA graph
_MAX_COUNTED_KEYS = 1024


class AutotunedDenoiser:
    """Calls a denoiser in the variant that the warm-up measured as fastest for the call's shape.

    Not thread-safe. Variants are swapped in only during a call, so other code always sees the stock module.
    """

    def __init__(
        self, name: str, module: torch.nn.Module, device: torch.device, offloaded: bool, must_compile: bool
    ) -> None:
        self.is_tuning = True  # while set, each new shape is autotuned
        self.results: list[AutotuneResult] = []
        self.attention: AutotuneResult | None = None
        self._name = name
        self._module = module
        self._device = device
        self._offloaded = offloaded
        self._must_compile = must_compile
        blocks = repeated_blocks(module) or ([] if offloaded and not must_compile else [module])
        self._forwards = {
            STOCK: {},
            DYNAMIC_BLOCKS: {block: compile_forward(block.forward, dynamic=True) for block in blocks},
            STATIC_BLOCKS: {block: compile_forward(block.forward, dynamic=False) for block in blocks},
            WHOLE: {module: compile_forward(module.forward, dynamic=False)},
        }
        self._layers = list(module.modules())
        self._stock_forwards = [layer.forward for layer in self._layers]
        self._variants: dict[Hashable, str] = {}  # by shape
        self._fallback = DYNAMIC_BLOCKS if must_compile else STOCK  # for shapes that were not autotuned
        self._uses_graphs = False
        self._graphs: OrderedDict[Hashable, CudaGraph | None] = OrderedDict()
        self._call_counts: Counter[Hashable] = Counter()

    def __call__(self, args: Args, kwargs: Kwargs, state: Hashable) -> object:
        """Call the denoiser. `state` stands for all else that affects the output, such as the active LoRAs.

        A `state` of None means that the call alters the module, as by skipping blocks, so only blocks run compiled.
        """
        if (shape := shape_of((args, kwargs))) is None or state is None:
            variant = STATIC_BLOCKS if self._variants.get(shape) == STATIC_BLOCKS else self._fallback
            return self._run(STOCK if self._module in self._forwards[variant] else variant, args, kwargs)
        if self.is_tuning and shape not in self._variants and len(self.results) < _MAX_TUNED_SHAPES:
            self._variants[shape] = self._autotune((shape, state), args, kwargs)
        call = functools.partial(self._run, self._variants.get(shape, self._fallback))
        graph = self._graph_for((shape, state), call, args, kwargs) if self._uses_graphs else None
        return (graph or call)(args, kwargs)

    def is_hooked(self) -> bool:
        """Whether a pipeline has replaced a layer's `forward`, as skip-layer guidance does between a step's calls."""
        return [layer.forward for layer in self._layers] != self._stock_forwards

    def release_graphs(self) -> None:
        """Drop the CUDA graphs. They hold the weights' addresses, so call this before the weights move."""
        self._graphs.clear()

    def _run(self, variant: str, args: Args, kwargs: Kwargs) -> object:
        kernel = self.attention.chosen if self.attention else None
        with replace_forwards(self._forwards[variant]), prefer_attention_kernel(kernel):
            return self._module(*args, **kwargs)

    def _autotune(self, key: Hashable, args: Args, kwargs: Kwargs) -> str:
        """Return the variant for this shape. If a CUDA graph is fastest, that is the variant which it captured."""
        stock = functools.partial(self._run, STOCK, args, kwargs)
        if self._device.type == "cuda" and not self.results:
            self.attention = autotune_attention(self._name, stock, self._device)
        if (seconds := time_call(stock, self._device)) < _LONG_CALL:
            seconds = time_call(stock, self._device)  # the first call may have filled caches
        variants = [STOCK, DYNAMIC_BLOCKS] if self._forwards[DYNAMIC_BLOCKS] else [STOCK]
        if self._is_worth_compiling_whole(seconds):
            variants.append(WHOLE)
        elif self._device.type != "cpu" and self._forwards[STATIC_BLOCKS]:
            variants.append(STATIC_BLOCKS)
        candidates: dict[str, Callable[[], object]]
        candidates = {variant: functools.partial(self._run, variant, args, kwargs) for variant in variants}
        capture = functools.cache(lambda: self._capture(functools.partial(self._run, variants[-1]), args, kwargs))
        if self._device.type == "cuda" and not self._offloaded and seconds < _LONG_CALL:
            candidates[CUDA_GRAPH] = lambda: capture()(args, kwargs)
        label, quantized = f"{self._name} on {shape_label(args, kwargs)}", quantizes_activations(self._module)
        result = autotune(label, candidates, self._device, _tolerance(self._module), quantized)
        self.results.append(result)
        if self._must_compile:
            if failure := result.failures.get(DYNAMIC_BLOCKS):
                raise ModelError(f"the {self._name} does not compile ({failure}); drop enable_torch_compile")
            result.excluded.add(STOCK)
        elif any(DYNAMIC_BLOCKS in earlier.failures for earlier in self.results):
            self._fallback = STOCK
        elif result.is_faster(DYNAMIC_BLOCKS, STOCK):
            self._fallback = DYNAMIC_BLOCKS
        if result.chosen != CUDA_GRAPH:
            return result.chosen
        self._uses_graphs, self._graphs[key] = True, capture()
        return variants[-1]

    def _is_worth_compiling_whole(self, seconds: float) -> bool:
        """Compiling whole takes far longer and serves one shape, so it is tried only where it should gain much."""
        if self._offloaded:
            return False
        blocks = torch.nn.ModuleList(repeated_blocks(self._module))
        in_blocks, in_all = (sum(weight.numel() for weight in part.parameters()) for part in (blocks, self._module))
        return in_blocks < _MIN_BLOCKS_SHARE * in_all or (self._device.type == "cpu" and seconds < _SHORT_CALL)

    def _graph_for(self, key: Hashable, call: Call, args: Args, kwargs: Kwargs) -> CudaGraph | None:
        """Look up a call's CUDA graph in the LRU cache, and capture one once the call has recurred."""
        if key not in self._graphs:
            if len(self._call_counts) > _MAX_COUNTED_KEYS:
                self._call_counts.clear()
            self._call_counts[key] += 1
            if self._call_counts[key] < _CALLS_BEFORE_CAPTURE:
                return None
            del self._call_counts[key]
            if len(self._graphs) == _MAX_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = None
            if time_call(lambda: call(args, kwargs), self._device) > _SHORT_CALL:
                return None  # it would gain little, and a graph keeps its activations' VRAM allocated
            try:
                self._graphs[key] = self._capture(call, args, kwargs)
            except (ValueError, RuntimeError):  # not capturable, or out of VRAM
                return None  # the same kernels still run, launched one by one
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _capture(self, call: Call, args: Args, kwargs: Kwargs) -> CudaGraph:
        pool = next((graph.pool for graph in self._graphs.values() if graph), None)
        return CudaGraph(call, functools.partial(self._run, STOCK), args, kwargs, pool)


def _tolerance(module: Any) -> float:
    """Return the factor on the allowed error: quantized activations amplify a last-bit difference by two bits."""
    has_subclass = any(type(weight) is not torch.nn.Parameter for weight in module.parameters())
    return 4 if has_subclass or (quantizes_activations(module) and module.dtype.itemsize < 4) else 1

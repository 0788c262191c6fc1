"""A denoiser that takes, for each call, the fastest of the routes that were measured in the warm-up."""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch

from impasto.compilation.attention import autotune_attention, preferring
from impasto.compilation.autotune import AutotuneResult, race, size_of, timed
from impasto.compilation.compiler import compiled, replacing
from impasto.compilation.cuda_graph import Call, CudaGraph
from impasto.errors import ModelError
from impasto.utils.blocks import repeated_blocks
from impasto.utils.tensors import quantizes_activations, shape_of

STOCK, BLOCKS, GRAPH = "stock", "compiled blocks", "CUDA graph"
FIXED, WHOLE = "blocks compiled for this size", "compiled whole"  # these hold for one shape

_SHORT_CALL = 0.1  # seconds, under which the Python code between kernels counts
_LONG_CALL = 0.5  # seconds, over which launching a GPU's kernels does not
_BLOCKS_SHARE = 0.8  # of the weights; with less, as in a UNet, too much would stay uncompiled
_MAX_RACES = 6
_MAX_GRAPHS = 8
_SIGHTINGS = 3  # of a call, before it is worth a graph
_MAX_SEEN = 1024


class FastDenoiser:
    """For the device's thread only. Between calls the module is as it was, so everything else may use it."""

    def __init__(self, name: str, module: Any, device: torch.device, moves: bool, must_compile: bool) -> None:
        """`moves` says that its weights come and go."""
        self.learning = True  # while set, a call of a new shape is raced
        self.races: list[AutotuneResult] = []
        self._name = name
        self._module = module
        self._device = device
        self._moves = moves
        self._must_compile = must_compile
        self.attention: AutotuneResult | None = None
        blocks = repeated_blocks(module) or ([] if moves and not must_compile else [module])
        self._forwards = {
            STOCK: {},
            BLOCKS: {block: compiled(block.forward, dynamic=True) for block in blocks},
            FIXED: {block: compiled(block.forward, dynamic=False) for block in blocks},
            WHOLE: {module: compiled(module.forward, dynamic=False)},
        }
        self._routes: dict[Hashable, str] = {}
        self._otherwise = BLOCKS if must_compile else STOCK
        self._graphs_pay = False
        self._graphs: OrderedDict[Hashable, CudaGraph | None] = OrderedDict()
        self._seen: Counter[Hashable] = Counter()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: Hashable) -> Any:
        """`state` is whatever else shapes the output, or None if the call is not the module's alone to answer."""
        if (shape := shape_of((args, kwargs))) is None or state is None:
            route = FIXED if self._routes.get(shape) == FIXED else self._otherwise
            return self._run(STOCK if self._module in self._forwards[route] else route, args, kwargs)
        if self.learning and shape not in self._routes and len(self.races) < _MAX_RACES:
            self._routes[shape] = self._race((shape, state), args, kwargs)
        call = functools.partial(self._run, self._routes.get(shape, self._otherwise))
        graph = self._graph((shape, state), call, args, kwargs) if self._graphs_pay else None
        return (graph or call)(args, kwargs)

    def release(self) -> None:
        """Before the weights move."""
        self._graphs.clear()

    def _run(self, route: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with replacing(self._forwards[route]), preferring(self.attention.winner if self.attention else None):
            return self._module(*args, **kwargs)

    def _race(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        stock = functools.partial(self._run, STOCK, args, kwargs)
        if self._device.type == "cuda" and not self.races:
            self.attention = autotune_attention(self._name, stock, self._device)
        if (seconds := timed(stock, self._device)) < _LONG_CALL:
            seconds = timed(stock, self._device)  # the first may have filled caches
        routes = [STOCK, BLOCKS] if self._forwards[BLOCKS] else [STOCK]
        if self._suits_whole(seconds):
            routes.append(WHOLE)
        elif self._device.type != "cpu" and self._forwards[FIXED]:
            routes.append(FIXED)
        entrants: dict[str, Callable[[], Any]] = {
            way: functools.partial(self._run, way, args, kwargs) for way in routes
        }
        record = functools.cache(lambda: self._record(functools.partial(self._run, routes[-1]), args, kwargs))
        if self._device.type == "cuda" and not self._moves and seconds < _LONG_CALL:
            entrants[GRAPH] = lambda: record()(args, kwargs)
        what, quantized = f"{self._name} on {size_of(args, kwargs)}", quantizes_activations(self._module)
        result = race(what, entrants, self._device, _slack(self._module), quantized)
        self.races.append(result)
        if self._must_compile:
            if fault := result.faults.get(BLOCKS):
                raise ModelError(f"the {self._name} does not compile ({fault}); drop enable_torch_compile")
            result.barred.add(STOCK)
        elif any(BLOCKS in earlier.faults for earlier in self.races):
            self._otherwise = STOCK
        elif result.beats(BLOCKS, STOCK):
            self._otherwise = BLOCKS
        if result.winner != GRAPH:
            return result.winner
        self._graphs_pay, self._graphs[key] = True, record()
        return routes[-1]

    def _suits_whole(self, seconds: float) -> bool:
        """Compiling whole takes far longer, and holds for one shape, so it must promise more."""
        if self._moves:
            return False
        blocks = torch.nn.ModuleList(repeated_blocks(self._module))
        in_blocks, in_all = (sum(weight.numel() for weight in part.parameters()) for part in (blocks, self._module))
        return in_blocks < _BLOCKS_SHARE * in_all or (self._device.type == "cpu" and seconds < _SHORT_CALL)

    def _graph(self, key: Hashable, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CudaGraph | None:
        if key not in self._graphs:
            if len(self._seen) > _MAX_SEEN:
                self._seen.clear()
            self._seen[key] += 1
            if self._seen[key] < _SIGHTINGS:
                return None
            del self._seen[key]
            if len(self._graphs) == _MAX_GRAPHS:
                self._graphs.popitem(last=False)
            self._graphs[key] = None
            if timed(lambda: call(args, kwargs), self._device) > _SHORT_CALL:
                return None  # it would gain little, and a graph holds its activations' memory for good
            try:
                self._graphs[key] = self._record(call, args, kwargs)
            except (ValueError, RuntimeError):  # refused, or out of memory
                return None  # the same kernels still run, launched one by one
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _record(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CudaGraph:
        pool = next((graph.pool for graph in self._graphs.values() if graph), None)
        return CudaGraph(call, functools.partial(self._run, STOCK), args, kwargs, pool)


def _slack(module: Any) -> float:
    """Quantized activations turn a difference in the last bit into one in the third."""
    has_subclass = any(type(weight) is not torch.nn.Parameter for weight in module.parameters())
    return 4 if has_subclass or (quantizes_activations(module) and module.dtype.itemsize < 4) else 1

"""Autotuning a denoiser: stock, compiled by blocks or whole, or replayed as a CUDA graph."""

import functools
import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from contextlib import suppress

import torch

from impasto.compilation.autotune import (
    AutotuneResult,
    Tolerance,
    autotune,
    autotune_attention,
    prefer_attention_kernel,
    shape_label,
)
from impasto.compilation.compiler import replace_forwards
from impasto.compilation.cuda_graph import Call, CudaGraph
from impasto.compilation.forwards import Compiler, Graphs
from impasto.compilation.shapes import ShapeTuner
from impasto.compilation.timing import time_call, timed
from impasto.errors import ModelError
from impasto.utils.blocks import repeated_blocks
from impasto.utils.tensors import Args, Kwargs, shape_of

STOCK, DYNAMIC_BLOCKS, CUDA_GRAPH = "stock", "compiled blocks", "CUDA graph"
STATIC_BLOCKS, WHOLE = "blocks compiled for this size", "compiled whole"  # both are valid for one shape only
ATTENTION = "attention"  # in place of a shape, for the choice of attention kernel

_SHORT_CALL = 0.1  # seconds; below this, the Python code between kernels is a noticeable cost
_LONG_CALL = 0.5  # seconds; above this, kernel launches are not
_MIN_BLOCKS_SHARE = 0.8  # of the weights; with less, as in a UNet, compiling by blocks leaves too much uncompiled
_MAX_WARMUP_SHAPES = 6
_MAX_GRAPHS = 8
_CALLS_BEFORE_CAPTURE = 3  # a shape must recur to be worth a CUDA graph
_MAX_COUNTED_KEYS = 1024


class AutotunedDenoiser(ShapeTuner):
    """Calls a denoiser in the variant that was measured as fastest for the call's shape.

    Not thread-safe. Variants are swapped in only during a call, so other code always sees the stock module.
    """

    def __init__(
        self, name: str, module: torch.nn.Module, compiler: Compiler, offloaded: bool, must_compile: bool
    ) -> None:
        super().__init__(name, compiler)
        self._module = module
        self._device = compiler.device
        self._offloaded = offloaded
        self._must_compile = must_compile
        self._tolerance = Tolerance.of(module)
        blocks = repeated_blocks(module) or ([] if offloaded and not must_compile else [module])
        self._forwards = {
            STOCK: {},
            DYNAMIC_BLOCKS: compiler.forwards(blocks, True, self._tolerance),
            STATIC_BLOCKS: compiler.forwards(blocks, False, self._tolerance),
            WHOLE: compiler.forwards([module], False, self._tolerance),
        }
        self._layers = list(module.modules())
        self._members = list(map(vars, self._layers))
        self._stock_forwards = [layer.forward for layer in self._layers]
        self._unhooked: list[object] = []  # each layer's own `forward`, or None, when no hook was last found
        self._attention_kernel: str | None = None
        self._variants: dict[Hashable, str] = {}  # by shape
        self._fallback = DYNAMIC_BLOCKS if must_compile else STOCK  # for shapes that were not autotuned
        self._static: str | None = None  # the variant for one shape that has won, and so is tried on recurring ones
        self._graphed_shapes: set[Hashable] = set()  # those for which a CUDA graph has won
        self._graphs: OrderedDict[Hashable, CudaGraph | None] = OrderedDict()
        self._call_counts: Counter[Hashable] = Counter()

    def __call__(self, args: Args, kwargs: Kwargs, state: Hashable, run: Hashable) -> object:
        """Call the denoiser for a `run`. `state` stands for all else that affects the output, such as the LoRAs.

        A `state` of None means that the call alters the module, as by skipping blocks, so only blocks run compiled.
        """
        if self._device.type == "cuda" and not self.results:  # first, as the stored graphs were traced with it
            self.recall(ATTENTION)
        if (shape := shape_of((args, kwargs))) is None or state is None:
            variant = STATIC_BLOCKS if self._variants.get(shape) == STATIC_BLOCKS else self._fallback
            return self._run(STOCK if self._module in self._forwards[variant] else variant, args, kwargs)
        if self._needs_tuning(shape, run):
            tune = functools.partial(self._autotune, shape, state, args, kwargs)
            if self._compiler.is_warming_up and len(self._variants) < _MAX_WARMUP_SHAPES:
                return tune()
            if self._static and not self._compiler.is_warming_up:
                usual, static = (functools.partial(self._run, v, args, kwargs) for v in (self._fallback, self._static))
                return self._tune_recurring(shape, usual, static, tune)
        call = functools.partial(self._run, self._variants.get(shape, self._fallback))
        graph = self._graph_for(shape, state, call, args, kwargs) if self._graphed_shapes else None
        return self._watch(shape, lambda: (graph or call)(args, kwargs))

    @property
    def graphs_in_use(self) -> Iterable[Graphs]:
        variants = {self._fallback, *self._variants.values()}
        return {forward.graphs for variant in variants for forward in self._forwards[variant].values()}

    @property
    def longest_call(self) -> float:
        """The seconds that the slowest autotuned call takes in its chosen variant."""
        return max((self.results[shape].seconds[self.results[shape].chosen] for shape in self._variants), default=0)

    @property
    def has_short_calls(self) -> bool:
        return self.longest_call < (_SHORT_CALL if self._device.type == "cpu" else _LONG_CALL)

    def is_hooked(self) -> bool:
        """Whether a pipeline has replaced a layer's `forward`, as skip-layer guidance does between a step's calls."""
        if (own := list(map(dict.get, self._members, itertools.repeat("forward")))) != self._unhooked:
            if [layer.forward for layer in self._layers] != self._stock_forwards:
                return True
            self._unhooked = own
        return False

    def release_graphs(self) -> None:
        """Drop the CUDA graphs. They hold the weights' addresses, so call this before the weights move."""
        self._graphs.clear()

    def _run(self, variant: str, args: Args, kwargs: Kwargs) -> object:
        with replace_forwards(self._forwards[variant]), prefer_attention_kernel(self._attention_kernel):
            return self._module(*args, **kwargs)

    def _autotune(self, shape: Hashable, state: Hashable, args: Args, kwargs: Kwargs) -> object:
        """Choose the variant for a shape, and return the call's output."""
        stock = functools.partial(self._run, STOCK, args, kwargs)
        is_first_on_cuda = self._device.type == "cuda" and not self.results
        if is_first_on_cuda and (attention := autotune_attention(self.name, stock, self._device)):
            self._record(ATTENTION, attention, is_lasting=True)
        is_warming_up, reference = self._compiler.is_warming_up, timed(stock, self._device)
        if is_warming_up and reference.seconds < _LONG_CALL:
            reference = timed(stock, self._device)  # the first call may have filled caches
        variants = self._variants_to_try(reference.seconds)
        candidates = {variant: self._candidate(self._run, variant, args, kwargs) for variant in variants}
        capture = functools.cache(lambda: self._capture(functools.partial(self._run, variants[-1]), args, kwargs))
        if self._device.type == "cuda" and not self._offloaded and reference.seconds < _LONG_CALL:
            candidates[CUDA_GRAPH] = self._candidate(lambda: capture()(args, kwargs))
        label = f"{self.name} on {shape_label(args, kwargs)}"
        result = autotune(label, candidates, self._device, *self._tolerance, reference, is_brief=not is_warming_up)
        if self._must_compile and is_warming_up and (failure := result.failures.get(DYNAMIC_BLOCKS)):
            raise ModelError(f"the {self.name} does not compile ({failure}); drop enable_torch_compile")
        # A call that cannot be captured never can, unless memory was short. Compiling is tried again at the next start.
        is_lasting = all(name == CUDA_GRAPH and "out of memory" not in error for name, error in result.errors.items())
        self._record(shape, result, is_lasting)
        if result.chosen == CUDA_GRAPH:
            self._keep_graph((shape, state), capture())
        return reference.output

    def _variants_to_try(self, seconds: float) -> list[str]:
        if self._static and not self._compiler.is_warming_up:
            return list(dict.fromkeys([STOCK, self._fallback, self._static]))
        variants = [STOCK, DYNAMIC_BLOCKS] if self._forwards[DYNAMIC_BLOCKS] else [STOCK]
        if self._is_worth_compiling_whole(seconds):
            variants.append(WHOLE)
        elif self._device.type != "cpu" and self._forwards[STATIC_BLOCKS]:
            variants.append(STATIC_BLOCKS)
        return variants

    def _adopt(self, shape: Hashable, result: AutotuneResult) -> None:
        if shape == ATTENTION:
            self._attention_kernel = result.chosen
            return
        if self._must_compile:
            result.excluded.add(STOCK)
        elif any(DYNAMIC_BLOCKS in earlier.failures for earlier in self.results.values()):
            self._fallback = STOCK if self._compiler.is_warming_up else self._fallback
        elif result.is_faster(DYNAMIC_BLOCKS, STOCK):
            self._fallback = DYNAMIC_BLOCKS
        variant = result.chosen
        if variant == CUDA_GRAPH:
            self._graphed_shapes.add(shape)
            variant = list(result.seconds)[-2]  # the one that it captured
        self._variants[shape] = variant
        if variant in (STATIC_BLOCKS, WHOLE):
            self._static = variant

    def _is_worth_compiling_whole(self, seconds: float) -> bool:
        """Compiling whole takes far longer and serves one shape, so it is tried only where it should gain much."""
        if self._offloaded:
            return False
        blocks = torch.nn.ModuleList(repeated_blocks(self._module))
        in_blocks, in_all = _count_weights(blocks), _count_weights(self._module)
        return in_blocks < _MIN_BLOCKS_SHARE * in_all or (self._device.type == "cpu" and seconds < _SHORT_CALL)

    def _graph_for(self, shape: Hashable, state: Hashable, call: Call, args: Args, kwargs: Kwargs) -> CudaGraph | None:
        """Look up a call's CUDA graph in the LRU cache, and capture one once the call has recurred."""
        if (key := (shape, state)) not in self._graphs:
            has_won = shape in self._graphed_shapes
            if len(self._call_counts) > _MAX_COUNTED_KEYS:
                self._call_counts.clear()
            self._call_counts[key] += 1
            is_due = self._call_counts[key] >= _CALLS_BEFORE_CAPTURE or (has_won and self._compiler.is_warming_up)
            if not is_due or self._compiler.pending:
                return None
            del self._call_counts[key]
            misses, graph = self._compiler.misses, None
            seconds = time_call(lambda: call(args, kwargs), self._device)
            if self._compiler.misses != misses:
                return None  # the graph would keep the stock kernels for good
            # A long call would gain little, and a graph keeps its activations' VRAM allocated.
            if has_won or seconds <= _SHORT_CALL:
                with suppress(ValueError, RuntimeError):  # not capturable, or out of VRAM: the same kernels still run
                    graph = self._capture(call, args, kwargs)
            self._keep_graph(key, graph)
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _keep_graph(self, key: Hashable, graph: CudaGraph | None) -> None:
        self._graphs[key] = graph
        if len(self._graphs) > _MAX_GRAPHS:
            self._graphs.popitem(last=False)

    def _capture(self, call: Call, args: Args, kwargs: Kwargs) -> CudaGraph:
        pool = next((graph.pool for graph in self._graphs.values() if graph), None)
        return CudaGraph(call, functools.partial(self._run, STOCK), args, kwargs, pool)


def _count_weights(module: torch.nn.Module) -> int:
    """Count linear layers by their widths, since a quantized one's parameters are packed."""
    return sum(
        layer.in_features * layer.out_features
        if isinstance(layer, torch.nn.Linear)
        else sum(weight.numel() for weight in layer.parameters(recurse=False))
        for layer in module.modules()
    )

"""Stops an encoder as soon as it has computed the outputs that the pipeline reads.

The first call runs whole. It notes which module made each output, and returns them all as `Deferred`, to see which are
used. Later calls stop after the last of those modules. Their other outputs are still `Deferred`, and using one runs the
whole encoder, so the result never depends on what was learned.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Literal, NamedTuple, Self

import msgspec
import torch
from torch.nn import Module
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten, treespec_dumps, treespec_loads
from torch.utils.weak import WeakTensorKeyDictionary

from impasto.models.encoding.deferred import Deferred
from impasto.utils.tensors import Args, Kwargs, tensors_in

Outputs = Mapping[int, torch.Tensor]  # by their index among the leaves of the encoder's output


class _Source(NamedTuple):
    module: str
    position: int  # among the tensors that the module returns


class Trace(msgspec.Struct):
    """What one form of encoder call returns, which modules make it, and what the pipeline reads."""

    structure: str  # of the output, as a serialized pytree
    kinds: list[Literal["tensor", "none", "object"]]  # of each leaf
    sources: dict[int, _Source]
    order: list[str]  # in which the modules return
    read: frozenset[int] = frozenset()


class _EarlyExitError(Exception):
    """Raised in a forward hook, to leave the encoder."""


class EarlyExit:
    """Runs one form of encoder call as far as its trace shows to be needed."""

    def __init__(self, encoder: Module, trace: Trace) -> None:
        self.trace = trace
        self.has_missed = False  # whether the pipeline has used an output that was left out
        self._encoder = encoder
        self._structure = treespec_loads(trace.structure)

    @classmethod
    def traced(cls, encoder: Module, args: Args, kwargs: Kwargs) -> tuple[Self | None, object]:
        """Run the whole encoder. Return its early exit, if it can have one, and an output that notes what is read."""
        order: list[str] = []
        made = WeakTensorKeyDictionary()

        def note(name: str, module: Module, inputs: Args, output: object) -> None:
            order.append(name)
            for position, tensor in enumerate(tensors_in(output)):
                if not tensor.is_inference():  # which does not count its changes in place
                    made.setdefault(tensor, []).append((_Source(name, position), tensor._version))

        with ExitStack() as hooks:
            for name, module in encoder.named_modules():
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            output = encoder(*args, **kwargs)
        leaves, structure = tree_flatten(output)
        try:
            trace = Trace(treespec_dumps(structure), [], {}, order)
        except (NotImplementedError, TypeError):  # a container of the model's own
            return None, output
        calls = Counter(order)
        for index, leaf in enumerate(leaves):
            trace.kinds.append("tensor" if isinstance(leaf, torch.Tensor) else "none" if leaf is None else "object")
            for source, version in made.get(leaf, ()) if isinstance(leaf, torch.Tensor) else ():
                if calls[source.module] == 1 and version == leaf._version:
                    trace.sources.setdefault(index, source)
        if "tensor" not in trace.kinds:
            return None, output
        early_exit = cls(encoder, trace)
        return early_exit, early_exit._output({}, lambda: leaves)

    @property
    def is_usable(self) -> bool:
        """Whether the pipeline has been seen to read tensors, and nothing else."""
        return {self.trace.kinds[index] for index in self.trace.read} == {"tensor"}

    @property
    def last_module(self) -> str | None:
        """The name of the module after which calls stop, or None if that skips no weights."""
        order, sources, read = self.trace.order, self.trace.sources, self.trace.read
        if not self.is_usable or not read <= sources.keys():
            return None
        last = max(order.index(sources[index].module) for index in read)
        skips_weights = any(self._encoder.get_submodule(name)._parameters for name in order[last + 1 :])
        return order[last] if skips_weights else None

    def run(self, /, *args: object, **kwargs: object) -> Outputs:
        """Compute the outputs that the pipeline reads."""
        sources, read = self.trace.sources, self.trace.read
        found: dict[int, torch.Tensor] = {}

        def keep(index: int, module: Module, inputs: Args, output: object) -> None:
            found[index] = list(tensors_in(output))[sources[index].position]
            if len(found) == len(read):
                raise _EarlyExitError

        with ExitStack() as hooks, suppress(_EarlyExitError):
            for index in read & sources.keys():
                module = self._encoder.get_submodule(sources[index].module)
                hooks.enter_context(module.register_forward_hook(functools.partial(keep, index)))
            leaves = tree_leaves(self._encoder(*args, **kwargs))
            found = {index: leaves[index] for index in read}
        return found

    def complete(self, outputs: Outputs, args: Args, kwargs: Kwargs) -> object:
        """Return what the encoder would for these arguments, with all but `outputs` deferred."""

        @functools.cache
        @torch.no_grad()
        def run_whole() -> list[object]:
            self.has_missed = True
            return list(tree_leaves(self._encoder(*args, **kwargs)))

        return self._output(outputs, run_whole)

    def _output(self, known: Outputs, all_leaves: Callable[[], list[object]]) -> object:
        def read(index: int) -> object:
            self.trace.read |= {index}
            return all_leaves()[index]

        leaves = [
            None if kind == "none" else known[index] if index in known else Deferred(functools.partial(read, index))
            for index, kind in enumerate(self.trace.kinds)
        ]
        return tree_unflatten(leaves, self._structure)

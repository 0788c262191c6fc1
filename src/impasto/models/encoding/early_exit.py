"""Stops an encoder as soon as it has computed the outputs that the pipeline reads.

The first call runs whole. It notes which module made each output, and returns them all as `Deferred`, to see which are
used. Later calls stop after the last of those modules. Their other outputs are still `Deferred`, and using one runs the
whole encoder, so the result never depends on what was learned.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch.nn import Module
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakTensorKeyDictionary

from impasto.models.encoding.deferred import Deferred
from impasto.utils.tensors import Args, Kwargs, tensors_in

Outputs = Mapping[int, torch.Tensor]  # by their index among the leaves of the encoder's output


class _Source(NamedTuple):
    module: Module
    position: int  # among the tensors that the module returns
    version: int  # torch's count of changes in place


class _EarlyExitError(Exception):
    """Raised in a forward hook, to leave the encoder."""


class EarlyExit:
    """The outputs that the pipeline reads from one form of encoder call, and the modules that make them."""

    def __init__(self, encoder: Module) -> None:
        self.read: frozenset[int] = frozenset()
        self.has_missed = False  # whether the pipeline has used an output that was left out
        self._encoder = encoder
        self._leaves: list[type] = []  # the type of each output
        self._sources: dict[int, _Source] = {}
        self._order: list[Module] = []  # in which the modules returned

    @property
    def is_traced(self) -> bool:
        return bool(self._leaves)

    @property
    def is_usable(self) -> bool:
        """Whether the pipeline has been seen to read tensors, and nothing else."""
        return bool(self.read) and all(issubclass(self._leaves[index], torch.Tensor) for index in self.read)

    @property
    def last_module(self) -> str | None:
        """The name of the module after which calls stop, or None if that skips no weights."""
        if not self.is_usable or not self.read <= self._sources.keys():
            return None
        last = max(self._order.index(self._sources[index].module) for index in self.read)
        if not any(module._parameters for module in self._order[last + 1 :]):
            return None
        return next(str(name) for name, module in self._encoder.named_modules() if module is self._order[last])

    def trace(self, args: Args, kwargs: Kwargs) -> object:
        """Run the whole encoder, and return its output in a form that notes what is read."""
        order: list[Module] = []
        made = WeakTensorKeyDictionary()

        def note(module: Module, inputs: Args, output: object) -> None:
            order.append(module)
            for position, tensor in enumerate(tensors_in(output)):
                if not tensor.is_inference():  # which does not count its changes
                    made.setdefault(tensor, []).append(_Source(module, position, tensor._version))

        with ExitStack() as hooks:
            for module in self._encoder.modules():
                hooks.enter_context(module.register_forward_hook(note))
            output = self._encoder(*args, **kwargs)
        leaves, self._structure = tree_flatten(output)
        self._leaves, self._order, calls = [type(leaf) for leaf in leaves], order, Counter(order)
        tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        for index, tensor in tensors.items():
            for source in made.get(tensor, ()):
                if calls[source.module] == 1 and source.version == tensor._version:
                    self._sources.setdefault(index, source)
        return self._output({}, lambda: leaves) if tensors else output

    def run(self, /, *args: object, **kwargs: object) -> Outputs:
        """Compute the outputs that the pipeline reads."""
        found: dict[int, torch.Tensor] = {}

        def keep(index: int, module: Module, inputs: Args, output: object) -> None:
            found[index] = list(tensors_in(output))[self._sources[index].position]
            if len(found) == len(self.read):
                raise _EarlyExitError

        with ExitStack() as hooks, suppress(_EarlyExitError):
            for index in self.read & self._sources.keys():
                hooks.enter_context(self._sources[index].module.register_forward_hook(functools.partial(keep, index)))
            leaves = tree_leaves(self._encoder(*args, **kwargs))
            found = {index: leaves[index] for index in self.read}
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
            self.read |= {index}
            return all_leaves()[index]

        leaves = [
            None if kind is type(None) else known[index] if index in known else Deferred(functools.partial(read, index))
            for index, kind in enumerate(self._leaves)
        ]
        return tree_unflatten(leaves, self._structure)

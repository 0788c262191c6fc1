"""A call of the denoiser, at which a run pauses."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import greenlet
import torch

from impasto.accelerators.block_cache.cache import BlockCache
from impasto.engine.batching.batchable_args import BatchableArgs
from impasto.engine.pipeline.torch_state import TorchState
from impasto.models.transforms.compile import is_compiled
from impasto.models.transforms.speed import fast_route

_BACKTRACE_DEPTH = 64  # the native frames that torch records for each of its errors


def pausable(function: Callable[[], Any]) -> greenlet.greenlet:
    """A greenlet in which `function` may `wait_for` answers.

    The frames below a greenlet's own go stale when it pauses, and a backtrace that reaches them can crash the
    process. So it starts with enough nested native calls that torch's never does.
    """
    nested: list[Any] = [*[operator.call] * _BACKTRACE_DEPTH, function]
    return greenlet.greenlet(functools.partial(operator.call, *nested))


def wait_for(question: Any) -> Any:
    """Pause this run until whoever drives it answers."""
    driver = greenlet.getcurrent().parent
    assert driver is not None
    return driver.switch(question)


@dataclass(eq=False)
class DenoiserCall:
    """What a run hands to the device loop, and waits on."""

    denoiser: Any
    attributes: dict[str, Any]  # that the pipeline has set on its stand-in
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    ambient: TorchState
    blocks: BlockCache | None = None
    seconds: float | None = None  # its share of the device's time, if others were waiting
    guesses: Sequence["DenoiserCall"] = ()  # at the calls that will follow it, which may run if they fit in a batch
    output: Any = None  # of a guess that ran
    is_pause: bool = False  # it only ends the run's turn
    course: Any = None  # on several ranks, its run's

    @functools.cached_property
    def rows(self) -> BatchableArgs:
        # Padding brings a mask, for which a compiled model would compile again.
        return BatchableArgs(self.denoiser, self.args, self.kwargs, may_pad=not is_compiled(self.denoiser))

    @property
    def key(self) -> Hashable:
        return id(self.denoiser), self.rows.key

    @functools.cached_property
    def form(self) -> Hashable:
        """What a trial shows of one call holds for others of its form, whatever their sizes."""
        return id(self.denoiser), self.rows.form, self.ambient.kind, frozenset(self.attributes)

    def same_state(self, other: "DenoiserCall") -> bool:
        """Whether both want the shared weights as the other does."""
        mine, theirs = self.attributes, other.attributes
        same_attributes = mine.keys() == theirs.keys() and all(mine[key] is theirs[key] for key in mine)
        return same_attributes and self.ambient.state == other.ambient.state

    def invoke(self, args: tuple[Any, ...], kwargs: dict[str, Any], skips_blocks: bool) -> Any:
        """Call the denoiser in the state that this call wants it in."""
        if (fast := fast_route(self.denoiser)) is None:
            return self.invoke_plainly(args, kwargs)
        altered = skips_blocks or self.attributes or self.ambient.swaps_processors
        with self._state():
            return fast(args, kwargs, None if altered else self.ambient.state)

    def invoke_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """For a call that is made once, and is worth no compiling."""
        with self._state():
            return self.denoiser(*args, **kwargs)

    @contextmanager
    def _state(self) -> Iterator[None]:
        members = vars(self.denoiser)
        shared = {key: members[key] for key in self.attributes if key in members}
        members.update(self.attributes)
        try:
            with self.ambient.modes():
                yield
        finally:
            for key in self.attributes:
                del members[key]
            members.update(shared)


def call_layout(denoiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    return id(denoiser), layout(args), layout(kwargs)


def layout(value: Any) -> Hashable:
    """Shapes and switches without the numbers: calls of one layout return outputs of one layout."""
    if isinstance(value, torch.Tensor):
        return value.shape
    if isinstance(value, Mapping):
        return tuple((key, layout(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(layout(item) for item in value)
    return value if isinstance(value, bool | str | None) else type(value).__name__


def only_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(only_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor | None)

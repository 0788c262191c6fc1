"""The denoiser call at which a run pauses, and the greenlet functions that pause it."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import greenlet
import torch

from impasto.accelerators.base import Accelerator, BatchLayout
from impasto.accelerators.block_cache.cache import BlockCache
from impasto.compilation.intercept import intercept_attention
from impasto.engine.batching.batchable_args import BatchableArgs
from impasto.engine.metrics import count_tokens
from impasto.engine.pipeline.torch_state import TorchState
from impasto.models.attention.routes import routes_of, routing_key
from impasto.models.attention.settings import AttentionKernels
from impasto.models.transforms.compile import is_compiled
from impasto.models.transforms.speed import autotuned
from impasto.utils.tensors import Args, Kwargs

if TYPE_CHECKING:
    from impasto.engine.executor.run_state import DistributedRunState

_BACKTRACE_DEPTH = 64  # the number of native frames that torch records for each of its errors


def pausable(function: Callable[[], object]) -> greenlet.greenlet:
    """Return a greenlet in which `function` may call `pause`.

    The frames below a greenlet's own go stale when it pauses, and a backtrace that reaches them can crash the
    process. So the greenlet starts with enough nested native calls that torch's backtraces never do.
    """
    nested: list[Any] = [*[operator.call] * _BACKTRACE_DEPTH, function]
    return greenlet.greenlet(functools.partial(operator.call, *nested))


def pause(reason: object) -> Any:
    """Pause the current run, hand `reason` to the code that drives it, and return the value that it is resumed with."""
    driver = greenlet.getcurrent().parent
    assert driver is not None
    return driver.switch(reason)


@dataclass(eq=False)
class DenoiserCall:
    """A forward pass that a paused run is waiting for. The executor runs it, alone or in a batch."""

    denoiser: torch.nn.Module
    attributes: Kwargs  # those that the pipeline has set on its proxy of the denoiser
    args: Args
    kwargs: Kwargs
    torch_state: TorchState
    patches: Sequence[Accelerator] = ()  # the run's accelerators that patch the forward pass
    attention: AttentionKernels | None = None
    seconds: float | None = None  # its share of the device's time, if that was measured
    speculative: Sequence["DenoiserCall"] = ()  # calls that are likely to follow, and may join its batch
    output: object = None  # set on a speculative call that ran, and on a call that a checkpoint answers
    is_last: bool = False  # no later call of its step will be computed, so there is none to predict
    may_fail: bool = False  # it is a trial: the run is resumed with its error, unless that is a lack of memory
    is_pause: bool = False  # it computes nothing: an external model uses it to let other runs have the device
    run_state: "DistributedRunState | None" = None  # only on several ranks

    def __post_init__(self) -> None:
        # Read inside the run, so that an error in a user's accelerator fails no other job.
        self._patch_keys = {patch.name: key for patch in self.patches if (key := patch.batch_key) is not None}
        # It has the shapes, so that such calls are never padded: a mask would turn sparse attention dense.
        self._routing_key = routing_key(self.attention, self.args, self.kwargs)

    @functools.cached_property
    def batchable(self) -> BatchableArgs:
        # Padding brings a mask, for which a compiled model would compile again.
        return BatchableArgs(self.denoiser, self.args, self.kwargs, may_pad=not is_compiled(self.denoiser))

    @property
    def batch_key(self) -> Hashable:
        """Equal for calls whose arguments can be joined."""
        return id(self.denoiser), self.batchable.key

    @functools.cached_property
    def signature(self) -> Hashable:
        """Equal for calls that differ only in sizes and numbers. What a trial shows for one holds for the others."""
        return id(self.denoiser), self.batchable.signature, self.torch_state.code_path, frozenset(self.attributes)

    @property
    def block_cache(self) -> BlockCache | None:
        return next((patch for patch in self.patches if isinstance(patch, BlockCache)), None)

    @property
    def skipped_blocks(self) -> int:
        return sum(patch.skipped_blocks for patch in self.patches)

    def has_same_state(self, other: "DenoiserCall") -> bool:
        """Return whether both calls need the shared denoiser in the same state."""
        mine, theirs = self.attributes, other.attributes
        if mine.keys() != theirs.keys() or any(mine[name] is not theirs[name] for name in mine):
            return False
        if self._routing_key != other._routing_key:
            return False
        return self.torch_state.key == other.torch_state.key and self._patch_keys == other._patch_keys

    def forward(self, args: Args, kwargs: Kwargs, is_patched: bool) -> object:
        """Run the denoiser in this call's state, by its autotuned variant if it has one."""
        tuned = autotuned(self.denoiser)
        is_altered = is_patched or self.attributes or self.torch_state.swaps_processors
        with self._applied(), self._attention_routed(args, kwargs):
            if tuned is None:
                return self.denoiser(*args, **kwargs)
            return tuned(
                args, kwargs, None if is_altered else (self.torch_state.key, self._routing_key), self.torch_state.run_id
            )

    def forward_eager(self, args: Args, kwargs: Kwargs) -> object:
        """Run the denoiser for a trial: without autotuning, and with exact attention, which only rounding changes."""
        with self._applied(), intercept_attention() if self.attention else nullcontext():
            return self.denoiser(*args, **kwargs)

    def _attention_routed(self, args: Args, kwargs: Kwargs) -> AbstractContextManager[None]:
        if self.attention is None:
            return nullcontext()
        from impasto.models.attention.router import AttentionRouter  # it imports comfy-kitchen

        tokens, routes = count_tokens(self.denoiser, args, kwargs), routes_of(self.denoiser, self._routing_key)
        return AttentionRouter(self.attention, tokens, routes).applied(self.denoiser)

    @contextmanager
    def _applied(self) -> Iterator[None]:
        members = vars(self.denoiser)
        shadowed = {name: members[name] for name in self.attributes if name in members}
        members.update(self.attributes)
        try:
            with self.torch_state.applied():
                yield
        finally:
            for name in self.attributes:
                del members[name]
            members.update(shadowed)


def patched_forward(batch: Sequence[DenoiserCall], layout: BatchLayout | None = None) -> ExitStack:
    """Enter the `patch_forward` of every kind of accelerator in a batch, and return the stack that leaves them."""
    by_call = [{type(patch): patch for patch in call.patches} for call in batch]
    with ExitStack() as stack:
        for kind in dict.fromkeys(kind for patches in by_call for kind in patches):
            runs = [patches.get(kind) for patches in by_call]
            stack.enter_context(kind.patch_forward(batch[0].denoiser, runs, layout))
        return stack.pop_all()


def call_layout(denoiser: torch.nn.Module, args: Args, kwargs: Kwargs) -> Hashable:
    """Return a call's shapes and flags, without its numbers. Calls of one layout return outputs of one shape."""
    return id(denoiser), _layout(args), _layout(kwargs)


def _layout(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.shape
    if isinstance(value, Mapping):
        return tuple((key, _layout(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(_layout(item) for item in value)
    return value if isinstance(value, bool | str | None) else type(value).__name__

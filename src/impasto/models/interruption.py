"""Stops a model's forward pass at its next block, once no job wants the result.

A block's call is wrapped through the attribute that `Module.compile` uses. Unlike a hook, that is not seen by
torch.compile, is not pickled or copied with the module, and runs before the hooks that upload a block's weights.
"""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch.nn import Module, ModuleList, Sequential

from impasto.utils.blocks import repeated_blocks
from impasto.utils.tensors import Args, Kwargs

_LARGE_INPUT = 2**24  # elements; a GPU takes far longer for such a block than the host takes to queue the next
_MAX_QUEUED = 4  # large blocks that the host may be ahead of a GPU


class Interrupted(BaseException):
    """Unwinds a forward pass. It is no Exception, so that nothing takes it for a failure of a kernel or a batch."""


class Interrupt:
    """A flag that any thread may set, to stop the thread that is `listening` to it."""

    def __init__(self) -> None:
        self.is_set = False
        self.blocks = 0  # those that the thread has reached
        self.queued: deque[torch.cuda.Event] = deque()  # one for each large block that a GPU may not have reached


class _Thread(threading.local):
    interrupt: Interrupt | None = None


_thread = _Thread()


@contextmanager
def listening(interrupt: Interrupt | None) -> Iterator[None]:
    """Raise Interrupted at this thread's next block once `interrupt` is set. With None, every call runs to its end."""
    outer, _thread.interrupt = _thread.interrupt, interrupt
    try:
        yield
    finally:
        _thread.interrupt = outer


def make_interruptible(models: Iterable[Module], device: torch.device) -> None:
    """Have the blocks of these models listen. Call this last, after they have their offload hooks and are compiled."""
    eager = (model for model in models if model._compiled_call_impl is None)
    for block in {block for model in eager for block in _blocks(model, set(repeated_blocks(model)))}:
        weak = weakref.ref(block)  # or a closed engine's weights would stay until a garbage collection
        block._compiled_call_impl = functools.partial(_call, weak, block._compiled_call_impl, device.type == "cuda")


def _blocks(parent: Module, repeated: set[Module]) -> Iterator[Module]:
    """Yield the members of lists at any depth, other than single layers."""
    for child in parent.children():
        # Torch skips the hook that ends a block's offload for all but an Exception, so none may stop halfway.
        is_whole = child in repeated or child._compiled_call_impl or child._forward_hooks_always_called
        if is_whole or (isinstance(parent, ModuleList | Sequential) and child._modules):
            yield child
        if not is_whole:
            yield from _blocks(child, repeated)


def _call(
    block: Callable[[], Any], compiled: Callable[..., object] | None, on_gpu: bool, /, *args: object, **kwargs: object
) -> object:
    if not torch.compiler.is_compiling() and (interrupt := _thread.interrupt):
        interrupt.blocks += 1
        if on_gpu:
            _keep_pace(interrupt.queued, args, kwargs)
        if interrupt.is_set and not (on_gpu and torch.cuda.is_current_stream_capturing()):
            raise Interrupted
    return (compiled or block()._call_impl)(*args, **kwargs)


def _keep_pace(queued: deque[torch.cuda.Event], args: Args, kwargs: Kwargs) -> None:
    """Stay a few large blocks ahead of the GPU at most, since what has been queued there cannot be taken back."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor) and value.numel() >= _LARGE_INPUT:
            if not torch.cuda.is_current_stream_capturing():
                queued.append(torch.cuda.current_stream().record_event(torch.cuda.Event()))
                if len(queued) > _MAX_QUEUED:
                    queued.popleft().synchronize()
            return


# After a graph break, torch.compile would otherwise compile these frames anew for each block.
skip_code(_call.__code__)
skip_code(_keep_pace.__code__)

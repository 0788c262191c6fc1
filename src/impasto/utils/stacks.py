"""Reads the stacks of other threads while they run.

Before 3.13, CPython can release the GIL in the middle of reading a frame. If the frame's function returns just then,
the read goes on in freed memory and the process crashes. So read other threads' frames only through this module.
"""

import gc
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType

_LAST_READ = "<impasto: last read>"
_lock = threading.RLock()


def other_stacks() -> dict[int, list[FrameType]]:
    """Return the frames of each other thread, innermost first. Their `f_code` and `f_globals` are safe to read."""
    this = threading.get_ident()
    with _no_collections():
        return {
            thread: [frame for frame, _ in traceback.walk_stack(innermost)]
            for thread, innermost in sys._current_frames().items()
            if thread != this
        }


def locals_of(frame: FrameType) -> Mapping[str, object]:
    """Return the variables of a function that another thread is running."""
    with _no_collections():
        # Each read of `f_locals` overwrites the values of the last, and freeing a tensor releases the GIL. A copy
        # keeps those values alive until the read is over. It is stored in the frame, so that it ends with the call.
        stored = frame.f_locals
        variables = stored.copy()
        variables.pop(_LAST_READ, None)
        stored[_LAST_READ] = variables
        return variables


@contextmanager
def _no_collections() -> Iterator[None]:
    """Pause garbage collection, which Python 3.11 starts at any allocation, and whose finalizers release the GIL.

    A collection inside `sys._current_frames` can also deadlock (python/cpython#106883).
    """
    with _lock:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)  # unlike `gc.disable`, this holds if another thread calls `gc.enable`
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)

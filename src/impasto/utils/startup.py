"""Shortens the start of a process that imports torch, diffusers and transformers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_LARGE_IMPORT = 500  # modules; torch alone has about a thousand


@contextmanager
def fast_imports(*, freeze: bool = True) -> Iterator[None]:
    """Pause garbage collection during imports, which create about a million objects that never become garbage.

    With `freeze`, all that is alive after a large import is exempt from later collections, including those at exit.
    Use it only in Impasto's own processes, and put nothing but imports in the block: a frozen cycle is never freed.
    """
    was_enabled, modules_before = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if freeze and len(sys.modules) - modules_before > _LARGE_IMPORT:
            gc.freeze()
        if was_enabled:
            gc.enable()

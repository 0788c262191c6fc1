"""Controls glibc's malloc, which keeps freed memory for later use. With another C library, it is left alone."""

import ctypes
import gc
import platform

_M_ARENA_MAX = -8
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """Return freed memory to the system."""
    if _glibc:
        _glibc.malloc_trim(0)


def collect_and_trim() -> None:
    """Also free what is held only by cycles, as the traceback of a failed or cancelled job holds its request."""
    gc.collect()
    trim()


def use_one_arena() -> None:
    """Make threads that start from now on share the main heap, since `trim` does not shrink one of their own."""
    if _glibc:
        _glibc.mallopt(_M_ARENA_MAX, 1)

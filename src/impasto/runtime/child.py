"""A child process's side of the runtime: taking over its sockets, reporting errors, and exiting with its parent."""

import ctypes
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import msgspec

from impasto.runtime import ipc

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1


class Failure(msgspec.Struct, frozen=True):
    """An error in a child process, as plain data."""

    message: str
    is_request_error: bool = False
    field: str | None = None
    trace: str = ""


class Fatal(ipc.Message):
    """A child's report that it cannot go on. The parent then kills it."""

    failure: Failure
    while_loading: bool = False


def attach() -> list[socket.socket]:
    """Leave Ctrl-C and SIGTERM to the parent, and return the sockets in the arguments. The first leads to the parent.

    A terminal or a service manager signals every process, while the parent may want to finish its requests first.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited by every program that this one starts
        signal.siginterrupt(number, False)
    # A multiprocessing pool ends its forked workers with SIGTERM.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    sockets = [ipc.blocking(socket.socket(fileno=int(fd))) for fd in sys.argv[1:]]
    for sock in sockets:
        sock.set_inheritable(False)
    return sockets


def read_or_exit(sock: socket.socket, message_type: type[T]) -> T:
    """Return one of the parent's first messages, or exit if the parent has gone already."""
    try:
        return ipc.read(sock, message_type)[0]
    except EOFError:
        sys.exit()


def exit_after(name: str, loop: Callable[[], object], cleanup: Callable[[], object] | None = None) -> threading.Thread:
    """Run `loop` on a thread. When it returns or raises, run `cleanup` and end the process, whatever else is running.

    A child reads its channel this way from the start, so that it ends with its parent even while it loads a model.
    """

    def run() -> None:
        status = 1
        try:
            loop()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            try:
                if cleanup:
                    cleanup()
            finally:
                os._exit(status)

    return ipc.spawn(name, run)


def die_with_parent() -> None:
    """On Linux, have the kernel end this process a second after the parent's thread that started it has ended.

    `exit_after` cannot act while other code holds the GIL. So the parent's death sends signal 1, whose handler is C's
    `alarm`, which is thus called as `alarm(1)`. The second lets `exit_after` clean up if it can.
    """
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        libc.signal(signal.SIGHUP, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)


def kill_descendants() -> None:
    """Kill whatever this process has started. A process that leads its process group can use `killpg` instead."""
    import psutil

    for descendant in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            descendant.kill()


def encodable(text: object) -> str:
    """Return text that a message can carry. A path that is not UTF-8 has surrogates, which MessagePack refuses."""
    return str(text).encode(errors="replace").decode()

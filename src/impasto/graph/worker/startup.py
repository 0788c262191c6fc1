"""Setting up and ending a stage's process, whichever rank it is."""

import ctypes
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from msgspec.structs import replace

from impasto.errors import RequestError, one_line
from impasto.graph.spec import StageSpec
from impasto.runtime import ipc
from impasto.runtime.process import own_host

_PR_SET_PDEATHSIG = 1


def given_sockets() -> list[socket.socket]:
    """Those that the arguments name. What a stage starts does not inherit them."""
    sockets = [ipc.blocking(socket.socket(fileno=int(fd))) for fd in sys.argv[1:]]
    for sock in sockets:
        sock.set_inheritable(False)
    return sockets


def claim_gpu(stage: StageSpec, memory_fractions: dict[int, float]) -> None:
    if stage.gpu is None:
        return
    import torch

    if stage.gpu >= (count := torch.cuda.device_count()):
        cause = f"GPU {stage.gpu} is not available, as torch finds {count}"
        raise RequestError(f"{cause}; choose another, or drop it to use the CPU", f"stages.{stage.name}.gpu")
    try:
        torch.cuda.set_device(stage.gpu)
    except RuntimeError as error:
        cause = f"GPU {stage.gpu} cannot be used ({one_line(error)})"
        raise RequestError(f"{cause}; see `impasto info`, or drop it", f"stages.{stage.name}.gpu") from error
    if fraction := memory_fractions.get(stage.gpu):
        torch.cuda.set_per_process_memory_fraction(fraction, stage.gpu)


def on_this_host(stage: StageSpec) -> StageSpec:
    """Only the process itself knows which node a cluster gave it."""
    return replace(stage, relay=replace(stage.relay, host=own_host()))


def settle_in(import_path: list[str], workdir: str | None) -> None:
    sys.path[:] = dict.fromkeys([*import_path, *sys.path])
    if workdir and os.path.isdir(workdir):  # where a node shares it, relative paths mean what they do to the client
        os.chdir(workdir)


def end_with_children() -> NoReturn:
    """For a process that does not lead its process group."""
    try:
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
        sys.stdout.flush()
    finally:
        os._exit(1)


def _die_with_parent() -> None:
    """No thread can act while a stage holds the GIL. So the parent's death, as signal 1, calls C's `alarm(1)`."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        libc.signal(signal.SIGHUP, libc.alarm)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGHUP)


def set_signals() -> None:
    _die_with_parent()
    # A service manager signals every process. A stage is ended by its coordinator, which may want to drain first.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))  # for a stage's own pool

"""Compiling in a child process, so that the engine's thread goes on with its jobs.

A thread would not do: tracing patches torch for the whole process, and holds the GIL.
"""

import os
import signal
import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress

from impasto.runtime import ipc
from impasto.runtime.process import LocalProcess, cause_of

_WORKER = "impasto.compilation.background_main"


class CompileMsg(ipc.Message):
    """Asks the child for one graph."""

    example: bytes  # from `Example.dumps`
    globals: bytes  # a pickled `Globals`


class CompiledMsg(ipc.Message):
    """The child's answer: the result of `compile_graph`, or else why there is none."""

    graph: bytes | None = None
    failure: str = ""


class BackgroundCompiler:
    """Compiles one graph after another. The child process exists only while there is work. Any thread may use this."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[tuple[CompileMsg, Future[CompiledMsg]]] = deque()  # the first is being compiled
        self._process: LocalProcess | None = None
        self._is_closed = False

    @property
    def pending(self) -> int:
        return len(self._queue)

    def submit(self, message: CompileMsg) -> Future[CompiledMsg]:
        future: Future[CompiledMsg] = Future()
        with self._lock:
            self._queue.append((message, future))
            if len(self._queue) == 1:
                ipc.spawn("background-compiler", self._work)
        return future

    def close(self) -> None:
        """Kill the child and the compilers that it has started. Nothing more is compiled."""
        with self._lock:
            self._is_closed = True
            if self._process:
                _kill(self._process)

    def _work(self) -> None:
        while True:
            message, future = self._queue[0]
            future.set_result(self._compile(message))
            with self._lock:
                self._queue.popleft()
                if not self._queue:
                    process, self._process = self._process, None
                    break
        if process:
            _end(process)

    def _compile(self, message: CompileMsg) -> CompiledMsg:
        with self._lock:
            if self._is_closed:
                return CompiledMsg(failure="the engine was closed")
            try:
                process = self._process = self._process or _start_child()
            except OSError as error:
                return CompiledMsg(failure=f"the compiling process did not start ({error})")
        channel: ipc.Channel[CompiledMsg, CompileMsg] = ipc.Channel(process.sock, CompiledMsg)
        channel.send(message)
        try:
            return channel.receive()
        except EOFError:
            with self._lock:
                self._process = None
            return CompiledMsg(failure=f"the compiling process died ({cause_of(_end(process))})")


def _start_child() -> LocalProcess:
    # The child must find the model's classes, wherever this process found them.
    path = os.pathsep.join(filter(None, sys.path))
    return LocalProcess(_WORKER, None, {"PYTHONPATH": path, "TORCHINDUCTOR_COMPILE_THREADS": "1"})


def _kill(process: LocalProcess) -> None:
    process.kill()
    with suppress(ProcessLookupError, PermissionError):  # the child makes its process group as it starts
        os.killpg(process.pid, signal.SIGKILL)


def _end(process: LocalProcess) -> int:
    _kill(process)
    with process.sock:
        return process.wait()

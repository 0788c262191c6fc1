"""The child process of a `BackgroundCompiler`."""

import functools
import os
import pickle
import queue
import signal

from impasto.compilation.background import CompiledMsg, CompileMsg
from impasto.errors import one_line
from impasto.runtime import child, ipc
from impasto.utils.libraries import configure_libraries, fast_imports


def main() -> None:
    os.setpgid(0, 0)  # so that one signal reaches the C++ compiler too; a new session would undo the nice value
    os.nice(19)
    (sock,) = child.attach()
    channel: ipc.Channel[CompileMsg, CompiledMsg] = ipc.Channel(sock, CompileMsg)
    messages: queue.SimpleQueue[CompileMsg] = queue.SimpleQueue()
    child.exit_after("parent", lambda: channel.dispatch(messages.put), functools.partial(os.killpg, 0, signal.SIGKILL))
    configure_libraries()
    while True:
        message = messages.get()
        try:
            channel.send(CompiledMsg(_compile(message)))
        except Exception as error:
            channel.send(CompiledMsg(failure=child.encodable(one_line(error, 200))))


def _compile(message: CompileMsg) -> bytes:
    with fast_imports():
        from impasto.compilation.example import Example
        from impasto.compilation.graph import compile_graph, write_globals

        example = Example.loads(message.example)
    write_globals(pickle.loads(message.globals))
    with example.modes.applied():
        return compile_graph(example)


if __name__ == "__main__":
    main()

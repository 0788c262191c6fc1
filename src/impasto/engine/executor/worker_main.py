"""The process of a rank above 0. Its argument is CHANNEL_FD, and it ends when rank 0 does."""

import logging
import os
import queue
import signal
import socket
import sys
import warnings
from contextlib import suppress

from impasto.errors import one_line
from impasto.runtime import ipc
from impasto.utils import library_logs
from impasto.utils.temp_dir import remove_parents_folder


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # which reach the whole group, while rank 0 may want to finish
        signal.signal(number, signal.SIG_IGN)
    channel = ipc.blocking(socket.socket(fileno=int(sys.argv[1])))
    channel.set_inheritable(False)
    labels: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError):
            while True:
                labels.put(ipc.read(channel, bytes)[0])
        remove_parents_folder()
        os._exit(0)

    def say(kind: str, body: bytes) -> None:
        with suppress(OSError):
            ipc.write(channel, (kind, body))

    listener = ipc.spawn("orders", listen)
    # Rank 0 has said the same already.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    what = "could not load"
    try:
        from impasto.engine.executor.worker import DenoiserWorker

        library_logs.hush_progress_bars()
        follower, what = DenoiserWorker(labels, say), "failed"
        follower.obey()
    except BaseException as error:
        say(what, one_line(error).encode())
    listener.join()  # to end now would have another rank report its lost connection first


if __name__ == "__main__":
    main()

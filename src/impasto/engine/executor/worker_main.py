"""The entry point of an engine's rank above 0. Its argument is CHANNEL_FD, and it exits when rank 0 does."""

import logging
import queue
import warnings

from impasto.errors import one_line
from impasto.runtime import child, ipc
from impasto.runtime.rank_group import Pickled, WorkerChannel
from impasto.utils import libraries
from impasto.utils.libraries import fast_imports
from impasto.utils.temp_dir import remove_parents_folder


def main() -> None:
    (sock,) = child.attach()
    channel: WorkerChannel = ipc.Channel(sock, Pickled)
    commands: queue.SimpleQueue[Pickled] = queue.SimpleQueue()
    receiver = child.exit_after("commands", lambda: channel.dispatch(commands.put), remove_parents_folder)
    # Rank 0 gives the same warnings.
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    worker = None
    try:
        with fast_imports():
            from impasto.engine.executor.worker import DenoiserWorker

            libraries.disable_progress_bars()
        worker = DenoiserWorker(channel, commands)
        worker.run()
    except BaseException as error:
        channel.send(child.Fatal(child.Failure(one_line(error)), while_loading=worker is None))
    receiver.join()  # on an exit now, another rank could report its lost connection before this cause arrives


if __name__ == "__main__":
    main()

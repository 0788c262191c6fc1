"""The process that runs a contender of `impasto bench model`. Its argument is CHANNEL_FD."""

import json
import os
import queue
import warnings

from impasto.bench.contenders import Contender
from impasto.bench.messages import Admit, FromWorker, Load, ToWorker
from impasto.errors import ImpastoError, ImpastoWarning, RequestError, one_line
from impasto.runtime import child, ipc
from impasto.utils.libraries import configure_libraries, disable_progress_bars, fast_imports


def main() -> None:
    (sock,) = child.attach()
    channel: ipc.Channel[ToWorker, FromWorker] = ipc.Channel(sock, ToWorker)
    inbox: queue.SimpleQueue[ToWorker] = queue.SimpleQueue()
    child.exit_after("parent", lambda: channel.dispatch(inbox.put))
    configure_libraries()
    with fast_imports():
        from impasto.bench.runner import Runner

        disable_progress_bars()
    with warnings.catch_warnings(record=True) as caught:
        while True:
            message = inbox.get()
            try:
                if isinstance(message, Admit):
                    channel.send(Runner(Contender(message.name, json.loads(message.options))).prepare())
                elif isinstance(message, Load):
                    runner = Runner(Contender(message.name, json.loads(message.options)))
                    channel.send(runner.load(message.offload))
                else:
                    reply = runner.run(message.changes, os.fsdecode(message.file) if message.file else None)
                    ours = [each.message for each in caught if each.category is ImpastoWarning]
                    reply.warnings = [*map(child.encodable, [*ours, *reply.warnings])]
                    channel.send(reply)
            except Exception as error:
                channel.send(child.Fatal(_failure(error)))


def _failure(error: Exception) -> child.Failure:
    from impasto.models.devices import out_of_memory

    if isinstance(error, RequestError):
        return child.Failure(error.reason, is_request_error=True, field=error.field)
    kind = "out of memory" if out_of_memory(error) else type(error).__name__
    return child.Failure(child.encodable(error if isinstance(error, ImpastoError) else f"{kind}: {one_line(error)}"))


if __name__ == "__main__":
    main()

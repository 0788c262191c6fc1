"""A command's child process whose output is kept off the screen, and quoted if the process dies."""

import tempfile
from types import UnionType
from typing import Generic, Self

from impasto.errors import one_line
from impasto.runtime import ipc
from impasto.runtime.process import LocalProcess, cause_of


class LoggedProcess(Generic[ipc.Incoming, ipc.Outgoing]):
    """Runs `module` in `python`, or in this interpreter. Closing it kills the process and whatever that has started."""

    def __init__(self, module: str, python: str | None, incoming: type[ipc.Incoming] | UnionType) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = LocalProcess(module, python, {}, output=self._log.fileno(), new_session=True)
        self.channel: ipc.Channel[ipc.Incoming, ipc.Outgoing] = ipc.Channel(self._process.sock, incoming)

    def wait(self) -> int:
        return self._process.wait()

    def describe_ending(self) -> str:
        """Wait for the process to end, and say how it did, with the last line that it printed."""
        status = self.wait()
        ending = f"was killed ({cause_of(status)})" if status < 0 else f"exited with status {status}"
        self._log.seek(0)
        output, _, _ = self._log.read().decode(errors="replace").partition("Fatal Python error:")  # without the stacks
        last_line = output.strip().splitlines()[-1:]
        return ": ".join([f"the process {ending}", *map(one_line, last_line)])

    def close(self) -> None:
        if not self._log.closed:
            self._process.kill()
            self._process.wait()
            self._process.sock.close()
            self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

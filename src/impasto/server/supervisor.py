"""Keeping one worker process alive."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from impasto import interpreter
from impasto.cluster.child import cause_of
from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.server.errors import log
from impasto.server.options import KEY_VARIABLE
from impasto.server.protocol import FAILED, HEADER, Data, Message, frame, unframe

_LONGEST_PAUSE = 60  # seconds between attempts to load again


class Supervisor:
    def __init__(self, start: Data, python: str | None = None) -> None:
        """`start` names the service, and holds its settings."""
        self._start = start
        self._python = python
        self._writer: asyncio.StreamWriter | None = None
        self._process: asyncio.subprocess.Process | None = None
        self.description: Data | None = None  # from the last worker that became ready
        self.deaths = 0

    @property
    def ready(self) -> bool:
        return self._writer is not None

    def send(self, message: Message) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))

    def kill(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def run(
        self, on_ready: Callable[[], None], on_message: Callable[[Message], None], on_death: Callable[[int], None]
    ) -> None:
        """Raises if the first worker cannot load. After that there is always another attempt."""
        pause = 1
        while True:
            try:
                status = await self._life(on_ready, on_message)
            except (ImpastoError, OSError) as error:
                if self.description is None:
                    raise
                log.error("The worker did not start: %s. Trying again in %d s", error, pause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                pause = 1
                self.deaths += 1
                log.error("The worker died (%s). Starting another", cause_of(status))
                on_death(status)

    async def _life(self, on_ready: Callable[[], None], on_message: Callable[[Message], None]) -> int:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**22)
        try:
            with theirs:
                process = self._process = await _spawn(self._python, theirs.fileno())
        except BaseException:
            writer.close()
            raise
        ended = asyncio.ensure_future(process.wait())
        ended.add_done_callback(lambda _: _hang_up(ours))  # a child that it forked may still hold the other end
        try:
            writer.write(frame(Message("start", data=self._start)))
            if (first := await _receive(reader)) and first.kind != FAILED:
                self.description, self._writer = first.data, writer
                on_ready()
                while message := await _receive(reader):
                    on_message(message)
                    del message  # an idle server would hold the last output
        finally:
            self._writer = None
            writer.close()
            if not (await asyncio.wait([ended], timeout=2))[0]:
                self.kill()
            status = await ended
        if first is None:
            raise ModelError(f"the worker died while loading ({cause_of(status)}); check that the model fits in memory")
        if first.kind == FAILED:
            text, field = first.data["message"], first.data["field"]
            raise RequestError(text, field) if field else ModelError(text)
        return status


async def _spawn(python: str | None, channel: int) -> asyncio.subprocess.Process:
    environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
    command = interpreter.command(python, "impasto.server.worker", channel)
    return await asyncio.create_subprocess_exec(
        *command, pass_fds=[channel], stdin=asyncio.subprocess.DEVNULL, env=environment
    )


async def _receive(reader: asyncio.StreamReader) -> Message | None:
    try:
        (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
        return unframe(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


def _hang_up(channel: socket.socket) -> None:
    with suppress(OSError):
        channel.shutdown(socket.SHUT_RD)

"""Keeping one worker process alive."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from impasto.errors import ImpastoError, ModelError, RequestError
from impasto.runtime import ipc
from impasto.runtime.ipc import LENGTH, frame
from impasto.runtime.process import ProcessHandle, cause_of
from impasto.server.file_sync import FileGroup
from impasto.server.logs import log
from impasto.server.pool.rooms import Room, off_loop
from impasto.server.protocol import Data, FromWorker, LoadFailedMsg, ReadyMsg, StartMsg, ToWorker, decode_from_worker

_WORKER = "impasto.server.worker.main"
_LONGEST_PAUSE = 60  # seconds between attempts to load again
_WAIT_FOR_ROOM = 10  # seconds, after which nothing counts on the worker any more


@dataclass(frozen=True)
class Launch:
    start: StartMsg
    python: str | None
    env: Mapping[str, str]
    room: Room
    files: Sequence[FileGroup]


class Owner(Protocol):
    def on_ready(self) -> None: ...

    def on_message(self, message: FromWorker) -> None: ...

    def on_death(self, status: int) -> None: ...

    def on_change(self) -> None:
        """It has hung up, or is stranded."""


class Supervisor:
    def __init__(self, launch: Launch, name: str, owner: Owner) -> None:
        self._launch, self._name, self._owner = launch, name, owner
        self._writer: asyncio.StreamWriter | None = None
        self._child: ProcessHandle | None = None
        self.description: Data | None = None  # from the last worker that became ready
        self.deaths = 0
        self.stranded = False  # it has found no room, or has failed to load

    @property
    def ready(self) -> bool:
        return self._writer is not None

    def send(self, message: ToWorker) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(frame(message))

    def kill(self) -> None:
        if self._child:
            ipc.spawn("kill", self._child.kill)

    async def run(self, must_load: Callable[[], bool]) -> None:
        """Raises if a worker cannot load while it must. Otherwise there is always another attempt."""
        pause = 1
        while True:
            try:
                await self._life()
                pause = 1
            except (ImpastoError, OSError) as error:
                if self.description is None and must_load():
                    raise
                log.error("%s did not start: %s. Trying again in %d s", self._name.capitalize(), error, pause)
                self._strand()
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

    async def _life(self) -> None:
        patience = asyncio.get_running_loop().call_later(_WAIT_FOR_ROOM, self._lacks_room)
        try:
            async with self._launch.room() as place:
                patience.cancel()
                arguments = _WORKER, self._launch.python, self._launch.env
                status = await self._attend(await off_loop(place.start, *arguments, undo=lambda child: child.kill()))
                self.deaths += 1
                log.error("%s died (%s). Starting another", self._name.capitalize(), cause_of(status))
                self._owner.on_death(status)
        finally:
            patience.cancel()

    async def _attend(self, child: ProcessHandle) -> int:
        self._child, ended = child, off_loop(child.wait)
        # A socket of its own, as the child's is hung up from another thread, perhaps after this one is closed.
        reader, writer = await asyncio.open_connection(sock=child.channel.dup(), limit=2**22)
        try:
            with suppress(ConnectionError):
                await self._brief(writer)
            if isinstance(first := await _receive(reader), ReadyMsg):
                self.description, self._writer, self.stranded = first.description, writer, False
                self._owner.on_ready()
                while message := await _receive(reader):
                    self._owner.on_message(message)
                    del message  # an idle server would hold the last output
        finally:
            self._writer = None
            self._owner.on_change()
            writer.transport.abort()
            ipc.hang_up(child.channel)
            if not (await asyncio.wait([ended], timeout=2))[0]:
                self.kill()
            status = await ended
            self._child = None
            child.channel.close()
        if first is None and child.trouble:
            raise ImpastoError(f"the worker {child.trouble}")
        if first is None:
            raise ModelError(f"the worker died while loading ({cause_of(status)}); check that the model fits in memory")
        if isinstance(first, LoadFailedMsg):
            raise RequestError(first.message, first.field) if first.field else ModelError(first.message)
        return status

    async def _brief(self, writer: asyncio.StreamWriter) -> None:
        for group in self._launch.files:
            messages = group.messages()
            while message := await asyncio.to_thread(next, messages, None):
                writer.write(frame(message))
                await writer.drain()
        writer.write(frame(self._launch.start))

    def _lacks_room(self) -> None:
        log.warning("%s is waiting for room in the cluster", self._name.capitalize())
        self._strand()

    def _strand(self) -> None:
        self.stranded = True
        self._owner.on_change()


async def _receive(reader: asyncio.StreamReader) -> FromWorker | None:
    try:
        (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
        return decode_from_worker(await reader.readexactly(size))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None

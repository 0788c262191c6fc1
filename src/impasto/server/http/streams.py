"""Answering a client that waits on the line. When it leaves, its job stops."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from impasto.server.errors import explain
from impasto.server.logs import log
from impasto.server.protocol import Data, Emit, JobEvent, ProgressEvent

T = TypeVar("T")
_KEEP_ALIVE = 15  # seconds of silence, after which a proxy might hang up
_BACKLOG = 64  # events that a slow reader may be behind before its progress is thinned


async def attended(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, unless the client leaves first. The body must have been read."""
    task, gone = asyncio.ensure_future(work), asyncio.create_task(_departure(request))
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class EventStream(StreamingResponse, Generic[T]):
    """A job's events as server-sent events. `each` translates those on the way, and `last` the job's result."""

    _filler = b": waiting\n\n"

    def __init__(
        self,
        work: Callable[[Emit], Coroutine[Any, Any, T]],
        each: Callable[[JobEvent], Data | None],
        last: Callable[[T], Iterable[Data]],
        media_type: str = "text/event-stream",
    ) -> None:
        self._events: deque[JobEvent] = deque()
        self._news = asyncio.Event()
        self._each, self._last = each, last
        self._task = asyncio.create_task(work(self._hear))
        self._task.add_done_callback(self._ended)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(self._chunks(), media_type=media_type, headers=headers)

    async def opened(self, request: Request) -> "EventStream[T]":
        """Wait until the job is accepted, so that a refusal still has its HTTP status."""
        try:
            await attended(request, self._news.wait())
        except BaseException:
            self._task.cancel()
            raise
        if not self._events:
            self._task.result()
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await attended(Request(scope, receive), self.stream_response(send))
        finally:
            self._task.cancel()

    def _hear(self, event: JobEvent) -> None:
        behind = len(self._events) > _BACKLOG
        if behind and isinstance(event, ProgressEvent) and isinstance(self._events[-1], ProgressEvent):
            self._events.pop()
        self._events.append(event)
        self._news.set()

    def _ended(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log the failure of a job whose client has left
        self._news.set()

    async def _chunks(self) -> AsyncIterator[bytes]:
        while self._events or not self._task.done():
            if not self._events:
                self._news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_KEEP_ALIVE):
                        await self._news.wait()
                if not self._news.is_set():
                    yield self._filler
            elif event := self._each(self._events.popleft()):
                yield self._encode(event)
        if error := self._task.exception():
            yield self._encode({"type": "error", "error": explain(error).body()})
        else:
            for event in self._last(self._task.result()):
                yield self._encode(event)

    def _encode(self, event: Data) -> bytes:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


class ChatStream(EventStream[T]):
    """A chat's events have no names, and a mark follows the last."""

    async def _chunks(self) -> AsyncIterator[bytes]:
        async for chunk in super()._chunks():
            yield chunk
        yield b"data: [DONE]\n\n"

    def _encode(self, event: Data) -> bytes:
        return f"data: {json.dumps(event)}\n\n".encode()


class AudioStream(EventStream[T]):
    """The bare bytes of an audio file. A failure can only be told by breaking the connection before the body's end."""

    _filler = b""

    def _encode(self, event: Data) -> bytes:
        if "error" in event:
            log.warning("A stream of audio was cut short: %s", event["error"]["message"])
            raise ClientDisconnect
        sound: bytes = event.get("audio", b"")
        return sound

"""Replies to a client that stays connected while its job runs. If the client disconnects, the job is cancelled."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from impasto.server.errors import ApiError, explain
from impasto.server.http.connections import CONNECTION, Connection
from impasto.server.logs import log
from impasto.server.protocol import Data, Emit, JobEvent, JsonChunk, ProgressEvent, TextChunk, payload_size

T = TypeVar("T")
_KEEP_ALIVE = 15  # seconds of silence, after which a proxy might hang up
_BACKLOG = 64  # events that a slow client may fall behind before its progress events are merged
_STREAM_SHARE = 16  # a stream of text or JSON may fall behind by this fraction of --max-unsent-mb


async def unless_disconnected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, or cancel it if the client disconnects first. The body must have been read."""
    task, gone = asyncio.ensure_future(work), asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        gone.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


class EventStream(StreamingResponse, Generic[T]):
    """A job's events as server-sent events. `on_event` translates each one, and `on_result` the job's result.

    A job never waits for its client, as that would hold up the others in its batch or its stages. Audio and previews
    are limited by the request, and other chunks end the job if too many are unread.
    """

    _keep_alive = b": waiting\n\n"
    _connection: Connection

    def __init__(
        self,
        work: Callable[[Emit], Coroutine[object, object, T]],
        on_event: Callable[[JobEvent], Data | None],
        on_result: Callable[[T], Iterable[Data]],
        media_type: str = "text/event-stream",
    ) -> None:
        self._events: deque[JobEvent] = deque()
        self._text_bytes = 0  # of the text and JSON in `_events`
        self._overflow: ApiError | None = None
        self._wakeup = asyncio.Event()
        self._translate_event, self._translate_result = on_event, on_result
        self._task = asyncio.create_task(work(self._on_event))
        self._task.add_done_callback(self._on_done)
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(self._chunks(), media_type=media_type, headers=headers)

    async def opened(self, request: Request) -> "EventStream[T]":
        """Wait until the job is accepted, so that a refusal still has its HTTP status."""
        self._connection = request.scope[CONNECTION]
        try:
            await unless_disconnected(request, self._wakeup.wait())
        except BaseException:
            self._task.cancel()
            raise
        if not (self._events or self._overflow):
            self._task.result()
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(Request(scope, receive), self.stream_response(send))
        finally:
            self._task.cancel()
            self._discard_events()

    def _on_event(self, event: JobEvent) -> None:
        most = self._connection.peers.options.unsent_bytes / _STREAM_SHARE
        if self._text_bytes > most:
            message = f"the client fell {most / 2**20:g} MB behind the stream; read it faster"
            self._overflow = ApiError(429, "slow_reader", message, retry_after=1)
            self._connection.peers.dropped["unsent"] += 1
            self._task.cancel()
            self._discard_events()
        if self._overflow:
            return
        behind = len(self._events) > _BACKLOG
        if behind and isinstance(event, ProgressEvent) and isinstance(self._events[-1], ProgressEvent):
            self._count(self._events.pop(), -1)
        self._events.append(event)
        self._count(event, 1)
        self._wakeup.set()

    def _count(self, event: JobEvent, sign: int) -> None:
        self._connection.backlog += (size := sign * payload_size(event))
        self._text_bytes += size if isinstance(event, TextChunk | JsonChunk) else 0

    def _next_event(self) -> JobEvent:
        self._count(event := self._events.popleft(), -1)
        return event

    def _discard_events(self) -> None:
        self._events.clear()
        self._connection.backlog = self._text_bytes = 0

    def _on_done(self, task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log the failure of a job whose client has left
        self._wakeup.set()

    async def _chunks(self) -> AsyncIterator[bytes]:
        while self._events or not self._task.done():
            if not self._events:
                self._wakeup.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_KEEP_ALIVE):
                        await self._wakeup.wait()
                if not self._wakeup.is_set():
                    yield self._keep_alive
            elif event := self._translate_event(self._next_event()):
                yield self._encode(event)
        if error := self._overflow or self._task.exception():
            yield self._encode({"type": "error", "error": explain(error).body()})
        else:
            for event in self._translate_result(self._task.result()):
                yield self._encode(event)

    def _encode(self, event: Data) -> bytes:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


class ChatStream(EventStream[T]):
    """Server-sent events in the format of OpenAI's chat: they have no names, and [DONE] follows the last."""

    async def _chunks(self) -> AsyncIterator[bytes]:
        async for chunk in super()._chunks():
            yield chunk
        yield b"data: [DONE]\n\n"

    def _encode(self, event: Data) -> bytes:
        return f"data: {json.dumps(event)}\n\n".encode()


class AudioStream(EventStream[T]):
    """The raw bytes of an audio file. A failure can only be signalled by closing the connection early."""

    _keep_alive = b""

    def _encode(self, event: Data) -> bytes:
        if "error" in event:
            log.warning("A stream of audio was cut short: %s", event["error"]["message"])
            raise ClientDisconnect
        audio: bytes = event.get("audio", b"")
        return audio

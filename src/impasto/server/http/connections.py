"""One client's connection, and the time that the client may take to send and to read."""

import asyncio
import fcntl
import sys
import termios
import time
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from typing import Any, cast

import msgspec
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from impasto.server.errors import ApiError
from impasto.server.http.connection_limits import Connections
from impasto.server.http.upgrades import NoUpgradeProtocol
from impasto.server.logs import log
from impasto.server.protocol import Data, Failed
from impasto.server.upload_budget import too_slow

# Keys of a request's scope. The refusals are a list, which the copies that middleware makes of the scope share.
CONNECTION, REFUSALS = "impasto.connection", "impasto.refusals"
_MIN_RATE = 8192  # bytes a second, below which a client falls behind
_MAX_HEAD = 2**16
_MAX_PIPELINED = 16


class Connection(NoUpgradeProtocol):
    """Uvicorn's HTTP connection, with deadlines for receiving and sending.

    `heard_at` says how far the client has kept up. Each byte that it sends of a body, or reads of a reply, moves it on
    as `_MIN_RATE` would, but never past the present. So it falls behind when the client stalls or trickles, and a fast
    start earns no time for later.
    """

    def __init__(self, *args: Any, peers: Connections, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heard_at = time.monotonic()
        self.backlog = 0  # bytes of a stream's events that wait to be written
        self.peers, self._options = peers, peers.options
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._refusals: list[Failed] = []  # of the latest request
        self._in_request = self._in_body = self._used = False
        self._keep_alive = True
        self._head_size = self._body_size = self._unread = 0
        self._read_at = 0.0
        self._receive_timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None

    @property
    def awaits_client(self) -> bool:
        """Whether the server has nothing to do for this connection until the client sends more."""
        return len(self._unanswered) <= self._in_body and self not in self.peers.sending

    @property
    def unsent(self) -> int:
        return self.transport.get_write_buffer_size() + self.backlog

    @property
    def unread_for(self) -> float:
        return time.monotonic() - self._read_at

    def refuse(self, error: ApiError) -> None:
        """End the request whose body is arriving. The guard raises `error`, and the rest of the body is discarded."""
        # Not the exception itself, whose traceback would keep the body for as long as the connection.
        self._refusals.append(error.to_event())
        self.cycle.message_event.set()

    def drop(self, reason: str, error: ApiError | None = None) -> None:
        """Close at once, which cancels the request's work. A client that waits for a reply is sent `error` first."""
        answered = self._in_body and self.cycle.response_started
        if error and (self._in_request or not self._used) and not answered:
            self._write_error(error)
        if self in self.peers.sending:
            log.warning("Dropped a client that had not read for %.0f s (%s)", self.unread_for, reason)
        self.peers.dropped[reason] += 1
        self._abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that `pause_writing` reports even a few unsent bytes
        self._expect()
        self.peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._forget()
        while self._unanswered:  # uvicorn tells only the last of several pipelined requests
            cycle = self._unanswered.pop()
            cycle.disconnected = True
            cycle.message_event.set()

    def data_received(self, data: bytes) -> None:
        if not self._in_request:
            self._in_request = True
            self._expect()
        self._head_size += len(data)
        super().data_received(data)
        if self._head_size > _MAX_HEAD and not self._unanswered:
            message = f"the headers are over the limit of {_MAX_HEAD // 1024} kB; send less"
            self._write_error(ApiError(431, "headers_too_large", message))
        if self._head_size > _MAX_HEAD or len(self._unanswered) > _MAX_PIPELINED:
            self._abort()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._refusals = []
        cast(Data, self.scope).update({CONNECTION: self, REFUSALS: self._refusals})
        self._unanswered.append(self.cycle)
        self._in_request = self._in_body = self._used = True
        self._head_size = self._body_size = 0
        self.heard_at = time.monotonic()
        # Closing while a body still arrives would reset the connection, and the client would never see its refusal.
        self._keep_alive, self.cycle.keep_alive = self.cycle.keep_alive, True

    def on_body(self, body: bytes) -> None:
        self._head_size = 0
        self._body_size += len(body)
        if self._body_size <= 2 * self._options.body_bytes:  # a refused body is not discarded for ever
            self._advance(len(body))
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._in_request = self._in_body = False
        self._head_size = 0
        self.cycle.keep_alive &= self._keep_alive
        if not self.cycle.response_complete:
            if refusal := self.peers.refusal():
                self.refuse(refusal)
        elif not self.cycle.keep_alive:
            self.transport.close()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._unanswered:
            self._unanswered.popleft()
        self._expect()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.peers.sending.add(self)
        self.heard_at = self._read_at = time.monotonic()
        self._unread = self._count_unread()
        self._send_timer = self._send_timer or self.loop.call_later(self._send_poll, self._check_sending)

    def resume_writing(self) -> None:
        super().resume_writing()
        self.peers.sending.discard(self)
        self._expect()

    def timeout_keep_alive_handler(self) -> None:
        if self.awaits_client:  # a client that still reads its reply is not idle
            super().timeout_keep_alive_handler()

    @property
    def _send_poll(self) -> float:
        return min(1, self._options.send_timeout / 4)

    def _advance(self, size: int) -> None:
        self.heard_at = min(time.monotonic(), self.heard_at + size / _MIN_RATE)

    def _expect(self) -> None:
        """Start the time that the client has for what it must send next."""
        self.heard_at = time.monotonic()
        if self._receive_timer is None and not self.transport.is_closing():
            self._wake_in(self._options.receive_timeout)

    def _wake_in(self, seconds: float) -> None:
        self._receive_timer = self.loop.call_later(min(seconds, self._options.receive_timeout), self._check_receiving)

    def _check_receiving(self) -> None:
        self._receive_timer, timeout = None, self._options.receive_timeout
        if not self.awaits_client:
            return
        idle = self._used and not self._in_request
        if (left := self.heard_at + (self.timeout_keep_alive if idle else timeout) - time.monotonic()) > 0:
            self._wake_in(left)
        elif idle:
            self._abort()
        elif self._unanswered and not self._refusals:
            self.peers.dropped["receive_timeout"] += 1
            self.refuse(too_slow(f"fell {timeout:g} s behind {_MIN_RATE // 1024} kB a second"))
            self._expect()
        else:
            self.drop("receive_timeout", too_slow(f"took over {timeout:g} s") if self._in_request else None)

    def _check_sending(self) -> None:
        self._send_timer = None
        if self not in self.peers.sending:
            return
        if (unread := self._count_unread()) < self._unread:
            self._read_at = time.monotonic()
            self._advance(self._unread - unread)
        self._unread = unread
        if self.unread_for > self._options.send_timeout:
            self.drop("send_timeout")
        else:
            self._send_timer = self.loop.call_later(self._send_poll, self._check_sending)
            self.peers.trim()

    def _count_unread(self) -> int:
        """Include the kernel's buffer where it can be read: a slow reader may take minutes to make room in that."""
        unread = self.transport.get_write_buffer_size()
        with suppress(OSError, ValueError):
            queued = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            unread += int.from_bytes(queued, sys.byteorder)
        return unread

    def _write_error(self, error: ApiError) -> None:
        self.transport.write(_raw_reply(error, self._cors_headers()))

    def _cors_headers(self) -> dict[str, str]:
        """Return what the CORS middleware would add, if the request's Origin has arrived."""
        origin, allowed = dict(self.headers or ()).get(b"origin", b"").decode("latin-1"), self._options.allowed_origins
        if not origin or not (origin in allowed or "*" in allowed):
            return {}
        readers = "*" if "*" in allowed else origin
        return {"Access-Control-Allow-Origin": readers, "Access-Control-Expose-Headers": "*", "Vary": "Origin"}

    def _abort(self) -> None:
        self._forget()
        self.transport.abort()

    def _forget(self) -> None:
        self.peers.open.discard(self)
        self.peers.sending.discard(self)
        for timer in filter(None, (self._receive_timer, self._send_timer)):
            timer.cancel()


def _raw_reply(error: ApiError, cors: dict[str, str]) -> bytes:
    body = msgspec.json.encode({"error": error.body()})
    framing = {"Content-Type": "application/json", "Content-Length": str(len(body)), "Connection": "close"}
    headers = error.headers() | cors | framing
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body

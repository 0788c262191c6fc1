"""Bounds the number of connections, and the replies that their clients have not read."""

import resource
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from impasto.errors import RequestError
from impasto.server.errors import ApiError
from impasto.server.options import ServeOptions

if TYPE_CHECKING:
    from impasto.server.http.connections import Connection

ACCEPTS_AT_ONCE = 8  # these hold descriptors for a few turns of the loop, before they can be counted
_LAGGING = 5.0  # seconds behind, after which a reader gives way if connections are short
_USUAL_LIMIT = 4096
_RESERVED, _RESERVED_PER_REPLICA = 64 + 4 * ACCEPTS_AT_ONCE, 6  # descriptors


def connection_limit(options: ServeOptions, models: Sequence[ServeOptions]) -> int:
    """Return --max-connections, or its default. Each may hold a second descriptor, for a download or a fetch."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    files = sys.maxsize if files == resource.RLIM_INFINITY else files
    replicas, jobs = sum(model.replicas[1] for model in models), sum(model.max_queue_size for model in models)
    most = max(8, (files - _RESERVED - _RESERVED_PER_REPLICA * replicas) // 2)
    if (options.max_connections or 0) > most:
        cause = f"is over the {most} that the limit of {files} open files allows"
        raise RequestError(f"{cause}; lower it, or raise ulimit -n", "max_connections")
    return options.max_connections or min(most, max(_USUAL_LIMIT, 2 * jobs))


class Connections:
    """All the open connections. When there are too many, or they hold too much, it chooses which to close."""

    def __init__(self, options: ServeOptions, models: Sequence[ServeOptions]) -> None:
        self.options, self.limit = options, connection_limit(options, models)
        self.open: set[Connection] = set()
        self.sending: set[Connection] = set()  # those whose client has yet to take what was written
        self.dropped = dict.fromkeys(("limit", "receive_timeout", "send_timeout", "unsent"), 0)
        self._next_trim = 0.0

    @property
    def unsent(self) -> int:
        return sum(each.unsent for each in self.sending)

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        if len(self.open) > self.limit:
            idlest = min((each for each in self.open if each.awaits_client), key=lambda each: each.heard_at)
            if idlest is not connection or not self._drop_lagging_reader():
                idlest.drop("limit", self._too_many())

    def refusal(self) -> ApiError | None:
        """Refuse a request if seven eighths of the connections are busy, so that /health always finds one."""
        most = self.limit - max(2, self.limit // 8)
        if len(self.open) <= most or sum(not each.awaits_client for each in self.open) <= most:
            return None
        return None if self._drop_lagging_reader() else self._too_many()

    def trim(self) -> None:
        """Drop the readers that hold the most for the longest, until the rest fit in --max-unsent-mb or one is left."""
        if (now := time.monotonic()) < self._next_trim:
            return
        self._next_trim, excess = now + 0.1, self.unsent - self.options.unsent_bytes
        if excess > 0:
            readers = sorted(self.sending, key=lambda each: each.unsent * (1 + each.unread_for))
            while excess > 0 and len(readers) > 1:
                excess -= readers[-1].unsent
                readers.pop().drop("unsent")

    def _drop_lagging_reader(self) -> bool:
        """Make room if a reader has stalled or trickles. A few bytes now and then would evade --send-timeout."""
        slowest = min(self.sending, key=lambda each: each.heard_at, default=None)
        if slowest is None or slowest.heard_at > time.monotonic() - _LAGGING:
            return False
        slowest.drop("limit")
        return True

    def _too_many(self) -> ApiError:
        message = f"the server is at its limit of {self.limit} connections; try again shortly"
        return ApiError(503, "too_many_connections", message, retry_after=1)

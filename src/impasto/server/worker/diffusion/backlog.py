"""Bounds the memory that the decoded inputs of unfinished jobs hold."""

import threading


class Backlog:
    """Counts decoded bytes by job. A job's videos stay encoded for as long as the other jobs hold too many."""

    def __init__(self, max_bytes: float) -> None:
        self._max_bytes = max_bytes
        self._held: dict[str, int] = {}
        self._changed = threading.Condition()

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: sum(self._held.values()) < self._max_bytes)

    def hold(self, id: str, size: int) -> None:
        with self._changed:
            self._held[id] = size

    def release(self, id: str) -> None:
        with self._changed:
            del self._held[id]
            self._changed.notify_all()

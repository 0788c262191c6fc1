"""The outbox in jobs.sqlite: the webhooks of ended jobs that are still to be delivered."""

import sqlite3

import httpx
import msgspec

from impasto.server.jobs.record import Record, Webhook


class Delivery(msgspec.Struct, frozen=True):
    """All that is needed to send a job's webhook, even once the job is gone. Its encoded field names are stored."""

    job: str
    owner: str
    event_type: str
    ended_at: float
    webhook: Webhook
    due_at: float  # the time of the next attempt

    @classmethod
    def of(cls, record: Record) -> "Delivery":
        assert record.webhook and record.ended_at is not None
        event_type = f"{record.task}.{'failed' if record.error else 'completed'}"
        return cls(record.id, record.owner, event_type, record.ended_at, record.webhook, record.ended_at)

    @property
    def host(self) -> str:
        """The part of the URL that may be logged, as the rest may hold a token."""
        return httpx.URL(self.webhook.url).netloc.decode()  # the parser that accepted it; urlsplit refuses more

    @property
    def receiver(self) -> str:
        """Names the deliveries that wait for each other: those of one key to one host."""
        return f"{self.host} {self.owner}"


class Outbox:
    """The table of deliveries. Its methods run inside the store's transactions."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def put(self, delivery: Delivery) -> None:
        """Add or replace a pending delivery, or remove one that has ended."""
        if delivery.webhook.status == "pending":
            row = (delivery.job, delivery.receiver, delivery.due_at, msgspec.msgpack.encode(delivery))
            self._db.execute("INSERT OR REPLACE INTO outbox VALUES (?, ?, ?, ?)", row)
        else:
            self._db.execute("DELETE FROM outbox WHERE job = ?", (delivery.job,))

    def earliest(self, each: int) -> tuple[list[Delivery], int]:
        """Return the `each` deliveries to every receiver that are due first, and the number of all deliveries."""
        counts = dict(self._db.execute("SELECT receiver, count(*) FROM outbox GROUP BY receiver"))
        query = "SELECT delivery FROM outbox WHERE receiver = ? ORDER BY due_at LIMIT ?"
        rows = [row for receiver in counts for row in self._db.execute(query, (receiver, each))]
        return [msgspec.msgpack.decode(encoded, type=Delivery) for (encoded,) in rows], sum(counts.values())

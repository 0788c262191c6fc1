"""The record of a job, as the store keeps it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from impasto.server.pool.suspicion import Suspicion
from impasto.server.protocol import Data, Outcome

ID = re.compile(r"[a-z]+_[0-9a-f]{32}")


class SavedRequest(msgspec.Struct, frozen=True):
    """The body that repeats a job. Its files are not kept, and `files` names the fields that held them."""

    fields: Data
    files: list[str]


class Webhook(msgspec.Struct, frozen=True):
    """Where a job's end is announced, and how far that has got."""

    url: str
    status: Literal["pending", "delivered", "failed"] = "pending"
    attempts: int = 0
    last_error: str | None = None


class Record(Suspicion, kw_only=True):
    """The stored state of one job. Its encoded field names are part of the database schema."""

    id: str
    model: str
    owner: str = ""  # the name of the API key that made it; empty for a key without a name, or for none
    created_at: float
    listed: bool = False  # true for an asynchronous job, false for the kept reply to a synchronous request
    key: str | None = None  # the Idempotency-Key, and the digest of the request that came with it
    digest: str | None = None
    facts: Data = msgspec.field(default_factory=dict)  # the prompt, and what admission knew of the outputs
    ended_at: float | None = None
    recovered_at: float | None = None  # when it was read back from its files, from which its retention counts
    outcome: Outcome | None = None  # stored without its bytes, which are in files
    error: Data | None = None
    request: SavedRequest | None = None  # of an asynchronous job, unless it is from format 1
    webhook: Webhook | None = None

    @property
    def task(self) -> str:
        return self.id.partition("_")[0]


@dataclass(frozen=True)
class JobFilter:
    """Selects the jobs of a list. None matches any value."""

    task: str
    models: Sequence[str] | None = None  # a model's names, since one that was renamed has jobs under its old one
    owner: str | None = None


def without_bytes(record: Record) -> Record:
    if record.outcome is None:
        return record
    outputs = [replace(output, data=b"", thumbnail=b"") for output in record.outcome.outputs]
    return replace(record, outcome=replace(record.outcome, outputs=outputs))

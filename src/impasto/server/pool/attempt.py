"""One attempt at a job, and the ways in which it ends."""

import asyncio
import signal
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from impasto.runtime.process import cause_of
from impasto.server.errors import ApiError
from impasto.server.protocol import Emit, JobSpec, Outcome

T = TypeVar("T")
ISOLATED = 2  # a job that was there at this many deaths runs with nothing beside it
_RETRY_AFTER = 5


class WorkerDiedError(ApiError):
    def __init__(self, status: int, alone: bool, who: str = "the worker", replica: int = 0) -> None:
        self.alone, self.replica = alone, replica
        self.crashed = status != -signal.SIGKILL  # a kill may have come from anyone
        self.guilty = alone and self.crashed
        cure = "change the request" if self.guilty else "send the request again"
        message = f"{who} died ({cause_of(status)}) and is being restarted; {cure}"
        super().__init__(
            500 if self.guilty else 503, "worker_died", message, retry_after=None if self.guilty else _RETRY_AFTER
        )


@dataclass(eq=False)
class Attempt:
    order: JobSpec
    listener: Emit | None = None
    stored: bool = False  # nobody waits on the line, so it can wait for a worker
    deaths: int = 0  # of workers that had it; with any, it is a suspect
    last_death: WorkerDiedError | None = None  # unless that was the whole server's
    on_sent: Callable[[], None] = lambda: None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    answer: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)


def settle(answer: asyncio.Future[T], result: T | ApiError) -> None:
    if answer.done():
        return
    if isinstance(result, ApiError):
        answer.set_exception(result)
    else:
        answer.set_result(result)


def unavailable(state: str) -> ApiError:
    if state == "asleep":
        return ApiError(503, state, "the server is asleep; POST /wake_up first")
    return ApiError(503, state, f"the server is {state}; try again shortly", retry_after=_RETRY_AFTER)

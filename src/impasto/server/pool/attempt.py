"""One attempt at running a job on a replica, and the errors that end an attempt."""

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
_RETRY_AFTER = 5  # seconds


class WorkerDiedError(ApiError):
    """The process that had a job died. The job is at fault (500) only if it ran `alone` and the process crashed."""

    def __init__(self, status: int, alone: bool, who: str = "the worker", replica: int = 0) -> None:
        self.alone, self.replica = alone, replica
        self.crashed = status != -signal.SIGKILL  # anyone may have sent a kill
        cause = f"{who} died ({cause_of(status)}) and is being restarted"
        if alone and self.crashed:
            super().__init__(500, "worker_died", f"{cause}; change the request")
        else:
            super().__init__(503, "worker_died", f"{cause}; send the request again", retry_after=_RETRY_AFTER)


@dataclass(eq=False)
class Attempt:
    """One try at a job. If its worker dies, `JobManager` makes a new attempt with `deaths` increased."""

    spec: JobSpec
    listener: Emit | None = None
    stored: bool = False  # no client is connected, so the job may wait for a worker as long as it takes
    deaths: int = 0  # workers that died while they had this job
    last_death: WorkerDiedError | None = None  # None also if the whole server died
    on_sent: Callable[[], None] = lambda: None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    future: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)


def settle(future: asyncio.Future[T], result: T | ApiError) -> None:
    """Give a future its result or its error, unless it is done already."""
    if future.done():
        return
    if isinstance(result, ApiError):
        future.set_exception(result)
    else:
        future.set_result(result)


def unavailable(state: str) -> ApiError:
    """Return the 503 for a server that is in this `ReplicaPool.state`."""
    if state == "asleep":
        return ApiError(503, state, "the server is asleep; POST /wake_up first")
    return ApiError(503, state, f"the server is {state}; try again shortly", retry_after=_RETRY_AFTER)

"""Waits for all the processes of a removed replica to end, since each holds its device's memory until then."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from impasto.runtime.process import EXIT_GRACE_SECONDS

_POLL_SECONDS = 0.01


def descendants_of(pid: int | None) -> list[psutil.Process]:
    """Return a local worker's other ranks or stages. Call this while it lives, as they then get another parent."""
    with suppress(psutil.Error, OSError):
        if pid is not None:
            return psutil.Process(pid).children(recursive=True)
    return []


async def wait_for_exits(tasks: Collection[asyncio.Task[None]], descendants: Collection[psutil.Process]) -> None:
    """Wait for the tasks that stop a worker, and then for its descendants. One that lingers is killed."""
    await asyncio.wait(tasks)
    deadline = time.monotonic() + EXIT_GRACE_SECONDS
    for process in descendants:
        with suppress(psutil.Error, OSError):
            while _holds_memory(process):
                if time.monotonic() > deadline:
                    process.kill()
                await asyncio.sleep(_POLL_SECONDS)


def _holds_memory(process: psutil.Process) -> bool:
    """Linux shows a process as a zombie once its first thread has ended, but frees its memory after the last."""
    return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)

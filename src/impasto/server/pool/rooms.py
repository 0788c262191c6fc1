"""Where a worker runs: on this machine, or in a placement group of a Ray cluster."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from impasto.errors import ImpastoError, one_line
from impasto.runtime import ipc
from impasto.runtime.process import Launcher, LocalLauncher

if TYPE_CHECKING:
    from impasto.runtime.ray.placement import Cluster

T = TypeVar("T")
Room = Callable[[], AbstractAsyncContextManager[Launcher]]  # waits for a place, and holds it for one worker's life


@asynccontextmanager
async def here() -> AsyncIterator[Launcher]:
    yield LocalLauncher()


@asynccontextmanager
async def on_ray(cluster: "Cluster", ranks: int, cpus: float, gpus: float) -> AsyncIterator[Launcher]:
    """Each life has a new group, so that nothing of the last one is left in it and Ray may choose other nodes."""
    try:
        group = await off_loop(cluster.reserve, ranks, cpus, gpus, undo=lambda group: group.release())
    except Exception as error:
        raise ImpastoError(f"Ray took no request for room ({one_line(error)})") from error
    try:
        if not await off_loop(group.wait):
            raise ImpastoError("Ray withdrew its placement group")
        yield group.places[0]
    finally:
        await off_loop(group.release)


def off_loop(call: Callable[..., T], *arguments: Any, undo: Callable[[T], object] | None = None) -> asyncio.Future[T]:
    """On a thread of its own: these calls may block for a worker's life, and would use up a pool or delay the exit.

    `undo` is given a result that nobody waits for any more.
    """
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call(*arguments))
        except BaseException as error:
            result.set_exception(error)

    def after(waited: asyncio.Future[T]) -> None:
        if undo and waited.cancelled():
            result.add_done_callback(lambda _: result.exception() or ipc.spawn("undo", undo, result.result()))

    result.set_running_or_notify_cancel()
    ipc.spawn("supervise", run)
    waited = asyncio.wrap_future(result)
    waited.add_done_callback(after)
    return waited

"""Waits out a shortage of disk or descriptors, or a failed state folder, on behalf of a stored job."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from impasto.errors import ImpastoError
from impasto.server.errors import StorageError, is_shortage
from impasto.server.logs import log

T = TypeVar("T")

_FIRST_DELAY = 0.25  # seconds
_MAX_RUNS = 64  # about an hour, after which the job itself may be what takes too much


async def until_stored(id: str, save: Callable[[], Awaitable[None]]) -> None:
    """Call `save` until it works. The job keeps its place in the queue meanwhile, which bounds what is held."""
    await _retry(id, save, lambda error, _: isinstance(error, StorageError), max_delay=10)


async def waited_for_folder(id: str, confirm: Callable[[], Awaitable[None]]) -> bool:
    """If the state folder has failed, as `confirm` tells by raising, wait until it is back and return True."""
    try:
        await confirm()
    except StorageError:
        await until_stored(id, confirm)
        return True
    return False


async def despite_shortages(id: str, run: Callable[[], Awaitable[T]]) -> T:
    """Run a job again while its worker lacks disk or descriptors."""
    return await _retry(id, run, lambda error, tries: is_shortage(error) and tries < _MAX_RUNS, max_delay=60)


async def _retry(
    id: str, call: Callable[[], Awaitable[T]], again: Callable[[Exception, int], bool], max_delay: float
) -> T:
    delay = _FIRST_DELAY
    for tries in itertools.count(1):
        try:
            result = await call()
            break
        except ImpastoError as error:
            if not again(error, tries):
                raise
            if tries.bit_count() == 1:  # ever more rarely, as the log may be on the same disk
                log.warning("%s is delayed (try %d): %s", id, tries, error)
        await asyncio.sleep(delay)
        delay = min(2 * delay, max_delay)
    if tries > 1:
        log.info("%s went on at try %d", id, tries)
    return result

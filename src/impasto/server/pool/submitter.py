"""Sends jobs to a worker in order, each after the checkpoints from which it resumes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Callable
from typing import NamedTuple

from impasto.server.pool.supervisor import Supervisor
from impasto.server.protocol import CheckpointMsg, SubmitMsg

Checkpoints = AsyncIterable[tuple[int, bytes]]  # entries, each with its output


class _Submission(NamedTuple):
    message: SubmitMsg
    checkpoints: Checkpoints | None


class Submitter:
    """Checkpoints can be gigabytes, so they go an entry at a time. Later jobs wait, so that a job keeps its place."""

    def __init__(self, worker: Supervisor, is_wanted: Callable[[str], bool]) -> None:
        """`is_wanted` is false for the id of a job that was cancelled, or whose worker has died."""
        self._worker, self._is_wanted = worker, is_wanted
        self._waiting: deque[_Submission] = deque()
        self._task: asyncio.Task[None] | None = None

    def submit(self, message: SubmitMsg, checkpoints: Checkpoints | None) -> None:
        if self._task is None and checkpoints is None:
            self._worker.send(message)
            return
        self._waiting.append(_Submission(message, checkpoints))
        self._task = self._task or asyncio.create_task(self._send_waiting())

    async def _send_waiting(self) -> None:
        try:
            while self._waiting:
                message, checkpoints = self._waiting.popleft()
                if checkpoints and self._is_wanted(message.id):  # or else another attempt may be writing them by now
                    await self._send_checkpoints(message.id, checkpoints)
                if self._is_wanted(message.id):
                    self._worker.send(message)
        finally:
            self._task = None

    async def _send_checkpoints(self, id: str, checkpoints: Checkpoints) -> None:
        async for output, data in checkpoints:
            if not self._is_wanted(id):
                return
            self._worker.send(CheckpointMsg(id, output, data))
            await self._worker.drain()

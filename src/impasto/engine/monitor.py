"""The interface through which a server follows what the engine thread is computing."""

from collections.abc import Callable, Sequence
from typing import Any

from impasto.engine.job import Job


class Monitor:
    """Its methods are called on the engine thread, so they must be quick. These defaults do nothing."""

    def on_call(self, jobs: Sequence[Job[Any]], count_blocks: Callable[[], int]) -> None:
        """Note that the thread begins to compute for these jobs, or with none, that it is idle.

        `count_blocks`, which any thread may call, rises for as long as the models get from block to block.
        """

    def may_share(self, one: Job[Any], other: Job[Any]) -> bool:
        """Return whether two different jobs may share a batch."""
        return True

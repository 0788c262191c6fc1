"""The processes of a group of ranks, as rank 0 holds them: the base of an engine's ranks and of a stage's.

Rank 0 starts the other ranks, the followers. In each step it sends them a command, does its own share, and collects
one reply from each. An error is harmless if all ranks raise it at the same place. If only some do, the others may be
waiting in a collective that will never finish, so the group has failed unless they too finish within a grace period.
"""

import functools
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from impasto.errors import GenerationError
from impasto.runtime import ipc
from impasto.runtime.child import Failure, Fatal
from impasto.runtime.process import Launcher, LocalLauncher, ProcessHandle, peer_launchers, watch

Command = TypeVar("Command")
Reply = TypeVar("Reply", bound=ipc.Message)
Rendezvous = str | tuple[str, int]  # a store's file, or for ranks on several machines its host and port


class Pickled(ipc.Message):
    """A command or a reply whose contents need torch to decode; see `distributed/message.py`."""

    data: bytes


class Raised(ipc.Message):
    """A follower's notice that its step has raised. Its reply follows once its device is idle."""

    failure: Failure


WorkerChannel = ipc.Channel[Pickled, Pickled | Raised | Fatal]  # the follower's end, in an engine


@dataclass
class _Step:
    coupled: Sequence[Collection[int]] = ()  # sets of ranks that wait for one another
    grace: float = 0
    finished: set[int] = field(default_factory=set)
    timers: list[threading.Timer] = field(default_factory=list)


class RankGroup(ABC, Generic[Command, Reply]):
    """Starts and watches ranks 1 and up. A subclass defines their messages, and what to do when one of them fails."""

    def __init__(self, size: int, reply_type: type[Reply]) -> None:
        self._launchers: Sequence[Launcher] = peer_launchers() or [LocalLauncher()] * (size - 1)
        if len(self._launchers) < size - 1:
            raise GenerationError(f"the cluster has reserved resources for {len(self._launchers) + 1} of {size} ranks")
        self._reply_type = reply_type
        self._children: dict[int, ProcessHandle] = {}
        self._channels: dict[int, ipc.Channel[Reply | Raised | Fatal, Command]] = {}
        self._replies: dict[int, queue.SimpleQueue[Reply | None]] = {}
        self._watchers: list[threading.Thread] = []
        self._step = _Step()

    @abstractmethod
    def _on_fatal(self, rank: int, report: Fatal) -> None:
        """Handle a follower's report that it cannot go on."""

    @abstractmethod
    def _on_stuck(self, rank: int, failure: Failure) -> None:
        """Handle a rank that raised, and whose coupled ranks did not all finish the step in time."""

    @abstractmethod
    def _on_exit(self, rank: int, status: int) -> None:
        """Handle the end of a follower's process, after any report that it sent."""

    def _start_rank(self, rank: int, module: str, python: str | None, env: Mapping[str, str]) -> None:
        child = self._launchers[rank - 1].start(module, python, env)
        self._channels[rank] = ipc.Channel(child.sock, self._reply_type | Raised | Fatal)
        self._replies[rank], self._children[rank] = queue.SimpleQueue(), child
        self._watchers.append(ipc.spawn(f"rank-{rank}", self._watch, rank))

    def _begin_step(self, coupled: Sequence[Collection[int]], grace: float) -> None:
        """Begin a step, before its commands are sent. The ranks in each of `coupled` wait for one another in it."""
        for timer in self._step.timers:
            timer.cancel()
        self._step = _Step(coupled, grace)

    def _rank_raised(self, rank: int, failure: Failure) -> None:
        """Start the grace period in which the ranks that are coupled with `rank` must finish this step."""
        step = self._step

        def check() -> None:
            if any(rank in ranks and not step.finished.issuperset(ranks) for ranks in step.coupled):
                self._on_stuck(rank, failure)

        step.timers.append(timer := threading.Timer(step.grace, check))
        timer.daemon = True
        timer.start()

    def _rank_finished(self, rank: int) -> None:
        self._step.finished.add(rank)

    def _next_reply(self, rank: int) -> Reply | None:
        """Wait for a follower's reply. Returns None if `_kill_followers` was called instead."""
        return self._replies[rank].get()

    def _kill_followers(self) -> None:
        for rank, child in self._children.items():
            child.kill()  # which also ends any wait for it in gloo
            self._replies[rank].put(None)

    def _await_exits(self, timeout: float | None = None) -> None:
        """Wait until the end of every follower has been handled, or for `timeout` seconds in all."""
        for watcher in self._watchers:
            if watcher is not threading.current_thread():
                watcher.join(timeout and timeout / len(self._watchers))

    def _watch(self, rank: int) -> None:
        with self._children[rank].sock:
            handler = functools.partial(self._on_message, rank)
            self._on_exit(rank, watch(self._children[rank], self._channels[rank], handler))

    def _on_message(self, rank: int, message: Reply | Raised | Fatal) -> None:
        if isinstance(message, Raised):
            self._rank_raised(rank, message.failure)
        elif isinstance(message, Fatal):
            self._on_fatal(rank, message)
        else:
            self._rank_finished(rank)
            self._replies[rank].put(message)

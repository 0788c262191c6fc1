"""Rank 0's hold on the other ranks: it starts them, gives them orders, and sees at once when one is lost."""

import queue
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from impasto.distributed.dims import ParallelDims
from impasto.distributed.message import RankMessage, open_message
from impasto.distributed.process_group import Meeting, host_store, join_group, leave_group, open_store
from impasto.errors import GenerationError, ImpastoError, ModelError, one_line
from impasto.runtime import ipc
from impasto.runtime.cores import threads_each
from impasto.runtime.process import Launcher, LocalLauncher, ProcessHandle, cause_of, own_host, peer_launchers
from impasto.utils.temp_dir import PARENTS_FOLDER, PrivateTempDir
from impasto.utils.tensors import synchronize

_GRACE = 10  # seconds, for the ranks that work with one that raised to come back too
_LAST_WORDS = 2  # seconds, for a lost rank's watcher to learn why


class CutOffError(GenerationError):
    """A rank was killed or is out of reach, which need not be the fault of any job."""


@dataclass(frozen=True)
class WorkerInit:
    """A follower's first message."""

    rank: int
    split: ParallelDims
    device: torch.device
    host: str
    meeting: Meeting
    brief: Any


@dataclass
class _Round:
    couples: Sequence[Collection[int]] = ()  # of ranks that wait for one another
    back: set[int] = field(default_factory=set)


class WorkerGroup:
    """Once it is broken it stays so. `close` and the watchers aside, it is for the device's thread."""

    def __init__(self, split: ParallelDims, devices: Sequence[torch.device], module: str, brief: Any) -> None:
        """Each follower runs `module`, and is given `brief`."""
        if dist.is_initialized():
            raise ImpastoError("this process is in a process group already; close its other engine, or use one rank")
        self.split = split
        self.fault: ImpastoError | None = None
        self.on_break: list[Callable[[ImpastoError], None]] = []  # called in order, before anyone else hears
        self._device = devices[0]
        self._breaking = threading.RLock()
        self._round = _Round()
        self._joined = False
        self._threads = torch.get_num_threads()
        self._children: dict[int, ProcessHandle] = {}
        self._inboxes: dict[int, queue.SimpleQueue[bytes | None]] = {}
        self._watchers: list[threading.Thread] = []
        self._folder = PrivateTempDir("impasto-ranks-")
        places: Sequence[Launcher] = peer_launchers() or [LocalLauncher()] * (split.ranks - 1)
        meeting: Meeting = str(self._folder.path / "store")
        self._store, meeting = host_store(own_host()) if peer_launchers() else (open_store(meeting), meeting)
        here = {"OMP_NUM_THREADS": str(threads_each(split.ranks)), PARENTS_FOLDER: str(self._folder.path)}
        env = {} if peer_launchers() else here
        try:
            with self._breaking:  # so that the loss of one ends those that start after it too
                for rank, place in zip(range(1, split.ranks), places, strict=False):
                    self._inboxes[rank], self._children[rank] = queue.SimpleQueue(), place.start(module, None, env)
                    self._watchers.append(ipc.spawn(f"rank-{rank}", self._watch, rank))
            for rank, place in zip(self._children, places, strict=False):
                self._post(rank, RankMessage(WorkerInit(rank, split, devices[rank], place.host, meeting, brief)).label)
        except BaseException:
            self.close()
            raise

    def join(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        elif not peer_launchers():
            torch.set_num_threads(threads_each(self.split.ranks))
        self.gather()  # each has started, since the rendezvous would wait long for one that has not
        with self._in_step():
            self._joined = True
            join_group(self._store, 0, self.split.ranks, self._device, own_host())

    def gather(self, ranks: Collection[int] | None = None) -> dict[int, Any]:
        """The next answer of each."""
        answers = {}
        for rank in self._inboxes if ranks is None else ranks:
            if self.fault or (label := self._inboxes[rank].get()) is None:
                raise self.error()
            with self._in_step():
                answers[rank] = open_message(label, rank, self._device)
        return answers

    def ask(
        self, orders: Mapping[int, Any], own: Callable[[], Any] | None, couples: Sequence[Collection[int]] = ()
    ) -> dict[int, Any]:
        """Each rank's answer, or the exception that it raised. `own` is this rank's work meanwhile.

        A NotDataError comes before anything is sent.
        """
        messages = {key: RankMessage(order) for key, order in {id(order): order for order in orders.values()}.items()}
        self._round, answers = _Round(couples), {}
        with self._in_step():
            for rank, order in orders.items():
                self._post(rank, messages[id(order)].label)
            for rank, order in orders.items():
                messages[id(order)].send_tensors(rank)
        if own is not None:
            try:
                answers[0] = own()
            except Exception as error:
                answers[0] = error
                self._start_clock(0, one_line(error))
                with self._in_step():
                    synchronize(self._device)  # NCCL only queues a collective, so a rank is in step once it is idle
            self._round.back.add(0)
        return answers | self.gather(orders)

    def tell(self, order: Any) -> None:
        """For every follower. It holds no tensor, and gets no answer."""
        for rank in self._children:
            self._post(rank, RankMessage(order).label)

    def listen_first(self, listener: Callable[[ImpastoError], None]) -> None:
        """If it has broken already, the listener is told now."""
        with self._breaking:
            if self.fault:
                listener(self.error())
            else:
                self.on_break.insert(0, listener)

    def error(self) -> ImpastoError:
        with self._breaking:
            assert self.fault is not None
            return type(self.fault)(str(self.fault))

    def close(self) -> None:
        with self._breaking:
            self.on_break = []
            self._break(ImpastoError("the engine is closed; make a new one"))
        for watcher in self._watchers:
            if watcher is not threading.current_thread():
                watcher.join()
        if self._joined:
            self._joined = False
            leave_group(self._device)
        torch.set_num_threads(self._threads)
        self._store = None
        self._folder.close()

    def _post(self, rank: int, label: bytes) -> None:
        with suppress(OSError):  # its watcher reports that
            ipc.write(self._children[rank].channel, label)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """A failure here leaves some rank waiting for ever."""
        if self.fault:
            raise self.error()
        try:
            yield
        except Exception as error:
            for watcher in self._watchers:
                watcher.join(_LAST_WORDS / len(self._watchers))
            self._break(_lost(f"the ranks lost touch ({one_line(error, 200)})", cut_off=True))
            raise self.error() from error

    def _watch(self, rank: int) -> None:
        child = self._children[rank]
        reaper = ipc.spawn(f"rank-{rank}-end", child.wait)  # which hangs up, whoever else holds the channel
        with suppress(EOFError):
            while True:
                kind, body = ipc.read(child.channel, tuple[str, bytes])[0]
                if kind == "answer":
                    self._round.back.add(rank)
                    self._inboxes[rank].put(body)
                elif kind == "raising":
                    self._start_clock(rank, body.decode())
                else:
                    cause = f"rank {rank} {kind}: {body.decode()}"
                    self._break(ModelError(cause) if kind == "could not load" else _lost(cause))
        reaper.join(_LAST_WORDS)
        child.kill()
        status = child.wait()
        self._break(_lost(f"rank {rank} died ({cause_of(status)})", cut_off=status == -signal.SIGKILL))
        child.channel.close()

    def _start_clock(self, rank: int, cause: str) -> None:
        """If all raise at the same place, the ranks are still in step, and only that call has failed."""
        current = self._round

        def check() -> None:
            if any(rank in couple and not current.back.issuperset(couple) for couple in current.couples):
                self._break(_lost(f"rank {rank} failed ({cause}) and left the others waiting"))

        timer = threading.Timer(_GRACE, check)
        timer.daemon = True
        timer.start()

    def _break(self, fault: ImpastoError) -> None:
        with self._breaking:
            if self.fault:
                return
            self.fault = fault
            for listener in self.on_break:
                listener(self.error())
            for rank, child in self._children.items():
                child.kill()  # which also ends any wait for it in gloo
                self._inboxes[rank].put(None)
            if self._joined and self._device.type == "cuda":
                self._joined = False
                leave_group(self._device)


def _lost(cause: str, cut_off: bool = False) -> GenerationError:
    return (CutOffError if cut_off else GenerationError)(f"{cause}, which stopped every rank; load the model again")

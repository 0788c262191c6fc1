"""An engine's ranks, as rank 0 holds them: starting the workers, sending them calls, and failing fast at a loss."""

import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from impasto.distributed.dims import ParallelDims
from impasto.distributed.message import RankMessage, open_message
from impasto.distributed.process_group import create_store, join_group, leave_group
from impasto.errors import GenerationError, ImpastoError, ModelError, one_line
from impasto.runtime.child import Failure, Fatal
from impasto.runtime.host import threads_each
from impasto.runtime.process import EXIT_GRACE_SECONDS, cause_of, own_host, peer_launchers
from impasto.runtime.rank_group import Pickled, RankGroup, Rendezvous
from impasto.utils.temp_dir import PARENTS_FOLDER, PrivateTempDir
from impasto.utils.tensors import synchronize

Init = TypeVar("Init")

_GRACE = 10  # seconds, for the ranks that work with one that raised to finish too


class CutOffError(GenerationError):
    """A rank was killed or is unreachable, which need not be the fault of any job."""


@dataclass(frozen=True)
class WorkerInit(Generic[Init]):
    """Rank 0's first message to a worker."""

    rank: int
    dims: ParallelDims
    device: torch.device
    host: str
    rendezvous: Rendezvous
    model: Init  # what to load


class WorkerGroup(RankGroup[Pickled, Pickled]):
    """The worker processes of a multi-rank engine, with the process group that joins them to this one.

    The first failure kills every worker, and is raised from then on. Call only `close`, `on_failure` and `error`
    from threads other than the device's.
    """

    def __init__(self, dims: ParallelDims, devices: Sequence[torch.device], module: str, model_init: object) -> None:
        """Start a process that runs `module` for each rank above 0, and send it a `WorkerInit`."""
        if dist.is_initialized():
            raise ImpastoError("this process is in a process group already; close its other engine, or use one rank")
        super().__init__(dims.ranks, Pickled)
        self._size = dims.ranks
        self.fault: ImpastoError | None = None
        self._listeners: list[Callable[[ImpastoError], None]] = []
        self._device = devices[0]
        self._failing = threading.RLock()
        self._joined = False
        self._original_threads = torch.get_num_threads()
        self._folder = PrivateTempDir("impasto-ranks-")
        store, rendezvous = create_store(self._folder.path / "store")
        self._store: Store | None = store
        local_env = {"OMP_NUM_THREADS": str(threads_each(dims.ranks)), PARENTS_FOLDER: str(self._folder.path)}
        try:
            with self._failing:  # so that the loss of one worker also kills those that start after it
                for rank in range(1, dims.ranks):
                    self._start_rank(rank, module, None, {} if peer_launchers() else local_env)
            for rank, launcher in zip(self._children, self._launchers, strict=False):
                init = WorkerInit(rank, dims, devices[rank], launcher.host, rendezvous, model_init)
                self._channels[rank].send(Pickled(RankMessage(init).header))
        except BaseException:
            self.close()
            raise

    def join(self) -> None:
        """Join the process group as rank 0."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        elif not peer_launchers():
            torch.set_num_threads(threads_each(self._size))
        self.gather()  # every worker has started; the rendezvous would wait for hours on one that has not
        with self._fatal_on_error():
            assert self._store is not None
            self._joined = True
            join_group(self._store, 0, self._size, self._device, own_host())

    def gather(self, ranks: Collection[int] | None = None) -> dict[int, Any]:
        """Return the next reply of each of these workers, or of all."""
        replies = {}
        for rank in self._children if ranks is None else ranks:
            if self.fault or (reply := self._next_reply(rank)) is None:
                raise self.error()
            with self._fatal_on_error():
                replies[rank] = open_message(reply.data, rank, self._device)
        return replies

    def ask(
        self, commands: Mapping[int, object], own: Callable[[], object] | None, coupled: Sequence[Collection[int]] = ()
    ) -> dict[int, Any]:
        """Send commands to workers, run `own` meanwhile as rank 0, and return each rank's result or exception.

        The ranks in each of `coupled` wait for one another. A NotDataError is raised before anything is sent.
        """
        messages = {key: RankMessage(each) for key, each in {id(each): each for each in commands.values()}.items()}
        results = {}
        self._begin_step(coupled, _GRACE)
        with self._fatal_on_error():
            for rank, command in commands.items():
                self._channels[rank].send(Pickled(messages[id(command)].header))
            for rank, command in commands.items():
                messages[id(command)].send_tensors(rank)
        if own is not None:
            try:
                results[0] = own()
            except Exception as error:
                results[0] = error
                self._rank_raised(0, Failure(one_line(error)))
                with self._fatal_on_error():
                    synchronize(self._device)  # NCCL only queues a collective, so a rank is in step once it is idle
            self._rank_finished(0)
        return results | self.gather(commands)

    def tell(self, command: object) -> None:
        """Send every worker a command that holds no tensor and gets no reply."""
        message = Pickled(RankMessage(command).header)
        for channel in self._channels.values():
            channel.send(message)

    def on_failure(self, listener: Callable[[ImpastoError], None]) -> None:
        """Call `listener` when the group fails, ahead of earlier listeners and waiting calls; or now, if it has."""
        with self._failing:
            if self.fault:
                listener(self.error())
            else:
                self._listeners.insert(0, listener)

    def error(self) -> ImpastoError:
        """Return a copy of the group's failure, once the listeners have been called."""
        with self._failing:
            assert self.fault is not None
            return type(self.fault)(str(self.fault))

    def close(self) -> None:
        with self._failing:
            self._listeners = []
            self._fail(ImpastoError("the engine is closed; make a new one"))
        self._kill_followers()  # if a failure listener called `close`, `_fail` has not killed them yet
        self._await_exits()
        if self._joined:
            self._joined = False
            leave_group(self._device)
        torch.set_num_threads(self._original_threads)
        self._store = None
        self._folder.close()

    @contextmanager
    def _fatal_on_error(self) -> Iterator[None]:
        """Fail the whole group if the block raises, as that leaves some rank waiting forever."""
        if self.fault:
            raise self.error()
        try:
            yield
        except Exception as error:
            self._await_exits(EXIT_GRACE_SECONDS)  # if a worker has died, its exit status is the better explanation
            self._fail(_lost(f"the ranks lost their connection ({one_line(error, 200)})", cut_off=True))
            raise self.error() from error

    def _on_fatal(self, rank: int, report: Fatal) -> None:
        if report.while_loading:
            self._fail(ModelError(f"rank {rank} could not load: {report.failure.message}"))
        else:
            self._fail(_lost(f"rank {rank} failed: {report.failure.message}"))

    def _on_stuck(self, rank: int, failure: Failure) -> None:
        self._fail(_lost(f"rank {rank} failed ({failure.message}) and left the others waiting"))

    def _on_exit(self, rank: int, status: int) -> None:
        self._fail(_lost(f"rank {rank} died ({cause_of(status)})", cut_off=status == -signal.SIGKILL))

    def _fail(self, fault: ImpastoError) -> None:
        if self.fault:  # without the lock, which a listener may hold while its `close` waits for this thread
            return
        with self._failing:
            if self.fault:
                return
            self.fault = fault
            for listener in self._listeners:
                listener(self.error())
            self._kill_followers()
            if self._joined and self._device.type == "cuda":
                self._joined = False
                leave_group(self._device)


def _lost(cause: str, cut_off: bool = False) -> GenerationError:
    return (CutOffError if cut_off else GenerationError)(f"{cause}, which stopped every rank; load the model again")

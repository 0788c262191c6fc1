"""The relay over torch.distributed's point-to-point calls: NCCL from one GPU to another, and gloo for all else.

Each edge is a group of two with its own store, unknown to torch.distributed's registry. So a stage keeps the default
group for itself, and a process's death breaks only its own edges.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec import Struct, convert

from impasto.distributed.process_group import host_store, listen_only_on
from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relay import Peer
from impasto.graph.transport.relays.pull import TRANSFER_TIMEOUT, PendingAcks, PullReceiver, PullSender
from impasto.graph.transport.tensors import ByteArray, Layout, Tensor, from_bytes, to_byte_tensor, to_bytes
from impasto.runtime import ipc

dist: Any = torch.distributed  # its stubs lack the back ends' constructors and options
T = TypeVar("T")

_SENDER, _RECEIVER = 0, 1
_SEGMENT_BYTES = 64 * 2**20
_TIMEOUT = timedelta(seconds=TRANSFER_TIMEOUT)


class _Rendezvous(Struct, array_like=True, tag=True):
    """Asks the receiver to create its end of the process groups."""


class _Recv(Struct, array_like=True, tag=True):
    layouts: list[Layout]
    over_nccl: list[bool]  # for each tensor; the rest go over gloo


class _PairGroup:
    """One end of an edge's two-rank process groups: gloo, and NCCL too if the ends are on different GPUs."""

    def __init__(self, store: Any, rank: int, spec: RelaySpec) -> None:
        self._store, self._rank, self._host = store, rank, spec.host
        self.gloo: Any = None
        self.nccl: Any = None
        self.gpu: torch.device | None = None
        if (device := torch.device(spec.device)).type == "cuda":
            self.gpu = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        store.set(f"gpu{rank}", str(torch.cuda.get_device_properties(self.gpu).uuid) if self.gpu else "none")

    def rendezvous(self) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host)]
        options._timeout, options._threads = _TIMEOUT, 1
        self.gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", self._store), self._rank, 2, options)
        gpus = {self._store.get(f"gpu{rank}") for rank in (_SENDER, _RECEIVER)}
        if len(gpus - {b"none"}) == 2:  # NCCL refuses two ranks on one GPU
            listen_only_on(self._host)
            options = dist.ProcessGroupNCCL.Options()  # keeps its long timeout, as reaching it kills the process
            self.nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self._rank, 2, options)

    def transfer_over_nccl(self, flats: list[torch.Tensor], disconnected: Callable[[], bool]) -> None:
        if not flats:
            return
        torch.cuda.current_stream(self.gpu).synchronize()  # the calls are made from another thread's stream
        call = self.nccl.send if self._rank == _SENDER else self.nccl.recv
        # The first call also connects, which blocks.
        works = _call_unless_disconnected(disconnected, lambda: [call([flat], 1 - self._rank, 0) for flat in flats])
        deadline = time.monotonic() + TRANSFER_TIMEOUT
        while not all(work.is_completed() for work in works):
            if disconnected() or time.monotonic() > deadline:
                raise TimeoutError("the other GPU does not answer")
            time.sleep(1e-4)
        for work in works:
            work.wait()

    def close(self) -> None:
        if self.nccl:
            self.nccl.abort()
        self.gloo = self.nccl = self._store = None


class NcclSource:
    """The sending end of an NCCL edge. It is rank 0 of the pair, and hosts their rendezvous store."""

    def __init__(self, sender: RelaySpec) -> None:
        store, address = host_store(sender.host)
        self.address: object = address
        self._group, self._size = _PairGroup(store, _SENDER, sender), min(sender.slot_bytes, _SEGMENT_BYTES)
        self.close = self._group.close

    def offer(self, tensors: list[Tensor], acks: PendingAcks) -> Iterator[Struct]:
        group = self._group

        def disconnected() -> bool:
            return acks.closed or acks.failed

        if group.gloo is None:
            yield _Rendezvous()
            _call_unless_disconnected(disconnected, group.rendezvous)
        layouts, flats = zip(*map(self._flatten, tensors), strict=True)
        over_nccl = [isinstance(flat, torch.Tensor) for flat in flats]
        # Posted before the offer goes, so that the receiver never waits for this process to get the GIL.
        works = [group.gloo.send([segment], _RECEIVER, 0) for segment in _host_segments(flats, self._size)]
        yield _Recv(list(layouts), over_nccl)
        group.transfer_over_nccl([flat for flat in flats if isinstance(flat, torch.Tensor)], disconnected)
        acks.wait()
        for work in works:
            work.wait()

    def _flatten(self, value: Tensor) -> tuple[Layout, Tensor]:
        """Return a tensor's layout and bytes: a GPU tensor for NCCL, or an array for gloo."""
        if isinstance(value, torch.Tensor) and value.device == self._group.gpu and self._group.nccl and value.numel():
            return to_byte_tensor(value, value.device)
        layout, flat = to_bytes(value)
        return layout, np.require(flat, requirements="W")  # torch has no read-only tensors


class NcclSink:
    """Joins the sender's store, and receives tensors as rank 1."""

    def __init__(self, address: object, spec: RelaySpec, sender: Peer) -> None:
        self._spec, self._disconnected = spec, sender.disconnected
        self._size = min(sender.spec.slot_bytes, _SEGMENT_BYTES)
        self._group = _PairGroup(dist.TCPStore(*convert(address, tuple[str, int]), timeout=_TIMEOUT), _RECEIVER, spec)
        self.close = self._group.close

    def fetch(self, offer: object) -> list[Tensor] | None:
        group, message = self._group, convert(offer, _Rendezvous | _Recv)
        if isinstance(message, _Rendezvous):
            _call_unless_disconnected(self._disconnected, group.rendezvous)
            return None
        flats: list[ByteArray | torch.Tensor] = [
            torch.empty(layout.size, dtype=torch.uint8, device=group.gpu) if on_gpu else np.empty(layout.size, np.uint8)
            for layout, on_gpu in zip(message.layouts, message.over_nccl, strict=True)
        ]
        works = [group.gloo.recv([segment], _SENDER, 0) for segment in _host_segments(flats, self._size)]
        for segment, sentinel in zip(works[::2], works[1::2], strict=True):
            sentinel.wait()
            segment.wait()
        group.transfer_over_nccl([flat for flat in flats if isinstance(flat, torch.Tensor)], self._disconnected)
        return [
            flat.view(getattr(torch, layout.dtype)).reshape(layout.shape)
            if isinstance(flat, torch.Tensor)
            else from_bytes(layout, flat, self._spec)
            for layout, flat in zip(message.layouts, flats, strict=True)
        ]


def _host_segments(flats: Sequence[Tensor], size: int) -> list[torch.Tensor]:
    """Cut host arrays into segments, each followed by a one-byte sentinel for the receiver to wait on.

    When the peer dies, gloo fails the receives that are queued, but not one that has half arrived.
    """
    arrays = [flat for flat in flats if isinstance(flat, np.ndarray)]
    segments = [torch.from_numpy(flat[start : start + size]) for flat in arrays for start in range(0, flat.size, size)]
    sentinel = torch.zeros(1, dtype=torch.uint8)
    return [each for segment in segments for each in (segment, sentinel)]


def _call_unless_disconnected(disconnected: Callable[[], bool], call: Callable[[], T]) -> T:
    """Run an uninterruptible call on a thread. If the peer disconnects, raise and leave the call to time out."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    ipc.spawn("relay", run)
    while not wait([future], 0.05).done:
        if disconnected():
            raise EOFError("the other end is gone")
    return future.result()


Sender = partial(PullSender, NcclSource)
Receiver = partial(PullReceiver, NcclSink)

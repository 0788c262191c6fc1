"""The relay over torch.distributed's point-to-point calls: NCCL from one GPU to another, and gloo for all else.

Each edge is a group of two with a store of its own, unknown to torch.distributed's registry. So a stage keeps the
default group for itself, and a death breaks only the edges of the process that died.
"""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from impasto.distributed.process_group import host_store, listen_only_on
from impasto.graph.spec import RelaySpec
from impasto.graph.transport.relays.pull import PATIENCE, PullInlet, PullOutlet, Receipts
from impasto.graph.transport.tensors import Layout, from_bytes, to_bytes
from impasto.runtime import ipc

dist: Any = torch.distributed

_SENDER, _RECEIVER = 0, 1
_PIECE = 64 * 2**20
_TIMEOUT = timedelta(seconds=PATIENCE)


class _Pair:
    """One end's groups."""

    def __init__(self, store: Any, rank: int, spec: RelaySpec) -> None:
        self._store, self._rank, self._host = store, rank, spec.host
        self.gloo: Any = None
        self.nccl: Any = None
        self.gpu: torch.device | None = None
        if (device := torch.device(spec.device)).type == "cuda":
            self.gpu = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        store.set(f"gpu{rank}", str(torch.cuda.get_device_properties(self.gpu).uuid) if self.gpu else "none")

    def meet(self) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host)]
        options._timeout, options._threads = _TIMEOUT, 1
        self.gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", self._store), self._rank, 2, options)
        gpus = {self._store.get(f"gpu{rank}") for rank in (_SENDER, _RECEIVER)}
        if len(gpus - {b"none"}) == 2:  # NCCL refuses two ranks on one GPU
            listen_only_on(self._host)
            options = dist.ProcessGroupNCCL.Options()  # its long time-out stays, as reaching it ends the process
            self.nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", self._store), self._rank, 2, options)

    def over_nccl(self, flats: list[torch.Tensor], gone: Callable[[], bool]) -> None:
        if not flats:
            return
        torch.cuda.current_stream(self.gpu).synchronize()  # the calls are made from another thread's stream
        call = self.nccl.send if self._rank == _SENDER else self.nccl.recv
        works = _unless(gone, lambda: [call([flat], 1 - self._rank, 0) for flat in flats])  # the first one connects
        deadline = time.monotonic() + PATIENCE
        while not all(work.is_completed() for work in works):
            if gone() or time.monotonic() > deadline:
                raise TimeoutError("the other GPU does not answer")
            time.sleep(1e-4)
        for work in works:
            work.wait()

    def close(self) -> None:
        if self.nccl:
            self.nccl.abort()
        self.gloo = self.nccl = self._store = None


class GroupSource:
    def __init__(self, sender: RelaySpec) -> None:
        store, self.address = host_store(sender.host)
        self._pair, self._size = _Pair(store, _SENDER, sender), min(sender.slot_bytes, _PIECE)
        self.close = self._pair.close

    def offer(self, tensors: list[Any], receipts: Receipts) -> Iterator[Any]:
        pair = self._pair

        def gone() -> bool:
            return receipts.closed or receipts.failed

        if pair.gloo is None:
            yield None
            _unless(gone, pair.meet)
        layouts, flats = zip(*map(self._flatten, tensors), strict=True)
        direct = [isinstance(flat, torch.Tensor) for flat in flats]
        # Posted before the ticket goes, so that the receiver never waits for this process to get the GIL.
        works = [pair.gloo.send([piece], _RECEIVER, 0) for piece in _host_pieces(flats, self._size)]
        yield layouts, direct
        pair.over_nccl([flat for flat in flats if isinstance(flat, torch.Tensor)], gone)
        receipts.wait()
        for work in works:
            work.wait()

    def _flatten(self, value: Any) -> tuple[Layout, Any]:
        """Its bytes: a tensor on the GPU for NCCL, or an array for gloo."""
        on_gpu = isinstance(value, torch.Tensor) and value.device == self._pair.gpu
        if not (self._pair.nccl and on_gpu and value.numel()):
            layout, flat = to_bytes(value)
            return layout, np.require(flat, requirements="W")  # torch has no read-only tensors
        dense = value.detach().resolve_conj().resolve_neg().contiguous()
        flat = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        return Layout(str(value.dtype).removeprefix("torch."), list(value.shape), "cuda", flat.numel()), flat


class GroupSink:
    def __init__(self, address: Any, sender: RelaySpec, receiver: RelaySpec, gone: Callable[[], bool]) -> None:
        self._receiver, self._gone, self._size = receiver, gone, min(sender.slot_bytes, _PIECE)
        self._pair = _Pair(dist.TCPStore(*address, timeout=_TIMEOUT), _RECEIVER, receiver)
        self.close = self._pair.close

    def fetch(self, offer: Any) -> list[Any] | None:
        pair = self._pair
        if offer is None:
            _unless(self._gone, pair.meet)
            return None
        layouts, direct = msgspec.convert(offer, tuple[list[Layout], list[bool]])
        flats: list[Any] = [
            torch.empty(layout.size, dtype=torch.uint8, device=pair.gpu) if on_gpu else np.empty(layout.size, np.uint8)
            for layout, on_gpu in zip(layouts, direct, strict=True)
        ]
        works = [pair.gloo.recv([piece], _SENDER, 0) for piece in _host_pieces(flats, self._size)]
        for piece, mark in zip(works[::2], works[1::2], strict=True):
            mark.wait()
            piece.wait()
        pair.over_nccl([flat for flat in flats if isinstance(flat, torch.Tensor)], self._gone)
        return [
            flat.view(getattr(torch, layout.dtype)).reshape(layout.shape)
            if isinstance(flat, torch.Tensor)
            else from_bytes(layout, flat, self._receiver)
            for layout, flat in zip(layouts, flats, strict=True)
        ]


def _host_pieces(flats: Any, size: int) -> list[torch.Tensor]:
    """Each is followed by a byte to wait for: at a death, gloo fails what is queued, but not what has half arrived."""
    arrays = [flat for flat in flats if isinstance(flat, np.ndarray)]
    pieces = [torch.from_numpy(flat[start : start + size]) for flat in arrays for start in range(0, flat.size, size)]
    mark = torch.zeros(1, dtype=torch.uint8)
    return [each for piece in pieces for each in (piece, mark)]


def _unless(gone: Callable[[], bool], call: Callable[[], Any]) -> Any:
    """A call that waits for the other end cannot be interrupted, so it is left to time out if that end goes."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    ipc.spawn("relay", run)
    while not wait([future], 0.05).done:
        if gone():
            raise EOFError("the other end is gone")
    return future.result()


outlet = partial(PullOutlet, GroupSource)
inlet = partial(PullInlet, GroupSink)

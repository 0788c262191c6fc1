"""The relay over NIXL's UCX back end. An agent's metadata goes in a control message, so it needs no metadata server."""

import os
import time
import uuid
from collections.abc import Callable
from functools import partial

from impasto.graph.transport.relays.pull import TRANSFER_TIMEOUT, PullReceiver, PullSender, StagedSink, StagedSource
from impasto.graph.transport.tensors import ByteArray
from impasto.runtime.host import interface_of

# UCX would take over SIGHUP, by which a stage learns that its coordinator has exited.
os.environ.setdefault("UCX_DEBUG_SIGNO", "0")

import nixl

_IDLE_MICROSECONDS = 100_000


class NixlEndpoint:
    """A NIXL agent with one registered staging buffer."""

    def __init__(self, host: str, buffer: ByteArray) -> None:
        # Not the `nixl_agent` wrapper, whose progress thread has no delay, and so takes a core even when idle.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        config.useListenThread = config.captureTelemetry = False
        self._agent, self._pointer = nixl.nixlAgent(uuid.uuid4().hex, config), buffer.ctypes.data
        # UCX listens on every device that it may use. A UCX_NET_DEVICES in the environment wins over this.
        backend = self._agent.createBackend("UCX", {"engine_config": f"NET_DEVICES={interface_of(host)}"})
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(self._pointer, buffer.size, 0, "")]), [backend])
        self.address: object = self._agent.getLocalMD()
        self._peer: bytes | None = None

    def read(self, peer: object, pointer: int, size: int, disconnected: Callable[[], bool]) -> None:
        self._peer = self._peer or self._agent.loadRemoteMD(peer)
        local, remote = (nixl.nixlXferDList(nixl.DRAM_SEG, [(at, size, 0)]) for at in (self._pointer, pointer))
        request = self._agent.createXferReq(nixl.NIXL_READ, local, remote, self._peer, "", [])
        try:
            status, started = self._agent.postXferReq(request, ""), time.monotonic()
            while status == nixl.NIXL_IN_PROG:  # a failure raises
                if (waited := time.monotonic() - started) > TRANSFER_TIMEOUT or disconnected():
                    raise TimeoutError("the sender does not answer")
                time.sleep(min(waited / 8, 0.01))
                status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)

    def close(self) -> None:
        self._agent = None


Sender = partial(PullSender, partial(StagedSource, NixlEndpoint))
Receiver = partial(PullReceiver, partial(StagedSink, NixlEndpoint))

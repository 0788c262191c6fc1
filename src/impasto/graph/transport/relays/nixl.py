"""The relay over NIXL's UCX back end. An agent's metadata travels in a ticket, so no metadata server is involved."""

import os
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from impasto.graph.transport.relays.pull import PATIENCE, PullInlet, PullOutlet
from impasto.graph.transport.relays.window import WindowSink, WindowSource
from impasto.runtime.network import interface_of

# UCX would take over SIGHUP, by which a stage learns of its coordinator's death.
os.environ.setdefault("UCX_DEBUG_SIGNO", "0")

import nixl

_IDLE_MICROSECONDS = 100_000


class Agent:
    def __init__(self, host: str, window: Any) -> None:
        # Not the `nixl_agent` wrapper, whose progress thread has no delay, and so takes a core even when idle.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        config.useListenThread = config.captureTelemetry = False
        self._agent, self._start = nixl.nixlAgent(uuid.uuid4().hex, config), window.ctypes.data
        # UCX listens on every device that it may use. A UCX_NET_DEVICES in the environment wins over this.
        backend = self._agent.createBackend("UCX", {"engine_config": f"NET_DEVICES={interface_of(host)}"})
        self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(self._start, window.size, 0, "")]), [backend])
        self.address = self._agent.getLocalMD()
        self._peer: bytes | None = None

    def read(self, peer: Any, start: int, size: int, gone: Callable[[], bool]) -> None:
        self._peer = self._peer or self._agent.loadRemoteMD(peer)
        here, there = (nixl.nixlXferDList(nixl.DRAM_SEG, [(at, size, 0)]) for at in (self._start, start))
        request = self._agent.createXferReq(nixl.NIXL_READ, here, there, self._peer, "", [])
        try:
            status, began = self._agent.postXferReq(request, ""), time.monotonic()
            while status == nixl.NIXL_IN_PROG:  # a failure raises
                if (waited := time.monotonic() - began) > PATIENCE or gone():
                    raise TimeoutError("the sender does not answer")
                time.sleep(min(waited / 8, 0.01))
                status = self._agent.getXferStatus(request)
        finally:
            self._agent.releaseXferReq(request)

    def close(self) -> None:
        self._agent = None


outlet = partial(PullOutlet, partial(WindowSource, Agent))
inlet = partial(PullInlet, partial(WindowSink, Agent))

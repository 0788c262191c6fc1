"""Connecting the tunnels that children dial by name. Once introduced, their actors call one another directly."""

import socket
import threading
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

import ray
from ray.exceptions import RayError

from impasto.errors import one_line
from impasto.runtime import ipc
from impasto.runtime.ray.actor import RayProcess
from impasto.runtime.ray.tunnel import LocalEnd, RemoteEnd, pump


@dataclass(eq=False)
class _Entry:
    child: RayProcess
    callers: dict[str, LocalEnd | RemoteEnd] = field(default_factory=dict)  # the far ends of tunnels to it, by id
    detached: bool = False


class TunnelRegistry:
    """Maps names to running children, and connects the tunnels among them and this process.

    When a tunnel fails, the child at one end is killed. Whoever watches for deaths thus learns of every possible loss.
    """

    def __init__(self, own_name: str, dial_self: Callable[[], socket.socket]) -> None:
        self._own_name, self._dial_self = own_name, dial_self
        self._changed = threading.Condition()
        self._entries: dict[str, _Entry] = {}
        self._closed = False

    def attach(self, name: str, child: RayProcess) -> None:
        """Register a child that has started."""
        with self._changed:
            entry = self._entries[name] = _Entry(child)
            self._changed.notify_all()
        ipc.spawn("tunnel-registry", self._serve_dials, entry)

    def detach(self, name: str) -> None:
        """Remove a child that has ended. After this, no caller can mistake an old tunnel for one to its successor."""
        with self._changed:
            entry = self._entries.pop(name, None)
            if entry is None:
                return
            entry.detached, callers = True, list(entry.callers.values())
            self._changed.notify_all()
        for caller in callers:
            caller.shut_down()

    def dial(self, name: str) -> socket.socket:
        """Open a tunnel from this process, as `peers.dial` does from a child."""
        ours, theirs = ipc.socket_pair()
        ipc.spawn("tunnel", self._pump_from_here, theirs, name)
        return ours

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve_dials(self, entry: _Entry) -> None:
        try:
            while dialed := ray.get(entry.child.actor.next_dialed.remote()):
                tunnel_id, name = dialed
                if name == self._own_name:
                    ipc.spawn("tunnel", self._pump_to_here, entry, tunnel_id)
                else:
                    ipc.spawn("tunnel", self._pump_between, entry, tunnel_id, name)
        except RayError as error:
            _fail(entry, error)

    def _connect(
        self, name: str, tunnel_id: str, caller: LocalEnd | RemoteEnd, abandoned: Callable[[], bool]
    ) -> _Entry | None:
        """Record a tunnel to the child of that name. If the child is restarting, wait for it."""
        with self._changed:
            self._changed.wait_for(lambda: name in self._entries or self._closed or abandoned())
            if entry := self._entries.get(name):
                entry.callers[tunnel_id] = caller
            return entry

    def _disconnect(self, entry: _Entry, tunnel_id: str) -> None:
        entry.callers[tunnel_id].shut_down()
        with self._changed:
            del entry.callers[tunnel_id]

    def _pump_from_here(self, sock: socket.socket, name: str) -> None:
        tunnel_id, source = uuid.uuid4().hex, LocalEnd(sock)
        with sock:
            if callee := self._connect(name, tunnel_id, source, lambda: False):
                try:
                    ray.get(callee.child.actor.open_tunnel.remote(tunnel_id))
                    pump(source, RemoteEnd(callee.child.actor, tunnel_id))
                except Exception as error:
                    _fail(callee, error)
                self._disconnect(callee, tunnel_id)

    def _pump_to_here(self, caller: _Entry, tunnel_id: str) -> None:
        try:
            with self._dial_self() as sock:
                pump(RemoteEnd(caller.child.actor, tunnel_id), LocalEnd(sock))
        except Exception as error:
            _fail(caller, error)

    def _pump_between(self, caller: _Entry, tunnel_id: str, name: str) -> None:
        source = RemoteEnd(caller.child.actor, tunnel_id)
        if callee := self._connect(name, tunnel_id, source, lambda: caller.detached):
            try:
                if cause := ray.get(callee.child.actor.pump_from.remote(source)):
                    _fail(caller, cause)
            except RayError as error:
                _fail(callee, error)
            self._disconnect(callee, tunnel_id)


def _fail(entry: _Entry, cause: BaseException | str) -> None:
    entry.child.fail(f"lost a tunnel through Ray: {cause if isinstance(cause, str) else one_line(cause)}")

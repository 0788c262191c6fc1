"""Joining the lines that children dial by name. It only introduces their actors, which then call one another."""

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
from impasto.runtime.ray.tunnel import End, FarEnd, carry


@dataclass(eq=False)
class _Life:
    child: RayProcess
    callers: dict[str, End | FarEnd] = field(default_factory=dict)  # the other ends of the lines that lead to it
    over: bool = False


class TunnelRegistry:
    """A line that fails costs a child its life, so that whoever watches for deaths hears of all that may be lost."""

    def __init__(self, own_name: str, dial_self: Callable[[], socket.socket]) -> None:
        self._own_name, self._dial_self = own_name, dial_self
        self._changed = threading.Condition()
        self._lives: dict[str, _Life] = {}
        self._closed = False

    def attach(self, name: str, child: RayProcess) -> None:
        """One that has started."""
        with self._changed:
            life = self._lives[name] = _Life(child)
            self._changed.notify_all()
        ipc.spawn("switchboard", self._attend, life)

    def detach(self, name: str) -> None:
        """After its end. Once this returns, no caller can take an old line for one to its successor."""
        with self._changed:
            life = self._lives.pop(name, None)
            if life is None:
                return
            life.over, callers = True, list(life.callers.values())
            self._changed.notify_all()
        for caller in callers:
            caller.cut()

    def dial(self, name: str) -> socket.socket:
        """As a child's `dial`, for this process."""
        ours, theirs = map(ipc.blocking, socket.socketpair())
        ipc.spawn("line", self._from_here, theirs, name)
        return ours

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _attend(self, life: _Life) -> None:
        try:
            while call := ray.get(life.child.actor.next_dialled.remote()):
                line, name = call
                ipc.spawn("line", self._to_here if name == self._own_name else self._between, life, line, name)
        except RayError as error:
            _fail(life, error)

    def _reach(self, name: str, line: str, caller: End | FarEnd, given_up: Callable[[], bool]) -> _Life | None:
        """A line to one that is starting again waits for it."""
        with self._changed:
            self._changed.wait_for(lambda: name in self._lives or self._closed or given_up())
            if life := self._lives.get(name):
                life.callers[line] = caller
            return life

    def _leave(self, life: _Life, line: str) -> None:
        life.callers[line].cut()
        with self._changed:
            del life.callers[line]

    def _from_here(self, sock: socket.socket, name: str) -> None:
        line, source = uuid.uuid4().hex, End(sock)
        with sock:
            if callee := self._reach(name, line, source, lambda: False):
                try:
                    ray.get(callee.child.actor.open_line.remote(line))
                    carry(source, FarEnd(callee.child.actor, line))
                except Exception as error:
                    _fail(callee, error)
                self._leave(callee, line)

    def _to_here(self, caller: _Life, line: str, name: str) -> None:
        try:
            with self._dial_self() as sock:
                carry(FarEnd(caller.child.actor, line), End(sock))
        except Exception as error:
            _fail(caller, error)

    def _between(self, caller: _Life, line: str, name: str) -> None:
        source = FarEnd(caller.child.actor, line)
        if callee := self._reach(name, line, source, lambda: caller.over):
            try:
                if cause := ray.get(callee.child.actor.carry_from.remote(source)):
                    _fail(caller, cause)
            except RayError as error:
                _fail(callee, error)
            self._leave(callee, line)


def _fail(life: _Life, cause: BaseException | str) -> None:
    life.child.fail(f"lost a line through Ray: {cause if isinstance(cause, str) else one_line(cause)}")

"""Room on a Ray cluster: placement groups, with a place in each bundle."""

import atexit
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from impasto.runtime.ray.actor import RayProcess, Room, host_of, node_of

_held: set["Group"] = set()


class Cluster:
    """What `connect` gives."""

    def reserve(self, count: int, cpus: float = 1, gpus: float = 0) -> "Group":
        """Ask for `count` places of this size, on as few nodes as will hold them. It does not wait."""
        return Group([(cpus, gpus)] * count)

    def resources(self) -> list[dict[str, float]]:
        """What each living node has in all, by Ray's names: CPU, GPU and so on."""
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]


class Group:
    """It is granted whole or not at all. Until then it is demand that an autoscaler sees."""

    def __init__(self, sizes: Sequence[tuple[float, float]]) -> None:
        """A size is a number of CPUs and one of GPUs."""
        bundles = [
            {name: amount for name, amount in zip(("CPU", "GPU"), size, strict=True) if amount} for size in sizes
        ]
        self._group = placement_group(bundles, "PACK")
        self._lock = threading.Lock()
        self._children: list[RayProcess] = []
        self._settled = threading.Event()
        self._released = False
        rooms = [self.room(index, *size) for index, size in enumerate(sizes)]
        self.places = [RayLauncher(self, room, () if room.bundle else rooms[1:]) for room in rooms]
        _held.add(self)
        self._granted: Future[object] = self._group.ready().future()
        self._granted.add_done_callback(lambda _: self._settled.set())

    def room(self, bundle: int, cpus: float, gpus: float) -> Room:
        """All of a bundle, or a part."""
        return Room(self._group, bundle, cpus, gpus)

    @property
    def is_whole(self) -> bool:
        """Not before it is granted, nor while Ray finds no other node for a bundle whose own was lost."""
        with suppress(Exception):  # the cluster has gone
            return bool(placement_group_table(self._group)["state"] == "CREATED")
        return False

    def wait(self, timeout: float | None = None) -> bool:
        """Whether it has been granted. `release`, from another thread, ends the wait."""
        return self._settled.wait(timeout) and not self._released and self._granted.exception() is None

    def release(self) -> None:
        """Whatever still runs in it is killed."""
        with self._lock:
            if self._released:
                return
            self._released = True
        self._settled.set()
        _held.discard(self)
        for child in self._children:
            child.kill()
        for child in self._children:
            child.abandon()
        with suppress(Exception):  # the cluster has gone, and the group with it
            remove_placement_group(self._group)

    def start(
        self, room: Room, beside: Sequence[Room], module: str, python: str | None, env: Mapping[str, str], lines: int
    ) -> RayProcess:
        with self._lock:
            if self._released:
                raise OSError("its place on the cluster has been given back")
            child = RayProcess(room, beside, module, python, env, lines=lines)
            self._children = [other for other in self._children if not other.is_over] + [child]
            return child

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class RayLauncher:
    """When its node is lost, Ray moves it to another as soon as one has room. A child started meanwhile waits."""

    def __init__(self, group: Group, room: Room, beside: Sequence[Room]) -> None:
        self._group, self._room, self._beside = group, room, beside

    @property
    def host(self) -> str:
        """Empty while it has no node."""
        return host_of(self._room)

    @property
    def node(self) -> str:
        """Ray's id of its node. Nodes may share a host."""
        return node_of(self._room)

    def start(self, module: str, python: str | None, env: Mapping[str, str], lines: int = 0) -> RayProcess:
        return self._group.start(self._room, self._beside, module, python, env, lines)


@atexit.register  # after Ray's own, so it runs first: no thread is then inside Ray when that shuts down
def release_all() -> None:
    for group in list(_held):
        group.release()

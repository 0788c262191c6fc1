"""Reserving resources on a Ray cluster: placement groups, with a launcher for each bundle."""

import atexit
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, Self

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from impasto.runtime.ray.actor import Allocation, RayProcess

_held: set["Reservation"] = set()


class Cluster:
    """The Ray cluster that this process has joined, as `connect` returns it."""

    def reserve(self, count: int, cpus: float = 1, gpus: float = 0) -> "Reservation":
        """Request `count` bundles of this size, on as few nodes as will hold them. Does not wait."""
        return Reservation([(cpus, gpus)] * count)

    def resources(self) -> list[dict[str, float]]:
        """Return each living node's total resources, by Ray's names: CPU, GPU and so on."""
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def pending_groups(self) -> set[str]:
        """Return the ids of the placement groups, of any program, that wait for room."""
        return {id for id, group in placement_group_table().items() if group["state"] == "PENDING"}


class Reservation:
    """A placement group and the children in it. Ray grants it whole; until then, its autoscaler sees it as demand."""

    def __init__(self, sizes: Sequence[tuple[float, float]]) -> None:
        """`sizes` has the CPUs and GPUs of each bundle. The child in the first may start its peers in the others."""
        bundles = [
            {name: amount for name, amount in zip(("CPU", "GPU"), size, strict=True) if amount} for size in sizes
        ]
        self.group = placement_group(bundles, "PACK")
        self._lock = threading.Lock()
        self._children: list[RayProcess] = []
        self._settled = threading.Event()
        self._released = False
        first, *rest = (Allocation(self.group, index, *size) for index, size in enumerate(sizes))
        self.launchers = [RayLauncher(self, first, rest), *(RayLauncher(self, each) for each in rest)]
        _held.add(self)
        self._granted: Future[object] = self.group.ready().future()
        self._granted.add_done_callback(lambda _: self._settled.set())

    @property
    def is_placed(self) -> bool:
        """Whether every bundle has a node. Not before the grant, nor while a lost node has no replacement."""
        with suppress(Exception):  # the cluster has gone
            return bool(placement_group_table(self.group)["state"] == "CREATED")
        return False

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the grant, and return whether it came. `release`, from another thread, ends the wait."""
        return self._settled.wait(timeout) and not self._released and self._granted.exception() is None

    def release(self) -> None:
        """Kill the children that still run, and return the resources to the cluster."""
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
            remove_placement_group(self.group)

    def add_child(self, start: Callable[[], RayProcess]) -> RayProcess:
        """Start a child under the lock, so that `release` cannot miss it."""
        with self._lock:
            if self._released:
                raise OSError("its resources on the cluster have been released")
            child = start()
            self._children = [other for other in self._children if not other.is_finished] + [child]
            return child

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class RayLauncher(NamedTuple):
    """The `Launcher` for an allocation. If its node is lost, a new child waits until Ray finds another node."""

    reservation: Reservation
    allocation: Allocation
    for_peers: Sequence[Allocation] = ()

    @property
    def host(self) -> str:
        return self.allocation.host

    def start(self, module: str, python: str | None, env: Mapping[str, str]) -> RayProcess:
        return self.reservation.add_child(lambda: RayProcess(self.allocation, self.for_peers, module, python, env))


@atexit.register  # after Ray's own handler, so this runs first: no thread is then inside Ray when that shuts down
def release_all() -> None:
    for reservation in list(_held):
        reservation.release()

"""Starting and reaching a graph's processes on a Ray cluster."""

import os
import socket
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from impasto.graph.config.plan import PlacementPlan, ProcessPlan
from impasto.graph.coordinator.launcher import STAGE_MODULE, GraphLauncher
from impasto.graph.spec import CLIENT, ProcessSpec, StageSpec
from impasto.graph.transport.edge import dial_path
from impasto.runtime.ray.actor import Allocation, RayProcess
from impasto.runtime.ray.placement import Reservation
from impasto.runtime.ray.tunnel_registry import TunnelRegistry


class RayGraphLauncher(GraphLauncher):
    """Runs a graph in one placement group, with an actor for each process and rank, and tunnels for its edges."""

    keeps_what_was_sent = False

    def __init__(self, plan: PlacementPlan, cpus: int, client: str) -> None:
        self._plan = plan
        self.addresses = {CLIENT: CLIENT} | {name: each.stages[0] for each in plan.processes for name in each.stages}
        self._tunnels = TunnelRegistry(CLIENT, lambda: dial_path(client))
        # Processes that share one of the graph's GPUs share a bundle, and so a physical GPU.
        keys = [("GPU", *each.gpus) if each.gpus else ("CPU", index) for index, each in enumerate(plan.processes)]
        bundles = Counter(keys)  # the number of processes in each
        self._reservation = Reservation([(count * cpus, int(key[0] == "GPU")) for key, count in bundles.items()])
        self._allocations: dict[str, list[Allocation]] = {}  # for each rank, by the process's first stage
        for process, key in zip(plan.processes, keys, strict=True):
            gpus = (10_000 // bundles[key]) / 10_000 if key[0] == "GPU" else 0  # rounded down to Ray's precision
            allocation = Allocation(self._reservation.group, list(bundles).index(key), cpus, gpus)
            self._allocations.setdefault(process.stages[0], []).append(allocation)
        self._needs = f"{cpus * len(keys)} CPUs and {len(plan.gpus)} GPUs"

    def localize(self, spec: ProcessSpec) -> ProcessSpec:
        """Renumber every GPU as 0, since Ray shows a process only its own."""
        followers = [
            replace(each, gpu=each.gpu and 0, memory_fractions=_of_gpu_0(each.memory_fractions))
            for each in spec.followers
        ]
        stages, fractions = [*map(_on_gpu_0, spec.stages)], _of_gpu_0(spec.memory_fractions)
        return replace(
            spec, stages=stages, memory_fractions=fractions, followers=followers, folder="", workdir=os.getcwd()
        )

    def start(self, process: ProcessPlan, env: Mapping[str, str]) -> RayProcess:
        allocations, edges = self._allocations[process.stages[0]], self._count_edges(process)
        return self._reservation.add_child(lambda: _RayStage(process, env, allocations, self._tunnels, edges))

    def shortage(self) -> str | None:
        if self._reservation.is_placed:
            return None
        return f"is waiting for room in the cluster, where its graph needs {self._needs}"

    def dial(self, address: str) -> socket.socket:
        return self._tunnels.dial(address)

    def close(self) -> None:
        self._tunnels.close()
        self._reservation.release()

    def _count_edges(self, process: ProcessPlan) -> int:
        """Return an upper bound on a process's edges, counting one from the client and one to it for each stage."""
        stages = [self._plan.stages[name] for name in process.stages]
        return sum(2 + len([*each.senders, *each.streamers, *each.targets, *each.stream_to]) for each in stages)


class _RayStage(RayProcess):
    """A stage process on a cluster, which tunnels can reach by name while `wait` runs."""

    def __init__(
        self, plan: ProcessPlan, env: Mapping[str, str], ranks: list[Allocation], tunnels: TunnelRegistry, edges: int
    ) -> None:
        super().__init__(ranks[0], ranks[1:], STAGE_MODULE, plan.python, env, max_tunnels=edges)
        self._name, self._tunnels = plan.stages[0], tunnels

    def wait(self) -> int:
        self.start_settled.wait()
        if self.pid is not None:
            self._tunnels.attach(self._name, self)
        status = super().wait()
        self._tunnels.detach(self._name)
        return status


def _of_gpu_0(fractions: dict[int, float]) -> dict[int, float]:
    return {0: sum(fractions.values())} if fractions else {}


def _on_gpu_0(stage: StageSpec) -> StageSpec:
    device = "cuda:0" if stage.relay.device.startswith("cuda") else stage.relay.device
    return replace(stage, gpu=stage.gpu and 0, relay=replace(stage.relay, device=device))

"""A graph's site on a Ray cluster: one placement group, with an actor for each process and each rank."""

import os
import socket
from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from impasto.graph.config.plan import PlacementPlan, ProcessPlan
from impasto.graph.coordinator.launcher import WORKER, Life
from impasto.graph.spec import CLIENT, ProcessSpec, StageSpec
from impasto.graph.transport.link import dial_path
from impasto.runtime.ray.actor import RayProcess
from impasto.runtime.ray.placement import Group, RayLauncher
from impasto.runtime.ray.tunnel_registry import TunnelRegistry


class OnRay:
    keeps_what_was_sent = False

    def __init__(self, plan: PlacementPlan, cpus: int, client: str) -> None:
        self._plan = plan
        self.addresses = {CLIENT: CLIENT} | {name: each.stages[0] for each in plan.processes for name in each.stages}
        self._switchboard = TunnelRegistry(CLIENT, lambda: dial_path(client))
        # Processes that share one of the graph's GPUs share a bundle, and so a real one.
        homes = [("GPU", *each.gpus) if each.gpus else ("CPU", index) for index, each in enumerate(plan.processes)]
        tenants = Counter(homes)
        self._group = Group([(count * cpus, int(home[0] == "GPU")) for home, count in tenants.items()])
        rooms = [
            self._group.room(list(tenants).index(home), cpus, _share(tenants[home]) if home[0] == "GPU" else 0)
            for home in homes
        ]
        self._places: dict[str, RayLauncher] = {}
        for name in dict.fromkeys(process.stages[0] for process in plan.processes):
            own = [room for room, process in zip(rooms, plan.processes, strict=True) if process.stages[0] == name]
            self._places[name] = RayLauncher(self._group, own[0], own[1:])
        self._needs = f"{cpus * len(homes)} CPUs and {len(plan.gpus)} GPUs"

    def localise(self, spec: ProcessSpec) -> ProcessSpec:
        """Ray shows a process only its own GPU, so that is number 0."""
        followers = [
            replace(each, gpu=each.gpu and 0, memory_fractions=_of_gpu_0(each.memory_fractions))
            for each in spec.followers
        ]
        stages, fractions = [*map(_on_gpu_0, spec.stages)], _of_gpu_0(spec.memory_fractions)
        return replace(
            spec, stages=stages, memory_fractions=fractions, followers=followers, folder="", workdir=os.getcwd()
        )

    def start(self, process: ProcessPlan, env: Mapping[str, str]) -> Life:
        name = process.stages[0]
        child = self._places[name].start(WORKER, process.python, env, lines=self._count_edges(process))
        return _Life(name, child, self._switchboard, self._group, self._needs)

    def dial(self, address: str) -> socket.socket:
        return self._switchboard.dial(address)

    def close(self) -> None:
        self._switchboard.close()
        self._group.release()

    def _count_edges(self, process: ProcessPlan) -> int:
        """At most. Each stage may have one from the client, and one to it."""
        stages = [self._plan.stages[name] for name in process.stages]
        return sum(2 + len([*each.senders, *each.streamers, *each.targets, *each.stream_to]) for each in stages)


class _Life:
    def __init__(self, name: str, child: RayProcess, switchboard: TunnelRegistry, group: Group, needs: str) -> None:
        self._name, self._child, self._switchboard = name, child, switchboard
        self._group, self._needs = group, needs
        self.channel, self.kill = child.channel, child.kill

    @property
    def whereabouts(self) -> dict[str, Any]:
        return {"pid": self._child.pid, "node": self._child.node}

    @property
    def trouble(self) -> str | None:
        return self._child.trouble

    def shortage(self) -> str | None:
        if self._group.is_whole:
            return None
        return f"is waiting for room in the cluster, where its graph needs {self._needs}"

    def wait(self) -> int:
        self._child.placed.wait()
        if self._child.pid is not None:
            self._switchboard.attach(self._name, self._child)
        status = self._child.wait()
        self._switchboard.detach(self._name)
        return status


def _share(tenants: int) -> float:
    """Rounded down to Ray's precision, so that all of them fit."""
    return (10_000 // tenants) / 10_000


def _of_gpu_0(fractions: dict[int, float]) -> dict[int, float]:
    return {0: sum(fractions.values())} if fractions else {}


def _on_gpu_0(stage: StageSpec) -> StageSpec:
    device = "cuda:0" if stage.relay.device.startswith("cuda") else stage.relay.device
    return replace(stage, gpu=stage.gpu and 0, relay=replace(stage.relay, device=device))

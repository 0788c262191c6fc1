"""Placement: which stages share a process, and what each takes of the GPUs and the cores."""

import os
from dataclasses import dataclass
from typing import Any

from impasto.errors import RequestError, one_line
from impasto.graph.config.fields import StageConfig
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.hooks import import_hook
from impasto.graph.spec import CLIENT, RelaySpec, StageSpec
from impasto.runtime.cores import usable_cores

_HOOKS = ("route_fn", "wait_for_fn", "merge_fn", "stream_done_to_fn")


@dataclass(frozen=True)
class ProcessPlan:
    name: str
    stages: list[str]
    tp_rank: int
    gpus: dict[int, float | None]  # its share of each GPU's memory; None unless all its stages there declare one
    threads: int
    python: str | None = None  # of another environment


@dataclass(frozen=True)
class PlacementPlan:
    processes: list[ProcessPlan]
    gpus: dict[int, float]  # the sum of the fractions declared on each
    stages: dict[str, StageSpec]


def make_plan(config: GraphConfig) -> PlacementPlan:
    """Needs no GPU, and imports nothing but the placement policy."""
    ranks = [(name, stages, rank) for name, stages in _groups(config).items() for rank in range(stages[0].tp_size)]
    threads = _threads(config, [stages for _, stages, _ in ranks])
    processes = [
        ProcessPlan(
            name=f"{name}[{rank}]" if stages[0].tp_size > 1 else name,
            stages=[stage.name for stage in stages],
            tp_rank=rank,
            gpus=_shares(stages, rank),
            threads=threads[index],
            python=stages[0].worker_python,
        )
        for index, (name, stages, rank) in enumerate(ranks)
    ]
    plan = PlacementPlan(processes, _booked(config), _specs(config, processes))
    if config.placement.require_memory_fraction_for_colocation:
        _check_colocation(config, plan)
    if config.ray_address is not None:
        _check_for_ray(plan)
    if config.placement_policy:
        policy = import_hook(config.placement_policy, "placement_policy", config.folder)
        try:
            policy(config, plan)
        except Exception as error:
            raise RequestError(f"refused the plan: {one_line(error)}", "placement_policy") from error
    return plan


def _threads(config: GraphConfig, processes: list[list[StageConfig]]) -> list[int]:
    """Each process has one, and each further core goes to the one with the most weight for what it has."""
    if config.ray_address is not None:  # this machine's cores and variables say nothing of a node's
        own = config.env_defaults.get("OMP_NUM_THREADS", "")
        return [int(own) if own.isdecimal() else config.ray_cpus or 1] * len(processes)
    if (given := (config.env_defaults | dict(os.environ)).get("OMP_NUM_THREADS", "")).isdecimal():
        return [int(given)] * len(processes)
    weights = [max(config.core_weights.get(stage.name, 1) for stage in stages) for stages in processes]
    threads = [1] * len(processes)
    for _ in range(usable_cores() - len(processes)):
        threads[max(range(len(threads)), key=lambda index: weights[index] / threads[index])] += 1
    return threads


def _fraction(stage: StageConfig) -> float | None:
    return stage.runtime.resources.total_gpu_memory_fraction


def _groups(config: GraphConfig) -> dict[str, list[StageConfig]]:
    homes = {stage.name: stage.process or stage.name for stage in config.stages}
    for group in config.fused_stages:
        joined, first = {homes[name] for name in group}, homes[group[0]]
        homes = {name: first if home in joined else home for name, home in homes.items()}
    groups: dict[str, list[StageConfig]] = {}
    for stage in config.stages:
        groups.setdefault(homes[stage.name], []).append(stage)
    for stages in groups.values():
        for stage in stages:
            if stage.tp_size > 1 and len(stages) > 1:
                others = ", ".join(other.name for other in stages if other is not stage)
                cause = f"has a process for each rank, so it cannot share one with {others}"
                raise RequestError(f"{cause}; give it its own", f"stages.{stage.name}.process")
            if stage.worker_python != stages[0].worker_python:
                cause = f"differs from that of {stages[0].name}, which shares its process"
                raise RequestError(f"{cause}; give both the same", f"stages.{stage.name}.worker_python")
    return groups


def _shares(stages: list[StageConfig], rank: int) -> dict[int, float | None]:
    fractions: dict[int, list[float]] = {}
    for stage in stages:
        if stage.gpus:
            fractions.setdefault(stage.gpus[rank], []).append(_fraction(stage) or 0)
    return {gpu: round(sum(parts), 9) if all(parts) else None for gpu, parts in fractions.items()}


def _booked(config: GraphConfig) -> dict[int, float]:
    limit, booked = config.placement.max_total_gpu_memory_fraction_per_gpu, {}
    for gpu in sorted({gpu for stage in config.stages for gpu in stage.gpus}):
        parts = {stage.name: part for stage in config.stages if gpu in stage.gpus and (part := _fraction(stage))}
        booked[gpu] = round(sum(parts.values()), 9)
        if booked[gpu] > limit:
            terms = " + ".join(f"{name} {part:g}" for name, part in parts.items())
            cause = f"GPU {gpu} is overbooked: {terms} = {booked[gpu]:g}, over the limit of {limit:g}"
            raise RequestError(f"{cause}; lower a fraction, or move a stage", "placement")
    return booked


def _check_colocation(config: GraphConfig, plan: PlacementPlan) -> None:
    for gpu in plan.gpus:
        tenants = [stage for stage in config.stages if gpu in stage.gpus]
        silent = ", ".join(stage.name for stage in tenants if _fraction(stage) is None)
        if silent and sum(gpu in process.gpus for process in plan.processes) > 1:
            cause = f"{', '.join(stage.name for stage in tenants)} share GPU {gpu} from different processes"
            raise RequestError(f"{cause}; give {silent} a runtime.resources.total_gpu_memory_fraction", "placement")


def _check_for_ray(plan: PlacementPlan) -> None:
    """There a process sees one GPU at most."""
    for process in plan.processes:
        if len(process.gpus) > 1:
            cause = f"has GPUs {', '.join(map(str, process.gpus))}, and on Ray a process has one"
            raise RequestError(f"{cause}; give each GPU's stages their own", f"stages.{process.stages[-1]}.process")
        reached = {"cpu", "mps", *(name for gpu in process.gpus for name in ("cuda", f"cuda:{gpu}"))}
        for name in process.stages:
            if not process.tp_rank and (device := plan.stages[name].relay.device) not in reached:
                cause = f"{device} is not the GPU of its process, which on Ray sees no other"
                raise RequestError(f"{cause}; drop it, or give it that gpu", f"stages.{name}.relay.device")


def _specs(config: GraphConfig, processes: list[ProcessPlan]) -> dict[str, StageSpec]:
    topology, specs = config.topology, {}
    inner = {name for group in config.fused_stages for name in group[:-1]}
    for stage in config.stages:
        name = stage.name
        specs[name] = StageSpec(
            name=name,
            factory=stage.factory,
            arguments=_arguments(config, stage),
            model_path=config.model_path,
            gpu=stage.gpus[0] if stage.gpus else None,
            memory_fraction=_fraction(stage),
            static_fraction=stage.runtime.sglang_server_args.mem_fraction_static,
            relay=_relay(config, stage, processes),
            senders=[CLIENT] if name == topology.entry else topology.senders[name],
            streamers=topology.streamers[name],
            starts_on_chunk=topology.starts_on_chunk(name),
            joins=bool(stage.wait_for),
            targets=stage.next or [CLIENT],
            fused_to=stage.targets[0] if name in inner else None,
            stream_to=stage.stream_to,
            hooks={field: path for field in _HOOKS if (path := getattr(stage, field))},
            projections=stage.project_payload,
            tp_size=stage.tp_size,
        )
    return specs


def _arguments(config: GraphConfig, stage: StageConfig) -> dict[str, Any]:
    mapped = {
        keyword: value for key, keyword in stage.runtime_arg_map.items() if (value := getattr(stage.runtime, key))
    }
    parallel = config.tensor_parallel_args(stage) if stage.tp_size > 1 else {}
    return stage.factory_args | parallel | mapped | config.runtime_overrides.get(stage.name, {})


def _relay(config: GraphConfig, stage: StageConfig, processes: list[ProcessPlan]) -> RelaySpec:
    relay = stage.relay
    place = next(index for index, process in enumerate(processes) if stage.name in process.stages)
    rank, world_size = place if relay.rank is None else relay.rank, relay.world_size or len(processes)
    if rank >= world_size:
        cause = f"rank {rank} is outside a world_size of {world_size}"
        raise RequestError(f"{cause}; give both, or neither", f"stages.{stage.name}.relay")
    device = relay.device or (f"cuda:{stage.gpus[0]}" if stage.gpus else "cpu")
    size = relay.slot_size_mb * 2**20
    return RelaySpec(config.relay_backend, size, relay.credits, rank, world_size, device, relay.device is not None)

"""The placement plan: which stages share a process, and how GPUs and CPU cores are divided among processes."""

import os
from dataclasses import dataclass

from impasto.errors import RequestError, one_line
from impasto.graph.config.fields import StageConfig
from impasto.graph.config.graph_config import GraphConfig
from impasto.graph.hooks import import_hook
from impasto.graph.spec import CLIENT, RelaySpec, StageSpec
from impasto.runtime.host import usable_cores

_HOOKS = ("route_fn", "wait_for_fn", "merge_fn", "stream_done_to_fn")


@dataclass(frozen=True)
class ProcessPlan:
    """One process of a graph: its stages, its tensor-parallel rank and its resources."""

    name: str
    stages: list[str]
    tp_rank: int
    gpus: dict[int, float | None]  # VRAM fraction by GPU; None unless all its stages there declare one
    threads: int
    python: str | None = None  # the interpreter, if the process runs in another environment


@dataclass(frozen=True)
class PlacementPlan:
    """A graph's processes and GPU use, and the resolved spec of each stage."""

    processes: list[ProcessPlan]
    gpus: dict[int, float]  # the sum of the VRAM fractions declared on each GPU
    stages: dict[str, StageSpec]


def make_plan(config: GraphConfig) -> PlacementPlan:
    """Build and validate the placement plan. This needs no GPU, and imports only the placement policy."""
    groups = _stages_by_process(config)
    ranks = [(name, stages, rank) for name, stages in groups.items() for rank in range(stages[0].tp_size)]
    threads = _thread_counts(config, [stages for _, stages, _ in ranks])
    processes = [
        ProcessPlan(
            name=f"{name}[{rank}]" if stages[0].tp_size > 1 else name,
            stages=[stage.name for stage in stages],
            tp_rank=rank,
            gpus=_gpu_fractions(stages, rank),
            threads=threads[index],
            python=stages[0].worker_python,
        )
        for index, (name, stages, rank) in enumerate(ranks)
    ]
    plan = PlacementPlan(processes, _gpu_totals(config), _stage_specs(config, processes))
    if config.placement.require_memory_fraction_for_colocation:
        _validate_colocation(config, plan)
    if config.ray_address is not None:
        _validate_for_ray(plan)
    if config.placement_policy:
        policy = import_hook(config.placement_policy, "placement_policy", config.folder)
        try:
            policy(config, plan)
        except Exception as error:
            raise RequestError(f"refused the plan: {one_line(error)}", "placement_policy") from error
    return plan


def _thread_counts(config: GraphConfig, processes: list[list[StageConfig]]) -> list[int]:
    """Give each process one core, and each remaining core to the process with the most weight per core."""
    if config.ray_address is not None:  # a node's cores and environment differ from this machine's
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


def _stages_by_process(config: GraphConfig) -> dict[str, list[StageConfig]]:
    process_of = {stage.name: stage.process or stage.name for stage in config.stages}
    for group in config.fused_stages:
        joined, first = {process_of[name] for name in group}, process_of[group[0]]
        process_of = {name: first if process in joined else process for name, process in process_of.items()}
    groups: dict[str, list[StageConfig]] = {}
    for stage in config.stages:
        groups.setdefault(process_of[stage.name], []).append(stage)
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


def _gpu_fractions(stages: list[StageConfig], rank: int) -> dict[int, float | None]:
    fractions: dict[int, list[float]] = {}
    for stage in stages:
        if stage.gpus:
            fractions.setdefault(stage.gpus[rank], []).append(_fraction(stage) or 0)
    return {gpu: round(sum(parts), 9) if all(parts) else None for gpu, parts in fractions.items()}


def _gpu_totals(config: GraphConfig) -> dict[int, float]:
    limit, totals = config.placement.max_total_gpu_memory_fraction_per_gpu, {}
    for gpu in sorted({gpu for stage in config.stages for gpu in stage.gpus}):
        parts = {stage.name: part for stage in config.stages if gpu in stage.gpus and (part := _fraction(stage))}
        totals[gpu] = round(sum(parts.values()), 9)
        if totals[gpu] > limit:
            terms = " + ".join(f"{name} {part:g}" for name, part in parts.items())
            cause = f"GPU {gpu} is overbooked: {terms} = {totals[gpu]:g}, over the limit of {limit:g}"
            raise RequestError(f"{cause}; lower a fraction, or move a stage", "placement")
    return totals


def _validate_colocation(config: GraphConfig, plan: PlacementPlan) -> None:
    for gpu in plan.gpus:
        colocated = [stage for stage in config.stages if gpu in stage.gpus]
        undeclared = ", ".join(stage.name for stage in colocated if _fraction(stage) is None)
        if undeclared and sum(gpu in process.gpus for process in plan.processes) > 1:
            cause = f"{', '.join(stage.name for stage in colocated)} share GPU {gpu} from different processes"
            raise RequestError(f"{cause}; give {undeclared} a runtime.resources.total_gpu_memory_fraction", "placement")


def _validate_for_ray(plan: PlacementPlan) -> None:
    """Refuse a plan in which a process uses more than one GPU, as a Ray actor sees at most one."""
    for process in plan.processes:
        if len(process.gpus) > 1:
            cause = f"has GPUs {', '.join(map(str, process.gpus))}, and on Ray a process has one"
            raise RequestError(f"{cause}; give each GPU's stages their own", f"stages.{process.stages[-1]}.process")
        visible = {"cpu", "mps", *(name for gpu in process.gpus for name in ("cuda", f"cuda:{gpu}"))}
        for name in process.stages:
            if not process.tp_rank and (device := plan.stages[name].relay.device) not in visible:
                cause = f"{device} is not the GPU of its process, which on Ray sees no other"
                raise RequestError(f"{cause}; drop it, or give it that gpu", f"stages.{name}.relay.device")


def _stage_specs(config: GraphConfig, processes: list[ProcessPlan]) -> dict[str, StageSpec]:
    topology, specs = config.topology, {}
    fused_senders = {name for group in config.fused_stages for name in group[:-1]}
    for stage in config.stages:
        name = stage.name
        specs[name] = StageSpec(
            name=name,
            factory=stage.factory,
            arguments=_factory_arguments(config, stage),
            model_path=config.model_path,
            gpu=stage.gpus[0] if stage.gpus else None,
            memory_fraction=_fraction(stage),
            static_fraction=stage.runtime.sglang_server_args.mem_fraction_static,
            relay=_relay_spec(config, stage, processes),
            senders=[CLIENT] if name == topology.entry else topology.senders[name],
            streamers=topology.streamers[name],
            starts_on_chunk=topology.starts_on_chunk(name),
            joins=bool(stage.wait_for),
            targets=stage.next or [CLIENT],
            fused_to=stage.targets[0] if name in fused_senders else None,
            stream_to=stage.stream_to,
            hooks={field: path for field in _HOOKS if (path := getattr(stage, field))},
            projections=stage.project_payload,
            tp_size=stage.tp_size,
        )
    return specs


def _factory_arguments(config: GraphConfig, stage: StageConfig) -> dict[str, object]:
    mapped = {
        keyword: value for key, keyword in stage.runtime_arg_map.items() if (value := getattr(stage.runtime, key))
    }
    parallel = config.tensor_parallel_args(stage) if stage.tp_size > 1 else {}
    return stage.factory_args | parallel | mapped | config.runtime_overrides.get(stage.name, {})


def _relay_spec(config: GraphConfig, stage: StageConfig, processes: list[ProcessPlan]) -> RelaySpec:
    relay = stage.relay
    default_rank = next(index for index, process in enumerate(processes) if stage.name in process.stages)
    rank, world_size = default_rank if relay.rank is None else relay.rank, relay.world_size or len(processes)
    if rank >= world_size:
        cause = f"rank {rank} is outside a world_size of {world_size}"
        raise RequestError(f"{cause}; give both, or neither", f"stages.{stage.name}.relay")
    device = relay.device or (f"cuda:{stage.gpus[0]}" if stage.gpus else "cpu")
    size = relay.slot_size_mb * 2**20
    return RelaySpec(config.relay_backend, size, relay.credits, rank, world_size, device, relay.device is not None)

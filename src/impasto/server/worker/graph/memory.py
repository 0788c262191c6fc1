"""The memory that a stage graph needs beside other models. Only its declared fractions are known before it loads."""

from collections import Counter

from impasto.graph.config.load import load_config
from impasto.graph.config.plan import PlacementPlan, make_plan
from impasto.graph.graph import Graph
from impasto.graph.spec import VRAM
from impasto.server.protocol import RAY_CPUS, RAY_GPUS, Data, MemoryUse, Survey

_WORKING_SHARE = 0.25  # of what a graph holds once it has loaded, as its stages do not estimate their requests


def survey_graph(replicas: list[Data], default_gpu: int | None = None) -> Survey:
    """Return a graph's devices. `default_gpu` is that of the stages that are given none, if it is not the CPU."""
    config = load_config(replicas[0]["graph"], **replicas[0]["overrides"])
    plan = make_plan(config)
    if config.ray_address is not None:
        cpus = (config.ray_cpus or 1) * len(plan.processes)
        return Survey([[RAY_CPUS, RAY_GPUS] for _ in replicas], MemoryUse([cpus, len(plan.gpus)]))
    if not (gpus := _gpus_of(plan, default_gpu)):
        return Survey([["cpu"] for _ in replicas], MemoryUse([None]))
    from impasto.models.devices import choose_device, usable_bytes  # a graph on the CPU may have no torch

    span = max(plan.gpus, default=-1) + 1  # each replica numbers its own GPUs from 0
    devices = [[f"cuda:{number * span + gpu}" for gpu in gpus] for number in range(len(replicas))]
    capacity = {name: usable_bytes(choose_device(name)) for each in devices for name in each}
    return Survey(devices, MemoryUse([None] * len(gpus)), capacity)


def measure_graph(graph: Graph, default_gpu: int | None = None) -> MemoryUse:
    """Return what a loaded graph holds, with room for its requests. A process with a declared fraction takes that."""
    import psutil

    worker = psutil.Process()
    resident = sum(process.memory_info().rss for process in (worker, *worker.children(recursive=True)))
    if not (gpus := _gpus_of(graph.plan, default_gpu)):
        return MemoryUse([int(resident * (1 + _WORKING_SHARE))])
    import torch

    from impasto.models.devices import context_bytes

    stats, held = graph.stats(), Counter[int | None]()
    for process in graph.plan.processes:
        measured = int(max(stats[stage].get(VRAM, 0) for stage in process.stages) * (1 + _WORKING_SHARE))
        for gpu, fraction in (process.gpus or ({} if default_gpu is None else {default_gpu: None})).items():
            declared = fraction and int(fraction * torch.cuda.get_device_properties(gpu).total_memory)
            held[gpu] += declared or measured + context_bytes(torch.device("cuda", gpu))
    return MemoryUse([held[gpu] for gpu in gpus], host=resident)


def _gpus_of(plan: PlacementPlan, default_gpu: int | None) -> list[int]:
    uses_default = default_gpu is not None and not all(process.gpus for process in plan.processes)
    return sorted({*plan.gpus, *([default_gpu] if default_gpu is not None and uses_default else [])})

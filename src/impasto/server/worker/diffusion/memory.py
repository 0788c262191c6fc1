"""The memory that an engine needs beside other models: estimated from its configs, and measured once it has loaded."""

import functools
from dataclasses import replace

import psutil
import torch

from impasto.distributed.dims import ParallelDims, device_of
from impasto.engine.costs import Costs
from impasto.engine.processor import RequestProcessor
from impasto.models.cost.dimensions import Dimensions
from impasto.models.cost.work import PROBE_BYTES
from impasto.models.devices import choose_device, context_bytes, release_memory, usable_bytes
from impasto.models.memory.footprint import Footprint
from impasto.models.memory.planner import USABLE_SHARE, planner_for
from impasto.models.sampling.resolve import ResolvedRequest
from impasto.options import OFFLOAD_FIELDS, ModelOptions
from impasto.server.protocol import Data, MemoryUse, Survey

_LIBRARIES = psutil.Process().memory_info().rss  # what a worker takes of the host before it loads anything


def survey_engine(processor: RequestProcessor, replicas: list[Data], cap: int | None) -> Survey:
    """Estimate a model's needs, with the offload that it would choose if it had its device to itself."""
    devices = [_devices_of(processor, options) for options in replicas]
    capacity = {str(device): usable_bytes(device) for each in devices for device in each if device.type == "cuda"}
    names, first = [[*map(str, each)] for each in devices], devices[0][0]
    unknown = Survey(names, MemoryUse([None] * len(devices[0])), capacity, torch.cuda.device_count())
    if not processor.checkpoint.components:
        return unknown
    most = min(capacity[str(first)], cap or capacity[str(first)]) if capacity else None
    planner = planner_for(processor.checkpoint, {}, None, processor.dims.tensor, processor.loras.initial, most)
    if planner.footprint.unknown:
        return unknown
    plan = planner.plan(measure=True)
    if plan.refusal and processor.checkpoint.options.auto_offload:
        raise planner.refusal(plan)
    weights = planner.footprint.peak(plan.options, "weights")
    working = int((plan.device_bytes - weights) / USABLE_SHARE)
    overhead = context_bytes(first) if capacity else _LIBRARIES
    use = _use_of(weights + overhead, working, working, planner.footprint, plan.options, processor.dims)
    return Survey(names, use, capacity, unknown.gpus)


class EngineMemory:
    """Measures a loaded engine, and keeps it within the share of its device that the server gives it."""

    def __init__(self, processor: RequestProcessor, costs: Costs, default: Dimensions, device_bytes: int) -> None:
        """`default` is the size of a request that gives none, and `device_bytes` the most that the model can have."""
        self._estimator, self._budget = costs.estimator, costs.budget
        options = processor.checkpoint.options
        self._device = device = choose_device(options.device)
        footprint = None
        if device.type == "cuda" and any(getattr(options, field) for field in OFFLOAD_FIELDS):
            footprint = Footprint(processor.checkpoint, device, {}, None, processor.dims.tensor)
        self._weights, peak = _measure(device, footprint.peak(options, "weights") if footprint else 0)
        measured = peak - self._weights  # a small peak may be that of timing the device, and not of the warm-up
        working = max(measured if measured > PROBE_BYTES else 0, self._working_for(default, runs=1))
        batch = max(working, self._working_for(default, runs=max(2, options.batching_max_size)))
        self.use = _use_of(self._weights, working, batch, footprint, options, processor.dims)
        self.set_share(working, device_bytes)

    def set_share(self, working: int, device_bytes: int) -> None:
        self._most = max(0, device_bytes - self._weights)
        self._budget.limit(now=min(working, self._most), most=self._most)

    def lacking(self, call: ResolvedRequest, reserved: int) -> int | None:
        """Return the working memory that a request needs, if that is more than is reserved for it.

        The share may be larger for another job's sake, but it shrinks when that job ends.
        """
        working = min(self._working_for(self._estimator.dimensions_of(call), 1, call), self._most)
        return working if working > reserved else None

    def _working_for(self, dimensions: Dimensions, runs: int, call: ResolvedRequest | None = None) -> int:
        """A decode counts whole, since one that falls back on tiles for a neighbour's sake gives another output."""
        cost = self._estimator.cost(dimensions, call)
        cost = replace(cost, decode=max(cost.decode, self._estimator.whole_decode(dimensions)))
        need = self._budget.need([cost] * runs, cost.output * max(runs, dimensions.outputs))
        return int((need.device if self._device.type == "cuda" else need.host) / USABLE_SHARE)


def _devices_of(processor: RequestProcessor, given: Data) -> list[torch.device]:
    """Return the devices of a replica's ranks. `given` are its options, which differ from the first's only in those."""
    gpu_ids = given.get("gpu_ids")
    own = {"gpu_ids": gpu_ids, "device": f"cuda:{gpu_ids[0]}" if gpu_ids else given.get("device", "auto")}
    return [
        device_of(rank, processor.checkpoint.options.model_copy(update=own)) for rank in range(processor.dims.ranks)
    ]


def _measure(device: torch.device, uploaded: int) -> tuple[int, int]:
    """Return what the process holds of its device, and its peak. With offload, it has room to upload its weights."""
    release_memory(device)
    if device.type != "cuda":
        held = psutil.Process().memory_info().rss
        return (held + (torch.mps.driver_allocated_memory() if device.type == "mps" else 0),) * 2
    context = context_bytes(device)
    return max(uploaded, torch.cuda.memory_reserved(device)) + context, torch.cuda.max_memory_reserved(device) + context


def _use_of(
    weights: int, working: int, batch: int, footprint: Footprint | None, options: ModelOptions, dims: ParallelDims
) -> MemoryUse:
    """Describe a replica by its first rank, which holds the most."""
    make = functools.partial(MemoryUse, [weights] * dims.ranks, working, batch)
    if (device := choose_device(options.device)).type != "cuda":
        return make()
    context, offloaded = context_bytes(device), footprint.host_bytes(options) if footprint else 0
    if dims.tensor > 1:  # sharded weights cannot sleep
        return make(host=offloaded * dims.ranks)
    whole = sum(each.size for each in footprint.weights(options)) if footprint else weights - context
    return make(host=offloaded * dims.ranks, asleep=context, host_asleep=whole * dims.ranks)

"""The residency manager, which runs the policy for the pools of all models."""

import asyncio
import functools
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from impasto.errors import ImpastoError, RequestError
from impasto.runtime.ray.connection import connect
from impasto.server.logs import log
from impasto.server.options import ServeOptions
from impasto.server.pool.residency.needs import HOST, IN_HOST_MEMORY, ModelNeeds, divide, oversubscribed
from impasto.server.pool.residency.policy import Residency, ResidencyPolicy
from impasto.server.pool.residency.pool import SwappablePool
from impasto.server.pool.residency.survey import survey_models
from impasto.server.protocol import RAY_CPUS, RAY_GPUS, Survey
from impasto.utils.host_memory import host_memory

if TYPE_CHECKING:
    from impasto.runtime.ray.placement import Cluster

_HOST_SHARE = 0.9  # of the available memory; the rest is for the processes themselves, uploads and outputs
_CLUSTER_INTERVAL = 3  # seconds between looks at a cluster, while a model waits for it
_GIB = 2**30
_DONE = {"resident": "Swapped in", "asleep": "Went to sleep in host memory", "unloaded": "Unloaded"}


class ResidencyManager:
    """Surveys the models, loads each once, and then plans again whenever a pool has changed."""

    def __init__(self, options: ServeOptions, pools: Mapping[SwappablePool, ServeOptions]) -> None:
        """`pools` has each model's own options."""
        self._options, self._model_options = options, pools
        self._pools = sorted(pools, key=lambda pool: not pools[pool].pinned)  # in the order of their first loads
        self._policy = ResidencyPolicy([pool.model_state for pool in self._pools], {}, time.monotonic)
        self._flags: dict[str, str] = {}  # by resource, the option that caps it
        self._changed = asyncio.Event()
        self._has_loaded: set[SwappablePool] = set()
        self._is_starting = True
        self._unused_gpus: list[str] = []  # of this machine, by any model

    async def run(self) -> None:
        if self._options.caps_memory and all(options.ray_address for options in self._model_options.values()):
            field = "max_device_memory_gb" if self._options.max_device_memory_gb else "max_host_memory_gb"
            raise RequestError("has no effect on Ray, where each replica reserves whole GPUs and CPUs; drop it", field)
        address = next(filter(None, (options.ray_address for options in self._model_options.values())), None)
        cluster = await asyncio.to_thread(connect, address) if address else None
        if not await self._survey(cluster):
            await asyncio.Future()  # the pool of the model at fault ends the server, with an error that names it
        await asyncio.gather(self._plan_forever(), *([self._watch_cluster(cluster)] if cluster else []))

    async def _survey(self, cluster: "Cluster | None") -> bool:
        """Learn the capacities and each model's needs. Return whether every model can fit."""
        cap = None if (gigabytes := self._options.max_device_memory_gb) is None else int(gigabytes * _GIB)
        surveys = await survey_models([pool.specs for pool in self._pools], cap)
        self._set_capacity([survey for survey in surveys if isinstance(survey, Survey)], cap)
        if cluster:
            self._policy.capacity |= await asyncio.to_thread(_capacity_of, cluster)
        for pool, survey in zip(self._pools, surveys, strict=True):
            try:
                if isinstance(survey, ImpastoError):
                    raise survey
                is_pinned, is_host_capped = self._model_options[pool].pinned, HOST in self._flags
                pool.needs = ModelNeeds(survey, pool.specs.min_replicas, is_pinned, is_host_capped)
                pool.needs.check(self._policy.capacity, self._flags)
            except ImpastoError as error:
                pool.moves.put_nowait(error)
                return False
            pool.notify = self._changed.set
            pool.on_moved = functools.partial(self._on_moved, pool)
            pool.on_measured = functools.partial(self._on_measured, pool)
            pool.waits_for_stuck_model = functools.partial(self._waits_for_stuck_model, pool)
        self._divide()
        # A model with no estimate has its devices to itself while it first loads, so it goes before the others.
        self._pools.sort(key=lambda pool: (not pool.needs.is_pinned, None not in pool.needs.use.weights))
        return True

    def _set_capacity(self, surveys: list[Survey], cap: int | None) -> None:
        capacity = self._policy.capacity
        for survey in surveys:
            capacity |= survey.capacity
        gpus = (f"cuda:{number}" for number in range(max((survey.gpus for survey in surveys), default=0)))
        self._unused_gpus = [gpu for gpu in gpus if gpu not in capacity]
        for device in [*capacity, *IN_HOST_MEMORY]:
            if cap is not None and cap < capacity.get(device, math.inf):
                capacity[device], self._flags[device] = cap, "--max-device-memory-gb"
        if (gigabytes := self._options.max_host_memory_gb) is None:
            capacity[HOST] = int(_HOST_SHARE * host_memory().available)
        else:
            capacity[HOST], self._flags[HOST] = int(gigabytes * _GIB), "--max-host-memory-gb"

    def _divide(self) -> None:
        divide(self._policy.capacity, [pool.needs for pool in self._pools])

    async def _plan_forever(self) -> None:
        while True:
            self._changed.clear()
            delay = self._plan() - time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(delay) else delay):
                    await self._changed.wait()

    def _plan(self) -> float:
        new = (pool for pool in self._pools if pool.description is None)
        next_to_load = next(
            (pool for pool in new if not (pool.needs.awaits_nodes and pool.model_state.is_in_place)), None
        )
        if self._is_starting:
            self._plan_startup(is_over=not (next_to_load or any(pool.model_state.target for pool in self._pools)))
        for pool in self._pools:
            pool.report(is_next_to_load=pool is next_to_load)
        next_plan = self._policy.plan()
        for pool in self._pools:
            pool.apply_plan()
        return next_plan

    def _plan_startup(self, is_over: bool) -> None:
        """Keep stored jobs from beginning on a model that may have to leave for another's first load."""
        scarce = oversubscribed(self._policy.capacity, [pool.needs for pool in self._pools])
        for pool in self._pools:
            may_leave = not (pool.needs.is_pinned or scarce.isdisjoint(pool.model_state.needs))
            pool.defers_stored_jobs = may_leave and not is_over
        if not is_over:
            return
        self._is_starting = False
        for pool in self._pools:  # those that left for another's first load may fit after all
            pool.preloads = True
        if self._unused_gpus and (shared := sorted(name for name in scarce if name.startswith("cuda:"))):
            advice = f"To keep them resident, give one of them `device: {self._unused_gpus[0]}`, which no model uses"
            log.warning("The models on %s do not fit together, and will take turns. %s", ", ".join(shared), advice)

    def _waits_for_stuck_model(self, pool: SwappablePool) -> bool:
        stuck = [each.model_state for each in self._pools if each.stuck and each.model_state.is_running]
        return self._policy.must_wait_for(pool.model_state, stuck)

    def _on_measured(self, measured: SwappablePool) -> None:
        self._divide()
        for pool in self._pools:
            # Until it has loaded, a model on a GPU may still choose offload that fits beside the pinned ones.
            if pool is measured or (measured.needs.is_pinned and pool.needs.devices[0][0] in IN_HOST_MEMORY):
                try:
                    pool.needs.check(pool.needs.ceiling, self._flags, pool.needs.ceiling != self._policy.capacity)
                except ImpastoError as error:
                    pool.moves.put_nowait(error)

    def _on_moved(self, pool: SwappablePool, reached: Residency) -> None:
        is_swap, model = pool in self._has_loaded, pool.model_state
        direction = "in" if reached == "resident" else "out" if model.residency == "resident" else None
        seconds = self._policy.finish(model, reached, is_swap)
        if is_swap and direction:
            pool.swaps[direction] += 1
            pool.swap_seconds[direction] += seconds
        if is_swap:
            log.info("%s in %.1f s", _DONE[reached], seconds)
        if pool.description is not None:
            self._has_loaded.add(pool)
        self._changed.set()

    async def _watch_cluster(self, cluster: "Cluster") -> None:
        """Follow the cluster's size, and notice bundles that fit its totals and yet find no node."""
        pools = [pool for pool in self._pools if pool.needs.is_on_ray]
        older, last = await asyncio.to_thread(cluster.pending_groups), set[str]()
        while True:
            await asyncio.sleep(_CLUSTER_INTERVAL)
            if not any(pool.unfinished or pool.model_state.target or pool.description is None for pool in pools):
                continue
            pending = await asyncio.to_thread(cluster.pending_groups)
            loading = [pool for pool in pools if pool.awaits_first_replica]
            unplaced = (pending & last) - older
            for pool in loading if unplaced else ():
                pool.on_no_room()
            older, last = older | unplaced if loading else pending, pending
            capacity = await asyncio.to_thread(_capacity_of, cluster)
            if not capacity.items() <= self._policy.capacity.items():
                self._policy.capacity |= capacity
                for pool in pools:
                    pool.needs.needs_whole_cluster = pool.needs.found_no_node = False
                self._divide()
                self._changed.set()


def _capacity_of(cluster: "Cluster") -> dict[str, int]:
    nodes = cluster.resources()
    return {name: int(sum(node.get(key, 0) for node in nodes)) for name, key in ((RAY_CPUS, "CPU"), (RAY_GPUS, "GPU"))}

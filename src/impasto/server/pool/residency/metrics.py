"""The Prometheus metrics of a model's residency."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.server.pool.residency.pool import SwappablePool
from impasto.server.protocol import RAY_CPUS, RAY_GPUS

_STATES = ("resident", "asleep", "unloaded", "swapping_in", "swapping_out")


class ResidencyMetrics(Collector):
    """Collects where a model is, what it holds, and its swaps."""

    def __init__(self, pool: SwappablePool) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        pool = self._pool
        residency = GaugeMetricFamily("impasto_residency", "1 for the place where the model is", labels=["state"])
        for state in _STATES:
            residency.add_metric([state], state == pool.residency)
        reserved = GaugeMetricFamily("impasto_reserved_bytes", "Memory that is set aside for it", labels=["device"])
        for device, size in pool.model_state.held.items():
            if device not in (RAY_CPUS, RAY_GPUS):
                reserved.add_metric([device], size)
        swaps = CounterMetricFamily("impasto_swaps", "Moves onto its devices, and off them", labels=["direction"])
        seconds = CounterMetricFamily("impasto_swap_seconds", "Time that those moves took", labels=["direction"])
        for direction, count in pool.swaps.items():
            swaps.add_metric([direction], count)
            seconds.add_metric([direction], pool.swap_seconds[direction])
        yield from (residency, reserved, swaps, seconds)

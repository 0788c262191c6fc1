"""The Prometheus metrics of one model."""

import asyncio
import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.server.errors import ApiError
from impasto.server.pool.replica import Replica
from impasto.server.pool.replica_pool import ReplicaPool
from impasto.server.protocol import Data

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, float("inf"))
_STATS_TIMEOUT = 5  # seconds that a scrape waits for a worker, before it omits that worker's metrics
_STAGE_METRICS: tuple[tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str, str], ...] = (
    ("count", CounterMetricFamily, "requests", "Requests that a stage has run"),
    ("errors", CounterMetricFamily, "errors", "Requests that failed in a stage"),
    ("seconds", CounterMetricFamily, "run_seconds", "Time that requests spent inside a stage"),
    ("queue_seconds", CounterMetricFamily, "wait_seconds", "Time that requests waited for a stage"),
    ("queue", GaugeMetricFamily, "queued", "Requests that wait for a stage"),
    ("running", GaugeMetricFamily, "running", "Requests inside a stage"),
    ("restarts", CounterMetricFamily, "restarts", "Deaths of a stage's process"),
    ("ready", GaugeMetricFamily, "up", "Whether a stage is ready"),
)


class Metrics(Collector):
    """Counts a model's jobs in the HTTP process, and collects its pool's and workers' figures at each scrape."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self._stats: dict[Replica, Data] = {}
        prometheus.disable_created_metrics()
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        counter = functools.partial(prometheus.Counter, namespace="impasto", registry=self.registry)
        timer = functools.partial(prometheus.Histogram, namespace="impasto", registry=self.registry, buckets=_SECONDS)
        self._jobs = counter("jobs", "Jobs that have ended", ["task", "outcome"])
        self._calls = counter("denoiser_calls", "Denoiser calls of completed jobs", ["how"])
        self._blocks = counter("blocks", "Transformer blocks of completed jobs", ["how"])
        self._interrupted = counter("interrupted_jobs", "Completed jobs that had been interrupted", ["how"])
        self._seconds = timer("job_seconds", "From a job's acceptance to its completion", ["task"])
        self._stages = timer("stage_seconds", "Time that a job spent in a stage", ["stage"])

    @contextmanager
    def job(self, task: str) -> Iterator[None]:
        started, outcome = time.monotonic(), "cancelled"
        try:
            yield
            outcome = "completed"
            self._seconds.labels(task).observe(time.monotonic() - started)
        except Exception as error:
            outcome = "refused" if isinstance(error, ApiError) and error.status < 500 else "failed"
            raise
        finally:
            self._jobs.labels(task, outcome).inc()

    def observe(self, report: Data) -> None:
        for stage, milliseconds in report.get("stages", {}).items():
            self._stages.labels(stage).observe(milliseconds / 1000)
        for counter, name in ((self._calls, "denoiser_calls"), (self._blocks, "blocks")):
            computed, total = report.get(f"{name}_computed", 0), report.get(f"{name}_total", 0)
            restored = report.get(f"{name}_restored", 0)
            counter.labels("computed").inc(computed)
            counter.labels("restored").inc(restored)
            counter.labels("skipped").inc(max(0, total - computed - restored))
        if (step := report.get("resumed_from_step")) is not None:
            self._interrupted.labels(
                "resumed" if step or report.get("denoiser_calls_restored") else "started_over"
            ).inc()

    async def refresh(self) -> None:
        """Ask the workers for their figures, before a scrape."""
        replicas = list(self._pool.replicas.values())
        replies = await asyncio.gather(*(replica.stats(_STATS_TIMEOUT) for replica in replicas))
        self._stats = {replica: stats or {} for replica, stats in zip(replicas, replies, strict=True)}

    def collect(self) -> Iterator[Metric]:
        pool = self._pool
        warm = any(replica.worker.ready for replica in pool.replicas.values())
        yield GaugeMetricFamily("impasto_worker_up", "Whether a warm worker lives", warm)
        yield GaugeMetricFamily("impasto_asleep", "Whether the server is asleep", pool.asleep)
        yield CounterMetricFamily("impasto_worker_deaths", "Workers that have died", pool.deaths)
        yield CounterMetricFamily("impasto_worker_replacements", "Workers killed for cancelled work", pool.replacements)
        yield GaugeMetricFamily("impasto_queue_jobs", "Jobs accepted and unfinished", pool.unfinished)
        yield GaugeMetricFamily("impasto_held_jobs", "Jobs that no worker has been given yet", pool.held)
        replica_counts = GaugeMetricFamily("impasto_replicas", "Copies of the model", labels=["state"])
        for state, count in pool.replica_counts.items():
            replica_counts.add_metric([state], count)
        yield replica_counts
        # These are labelled by replica and not summed, because a restarted worker's counters begin again at zero.
        yield from merged(
            ({"replica": str(replica.number)} if pool.specs.pooled else {}, _replica_metrics(replica, stats))
            for replica, stats in self._stats.items()
        )


def merged(sources: Iterable[tuple[Mapping[str, str], Iterable[Metric]]]) -> Iterable[Metric]:
    """Join the families of several sources by name, and give each source's samples its labels."""
    families: dict[str, Metric] = {}
    for labels, source in sources:
        for family in source:
            samples, family.samples = family.samples, []
            joined = families.setdefault(family.name, family)
            joined.samples += [sample._replace(labels={**sample.labels, **labels}) for sample in samples]
    return families.values()


def _replica_metrics(replica: Replica, stats: Data) -> Iterator[Metric]:
    yield GaugeMetricFamily("impasto_replica_jobs", "Jobs that a replica has", len(replica.running))
    yield CounterMetricFamily("impasto_replica_completed", "Jobs that a replica has completed", replica.completed)
    for name, description in (("active", "Runs on the device"), ("queued", "Runs that wait for the device")):
        if name in stats:
            yield GaugeMetricFamily(f"impasto_{name}_runs", description, stats[name])
    if (sizes := stats.get("batch_sizes")) is not None:
        buckets = [(str(top).replace("inf", "+Inf"), sum(sizes[n] for n in sizes if n <= top)) for top in _BATCHES]
        total = sum(size * count for size, count in sizes.items())
        yield HistogramMetricFamily("impasto_batch_size", "Runs in one denoiser call", buckets, total)
    if inputs := stats.get("decoded_inputs"):
        yield GaugeMetricFamily("impasto_decoded_input_bytes", "Decoded inputs of unfinished jobs", inputs["bytes"])
        yield GaugeMetricFamily("impasto_undecoded_jobs", "Jobs whose files wait to be decoded", inputs["waiting"])
    if cache := stats.get("embedding_cache"):
        for name in ("hits", "misses"):
            yield CounterMetricFamily(f"impasto_embedding_cache_{name}", f"Text embedding {name}", cache[name])
        yield GaugeMetricFamily("impasto_embedding_cache_bytes", "Text embeddings held", cache["bytes"])
    memory = GaugeMetricFamily("impasto_memory_bytes", "The device's memory, or the worker's", labels=["kind"])
    for name, megabytes in stats.get("memory", {}).items():
        memory.add_metric([name.removesuffix("_mb")], round(megabytes * 2**20))
    yield memory
    if stages := stats.get("stages"):
        for key, family, name, description in _STAGE_METRICS:
            metric = family(f"impasto_graph_stage_{name}", description, labels=["stage"])
            for stage, figures in stages.items():
                metric.add_metric([stage], figures[key])
            yield metric

"""The registry behind /metrics, and the metrics of connections and of the bytes that they hold."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.server.http.connection_limits import Connections
from impasto.server.pool.metrics import merged
from impasto.server.served_model import ServedModel
from impasto.server.upload_budget import UploadBudget

MODEL_LABEL = "impasto.model"  # the key, in a request's scope, of its model's `label`


class ServerMetrics(Collector):
    """Counts replies, and joins the metrics of all models. With --models, those have a `model` label."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models
        self._is_labelled = any(model.label for model in models)
        self.registry = prometheus.CollectorRegistry()
        self.registry.register(self)
        prometheus.ProcessCollector(registry=self.registry)
        labels = ["route", "status", *(["model"] if self._is_labelled else [])]
        self._replies = prometheus.Counter("impasto_http_requests", "Replies", labels, registry=self.registry)

    def count_reply(self, route: str, status: int, model: str | None) -> None:
        self._replies.labels(route, status, *([model or ""] if self._is_labelled else [])).inc()

    async def render(self) -> bytes:
        await asyncio.gather(*(model.metrics.refresh() for model in self._models))
        return prometheus.generate_latest(self.registry)

    def collect(self) -> Iterable[Metric]:
        return merged(
            ({"model": model.label} if model.label else {}, model.metrics.registry.collect()) for model in self._models
        )


class HttpMetrics(Collector):
    """Reads its figures at each scrape."""

    def __init__(self, connections: Connections, uploads: UploadBudget) -> None:
        self._connections, self._uploads = connections, uploads

    def collect(self) -> Iterator[Metric]:
        connections = self._connections
        yield GaugeMetricFamily("impasto_connections", "Open connections", len(connections.open))
        yield GaugeMetricFamily("impasto_max_connections", "The limit on connections", connections.limit)
        yield GaugeMetricFamily("impasto_upload_bytes", "Uploads and the inputs of queued jobs", self._uploads.held)
        yield GaugeMetricFamily("impasto_unsent_bytes", "Replies that clients have not read", connections.unsent)
        dropped = CounterMetricFamily("impasto_clients_dropped", "Clients that a limit cut off", labels=["reason"])
        for reason, count in connections.dropped.items():
            dropped.add_metric([reason], count)
        yield dropped

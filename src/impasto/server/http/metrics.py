"""The Prometheus metrics of connections and of the bytes that they hold."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from impasto.server.http.connection_limits import Connections
from impasto.server.upload_budget import UploadBudget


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

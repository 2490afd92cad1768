"""The server's Prometheus metrics. No label holds anything that a client has sent."""

from typing import Any

import prometheus_client
from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_ROWS = tuple(2**power for power in range(12))
CONTENT_TYPE = prometheus_client.CONTENT_TYPE_LATEST


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        shared: dict[str, Any] = {"namespace": "bertline", "registry": registry}
        self.requests = Counter("requests", "Predict requests, by HTTP status", ["status"], **shared)
        self.texts = Counter("texts", "Texts or pairs that were answered", **shared)
        self.seconds = Histogram("request_seconds", "Time to answer a request", buckets=_SECONDS, **shared)
        self.batch_rows = Histogram("batch_texts", "Texts or pairs in a batch", buckets=_ROWS, **shared)
        self.waiting = Gauge("waiting_requests", "Requests in the queue", **shared)
        self.version = Gauge("model_version", "The version that is being served", **shared)
        self.load_failures = Gauge("load_failures", "Failed attempts to load a new version", **shared)
        self.log_failures = Counter("log_failures", "Requests that could not be logged", **shared)

    def page(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

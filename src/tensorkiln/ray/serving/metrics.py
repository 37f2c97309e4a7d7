"""What /metrics reports."""

from __future__ import annotations

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        by_model: dict[str, Any] = {"labelnames": ["model"], "registry": registry}
        self.requests = Counter(
            "tensorkiln_requests", "Inference requests, by status.", ["model", "code"], registry=registry
        )
        self.seconds = Histogram("tensorkiln_request_seconds", "Time to a successful answer.", **by_model)
        self.batches = Histogram(
            "tensorkiln_batch_requests",
            "Requests sent to a replica together.",
            buckets=[1 << power for power in range(9)],
            **by_model,
        )
        self.queued = Gauge("tensorkiln_queued_requests", "Requests taken in and not yet answered.", **by_model)
        self.uploading = Gauge("tensorkiln_upload_bytes", "Held of bodies that are still arriving.", registry=registry)
        self.replicas = Gauge("tensorkiln_replicas", "Replicas that are running.", **by_model)

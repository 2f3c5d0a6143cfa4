"""What `/metrics` reports. Each service has its own, apart from those of a program that mounts it."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.05, 0.25, 1, 5, 20, 60, 300, 1800)


class Metrics:
    """The counters and gauges of one service."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.models = Counter("onnx_ingest_models", "Finished jobs.", ["outcome"], registry=registry)
        self.bytes = Counter(
            "onnx_ingest_bytes", "Bytes read, stored, and saved by sharing.", ["kind"], registry=registry
        )
        self.phases = Histogram(
            "onnx_ingest_phase_seconds", "Time in a phase.", ["phase"], registry=registry, buckets=_SECONDS
        )
        self.queued = Gauge("onnx_ingest_queue_depth", "Jobs that wait for a worker.", registry=registry)
        self.running = Gauge("onnx_ingest_running_jobs", "Jobs under way.", registry=registry)
        self.webhooks = Counter(
            "onnx_ingest_webhooks", "Attempts to deliver.", ["receiver", "outcome"], registry=registry
        )
        for outcome in ("published", "unchanged", "failed", "cancelled"):
            self.models.labels(outcome)
        for kind in ("read", "stored", "saved"):
            self.bytes.labels(kind)

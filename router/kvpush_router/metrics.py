"""The router's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from kvpush_router.errors import Reason

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvpush_router_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"kvpush_router_{name}", text, labels, registry=registry)

        self.requests = counter("requests", "Requests ended; 499 means that the client left.", "route", "status")
        self.handoffs = counter("handoffs", "Handoffs ended, by pair.", "prefill", "decode", "outcome")
        self.fallbacks = counter("fallbacks", "Requests served on one engine for want of a working pair.", "reason")
        self.unsplit = counter("unsplit_requests", "Requests served on one engine by choice.", "reason")
        self.broken_streams = counter("broken_streams", "Streams that ended with the router's error event.")
        self.engines = gauge("engines", "Engines that can take requests.", "role")
        self.queued = gauge("queued_requests", "Requests that wait for room on an engine.")
        self.active = gauge("active_requests", "Requests under way, queued ones included.")
        self.first_byte = Histogram(
            "kvpush_router_first_byte_seconds",
            "Time to a stream's first event, queueing and retries included.",
            buckets=SECONDS,
            registry=registry,
        )
        for reason in Reason:
            self.served_alone(reason)  # so that a rate exists before the first fault

    def served_alone(self, reason: Reason) -> Counter:
        return (self.fallbacks if reason.is_fallback else self.unsplit).labels(reason)

    def keep_pairs_of(self, names: set[str]) -> None:
        for sample in next(iter(self.handoffs.collect())).samples:
            if sample.name.endswith("_total") and not {sample.labels["prefill"], sample.labels["decode"]} <= names:
                self.handoffs.remove(*sample.labels.values())

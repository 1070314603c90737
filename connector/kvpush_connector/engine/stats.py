"""Carries kvpush's figures along vLLM's statistics path, from the engine core to the API server's /metrics."""

from dataclasses import astuple
from typing import Any

from prometheus_client import REGISTRY

from kvpush_connector.engine.internals import NixlKVConnectorStats, NixlPromMetrics
from kvpush_connector.metrics import PUSH_METRICS, PushRecord

KEY = "kvpush"  # holds (kind, value) pairs, in order


class PushStats(NixlKVConnectorStats):
    def reset(self) -> None:
        super().reset()
        self.data[KEY] = []

    def is_empty(self) -> bool:
        return super().is_empty() and not self.data[KEY]

    def record_push(self, push: PushRecord) -> None:
        self.data[KEY].append(("push", astuple(push)))

    def record_outcome(self, outcome: str) -> None:
        self.data[KEY].append(("outcome", str(outcome)))

    def record_gone(self, engine_id: str) -> None:
        self.data[KEY].append(("gone", engine_id))

    def record_peer_slots(self, used: int) -> None:
        self.data[KEY].append(("peer_slots", used))

    def record_quarantined(self, blocks: int) -> None:
        self.data[KEY].append(("quarantined", blocks))


class PushPromMetrics(NixlPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        REGISTRY.register(PUSH_METRICS)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        super().observe(transfer_stats_data, engine_idx)
        for kind, value in transfer_stats_data[KEY]:
            match kind:
                case "push":
                    PUSH_METRICS.record(PushRecord(*value))
                case "outcome":
                    PUSH_METRICS.handoffs.labels(value).inc()
                case "gone":
                    PUSH_METRICS.forget(value)
                case "peer_slots":
                    PUSH_METRICS.peer_slots.set(value)
                case "quarantined":
                    PUSH_METRICS.quarantined.set(value)

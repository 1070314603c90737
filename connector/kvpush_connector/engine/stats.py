"""Carries kvpush's figures along vLLM's statistics path, from the engine core to the API server's /metrics."""

from dataclasses import astuple
from typing import Any

from prometheus_client import REGISTRY

from kvpush_connector.engine.internals import NixlKVConnectorStats, NixlPromMetrics
from kvpush_connector.metrics import PushMetrics, PushRecord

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

    def record_quarantined(self, blocks: int) -> None:
        self.data[KEY].append(("quarantined", blocks))


class PushPromMetrics(NixlPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ours = PushMetrics()
        REGISTRY.register(self._ours)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        super().observe(transfer_stats_data, engine_idx)
        for kind, value in transfer_stats_data[KEY]:
            match kind:
                case "push":
                    self._ours.record(PushRecord(*value))
                case "outcome":
                    self._ours.handoffs.labels(value).inc()
                case "gone":
                    self._ours.forget(value)
                case "quarantined":
                    self._ours.quarantined.set(value)

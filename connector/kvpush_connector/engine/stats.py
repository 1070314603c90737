"""Carries push records along vLLM's statistics path, from the engine core to the API server's /metrics."""

from dataclasses import astuple
from typing import Any

from prometheus_client import REGISTRY
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import NixlKVConnectorStats, NixlPromMetrics

from kvpush_connector.metrics import PushMetrics, PushRecord

PUSHES = "kvpush_pushes"


class PushStats(NixlKVConnectorStats):
    def reset(self) -> None:
        super().reset()
        self.data[PUSHES] = []

    def record_push(self, push: PushRecord) -> None:
        self.data[PUSHES].append(astuple(push))

    def is_empty(self) -> bool:
        return super().is_empty() and not self.data[PUSHES]


class PushPromMetrics(NixlPromMetrics):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pushes = PushMetrics()
        REGISTRY.register(self._pushes)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        super().observe(transfer_stats_data, engine_idx)
        for push in transfer_stats_data[PUSHES]:
            self._pushes.record(PushRecord(*push))

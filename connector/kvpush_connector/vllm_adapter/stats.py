"""Carries kvpush's figures along vLLM's statistics path, from each process to the API server's /metrics."""

import threading
from types import SimpleNamespace

from prometheus_client import REGISTRY

from kvpush_connector.metrics import LEASE_EXPIRED, PUSH_METRICS, MetricUpdate, MetricUpdates, apply_update
from kvpush_connector.transport.rank_channel import WriteResult
from kvpush_connector.vllm_adapter.checks import importing_vllm

with importing_vllm():
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.stats import NixlKVConnectorStats, NixlPromMetrics

KEY = "kvpush"


class PushStats(NixlKVConnectorStats):
    """vLLM's own NIXL statistics, and a list of our updates."""

    @staticmethod
    def of(updates: list[MetricUpdate]) -> "PushStats | None":
        if not updates:
            return None
        stats = PushStats()
        for update in updates:
            if update == LEASE_EXPIRED:
                stats.record_kv_expired_req()
            else:
                stats.data[KEY].append(update)
        return stats

    def reset(self) -> None:
        super().reset()
        self.data[KEY] = []

    def is_empty(self) -> bool:
        return super().is_empty() and not self.data[KEY]


class RankStats:
    """Stands in for a worker's statistics. The writer's thread adds to them, while the model's thread takes them."""

    def __init__(self) -> None:
        self._stats, self._lock = PushStats(), threading.Lock()

    def record_write(self, write: WriteResult) -> None:
        """Counts a write as one transfer in vLLM's histograms, however many slices it had."""
        with self._lock:
            if write.failure:
                self._stats.record_failed_transfer()
            elif write.size:
                times = {"xferDuration": write.seconds * 1e6, "postDuration": write.post_seconds * 1e6}
                self._stats.record_transfer(
                    SimpleNamespace(totalBytes=write.size, descCount=write.descriptors, **times)
                )

    def record_failed_handshake(self) -> None:
        with self._lock:
            self._stats.record_failed_handshake()

    def record_peer_slots(self, used: int) -> None:
        updates = MetricUpdates()
        updates.record_peer_slots(used)
        with self._lock:
            self._stats.data[KEY] += updates.take()

    def is_empty(self) -> bool:
        return self._stats.is_empty()

    def clone_and_reset(self) -> PushStats:
        with self._lock:
            return self._stats.clone_and_reset()


class PushPromMetrics(NixlPromMetrics):
    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        REGISTRY.register(PUSH_METRICS)

    def observe(self, transfer_stats_data: dict[str, list[MetricUpdate]], engine_idx: int = 0) -> None:
        super().observe(transfer_stats_data, engine_idx)
        for update in transfer_stats_data[KEY]:
            apply_update(update)

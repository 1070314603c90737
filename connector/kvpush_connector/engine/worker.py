"""vLLM's push worker, which also records who each push went to."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.nixl.push_worker import NixlPushConnectorWorker

from kvpush_connector.engine.stats import PushStats
from kvpush_connector.metrics import PushRecord


class PushWorker(NixlPushConnectorWorker):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.xfer_stats = PushStats()

    def _pop_done_transfers(self, transfers: dict[str, list[Any]]) -> tuple[set[str], set[str]]:
        """Polls one request at a time, so that the telemetry that vLLM records can be matched to its peer."""
        done: set[str] = set()
        failed: set[str] = set()
        for request_id in list(transfers):
            stats, one = self.xfer_stats.data, {request_id: transfers.pop(request_id)}
            seen = len(stats["transfer_duration"])
            ended, broke = super()._pop_done_transfers(one)
            transfers |= one
            done |= ended
            failed |= broke
            if (ended or broke) and (peer := self._inflight_pushes.get(request_id)):
                seconds, size = (
                    max(stats["transfer_duration"][seen:], default=0),
                    sum(stats["bytes_transferred"][seen:]),
                )
                self.xfer_stats.record_push(PushRecord(peer, not broke, seconds, size))
        return done, failed

    def _log_failure(self, failure_type: str, req_id: str | None, *args: Any, **context: Any) -> None:
        super()._log_failure(failure_type, req_id, *args, **context)
        if failure_type in ("transfer_setup_failed", "handshake_setup_failed"):
            self.xfer_stats.record_push(PushRecord(context.get("dst_engine_id") or context["remote_engine_id"], False))

"""The class that vLLM loads by `kv_connector_module_path`."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector, NixlPushConnector

from kvpush_connector.engine.stats import PushPromMetrics, PushStats
from kvpush_connector.engine.worker import PushWorker


class KVPushConnector(NixlPushConnector):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        if role == KVConnectorRole.WORKER:
            # The parent would build a stock worker first, and with it a second NIXL agent.
            NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
            self.connector_worker = PushWorker(vllm_config, self.engine_id, kv_cache_config)
        else:
            super().__init__(vllm_config, role, kv_cache_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> PushStats:
        return PushStats(data=data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PushPromMetrics:
        return PushPromMetrics(*args, **kwargs)

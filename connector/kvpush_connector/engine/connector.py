"""The class that vLLM loads by `kv_connector_module_path`. It only passes vLLM's hooks on."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvpush_connector.contract import Role
from kvpush_connector.engine.decode_scheduler import DecodeScheduler
from kvpush_connector.engine.decode_worker import DecodeWorker
from kvpush_connector.engine.internals import NixlBaseConnector, NixlPushConnector
from kvpush_connector.engine.prefill_scheduler import PrefillScheduler
from kvpush_connector.engine.prefill_worker import PrefillWorker
from kvpush_connector.engine.stats import PushPromMetrics, PushStats
from kvpush_connector.engine.steps import Orders, Report


class KVPushConnector(NixlPushConnector):
    scheduler: PrefillScheduler | DecodeScheduler

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        _check_layout(vllm_config)
        is_prefill = Role.of(vllm_config.kv_transfer_config.kv_role) is Role.PREFILL
        if role == KVConnectorRole.WORKER:
            # The parent would build a stock worker first, and with it a second NIXL agent.
            NixlBaseConnector.__init__(self, vllm_config, role, kv_cache_config)
            worker = PrefillWorker if is_prefill else DecodeWorker
            self.connector_worker = worker(vllm_config, self.engine_id, kv_cache_config)
            if self.connector_worker.use_host_buffer:
                raise ValueError("KVPushConnector writes from the cache itself, and not by way of kv_buffer_device=cpu")
        else:
            super().__init__(vllm_config, role, kv_cache_config)
            scheduler = PrefillScheduler if is_prefill else DecodeScheduler
            self.scheduler = scheduler(self.connector_scheduler, vllm_config)

    # In the engine core.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.scheduler.bind(kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self.scheduler.prompt_sizes[request.request_id] = request.num_prompt_tokens
        params, request.kv_transfer_params = request.kv_transfer_params, None  # vLLM's own code never sees them raw
        if isinstance(params, dict):
            self.scheduler.add_request(request, params)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        tokens = self.scheduler.tokens_to_receive(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.blocks_allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self.scheduler.take_orders()

    def update_connector_output(self, connector_output: Any) -> None:
        self.scheduler.step_ended(connector_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        self.scheduler.prompt_sizes.pop(request.request_id, None)
        return False, self.scheduler.finish_request(request, block_ids)  # we pin blocks, and never hold a request

    def has_pending_push_work(self) -> bool:
        return self.scheduler.has_work()

    def has_pending_block_frees(self) -> bool:
        return isinstance(self.scheduler, PrefillScheduler) and self.scheduler.is_writing()

    # On each rank.

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if isinstance(self.connector_worker, PrefillWorker):
            self.connector_worker.take_orders(connector_metadata)  # `start_load_kv` comes only after the forward pass

    def build_connector_worker_meta(self) -> Report | None:
        return self.connector_worker.take_report()

    # In both, and in the API server.

    def get_kv_connector_stats(self) -> PushStats | None:
        return super().get_kv_connector_stats() if self.connector_scheduler is None else self.scheduler.take_stats()

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> PushStats:
        return PushStats(data=data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> PushPromMetrics:
        return PushPromMetrics(*args, **kwargs)


def _check_layout(vllm_config: Any) -> None:
    for kind in ("data", "pipeline", "decode_context", "prefill_context"):
        if getattr(vllm_config.parallel_config, f"{kind}_parallel_size") > 1:
            raise ValueError(f"KVPushConnector supports tensor parallelism only, and not {kind} parallelism")

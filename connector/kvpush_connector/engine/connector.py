"""The class that vLLM loads by `kv_connector_module_path`. It only passes the hooks of vLLM's connector API on."""

from kvpush_connector import compiling
from kvpush_connector.contract import Role, can_stand_in, own_span
from kvpush_connector.engine.borrower import Borrower
from kvpush_connector.engine.decode_scheduler import DecodeScheduler
from kvpush_connector.engine.decode_worker import DecodeWorker
from kvpush_connector.engine.prefill_scheduler import PrefillScheduler
from kvpush_connector.engine.prefill_worker import PrefillWorker
from kvpush_connector.engine.scheduler import HandoffScheduler
from kvpush_connector.engine.steps import StepOrders, StepReport
from kvpush_connector.vllm_adapter import protocols as vllm
from kvpush_connector.vllm_adapter.hooks import ConnectorBase, FromRanks, ToRanks, read_step_output, scheduled_tokens
from kvpush_connector.vllm_adapter.request import Request
from kvpush_connector.vllm_adapter.stats import PushStats

Finished = tuple[bool, dict[str, object] | None]


class KVPushConnector(ConnectorBase):
    scheduler: HandoffScheduler
    prefill_legs: PrefillScheduler | None = None
    decode_legs: DecodeScheduler | None = None
    borrower: Borrower | None = None
    prefill_worker: PrefillWorker | None = None
    decode_worker: DecodeWorker | None = None

    def __init__(self, vllm_config: vllm.VllmConfig, role: object, kv_cache_config: vllm.KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        receives = self.own_role is Role.DECODE
        pushes = not receives or can_stand_in(self.own_role)
        if self.core:
            self.scheduler = HandoffScheduler(self.core, pushes)
            self.decode_legs = DecodeScheduler(self.scheduler) if receives else None
            self.prefill_legs = PrefillScheduler(self.scheduler) if pushes else None
            self.borrower = Borrower(self.scheduler) if own_span() is None else None
            self.scheduler.parts += filter(None, (self.decode_legs, self.prefill_legs, self.borrower))
        if self.rank:
            compiling.watch(compiling.a_thread_compiles)
            self.prefill_worker = PrefillWorker(self.rank) if pushes else None
            writers = self.prefill_worker.connections if self.prefill_worker else None
            self.decode_worker = DecodeWorker(self.rank, writers, receives) if receives or not own_span() else None

    # In the engine core.

    def bind_kv_cache_manager(self, kv_cache_manager: vllm.CacheManager) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.scheduler.cache_bound()

    def on_new_request(self, request: vllm.VllmRequest) -> None:
        self.scheduler.request_arrived(Request(request))

    def get_num_new_matched_tokens(
        self, request: vllm.VllmRequest, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        wrapped = Request(request)
        self.scheduler.request_is_ready(wrapped)
        tokens = self.scheduler.tokens_to_receive(wrapped, num_computed_tokens)
        return tokens, bool(tokens)  # with None, vLLM goes on to the next request, and asks again at the next step

    def update_state_after_alloc(
        self, request: vllm.VllmRequest, blocks: vllm.AllocatedBlocks, num_external_tokens: int
    ) -> None:
        self.scheduler.room_given(Request(request), blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: vllm.SchedulerOutput) -> ToRanks[StepOrders]:
        return ToRanks(self.scheduler.take_orders(scheduled_tokens(scheduler_output)))

    def update_connector_output(self, connector_output: vllm.ConnectorOutput) -> None:
        report, received = read_step_output(connector_output, StepReport)
        if self.decode_legs:
            self.decode_legs.step_ended(report, received)
        if self.borrower:
            self.borrower.step_ended(report)

    def request_finished(self, request: vllm.VllmRequest, block_ids: list[int]) -> Finished:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(self, request: vllm.VllmRequest, block_ids: vllm.BlockIds) -> Finished:
        return False, self.scheduler.request_ended(Request(request), block_ids)  # we pin blocks, and hold no request

    def has_pending_push_work(self) -> bool:
        return self.scheduler.has_work()

    def has_pending_block_frees(self) -> bool:
        """While this is true, vLLM holds up a stream that needs a block. On a stand-in, it should preempt instead."""
        return not self.decode_legs and self.prefill_legs is not None and self.prefill_legs.is_writing()

    # On each rank.

    def bind_connector_metadata(self, connector_metadata: ToRanks[StepOrders]) -> None:
        """Passes the step's orders to the workers. It is the first hook, before the forward pass is launched."""
        super().bind_connector_metadata(connector_metadata)
        for worker in (self.prefill_worker, self.decode_worker):
            if worker:
                worker.begin_step(connector_metadata.orders)

    def start_load_kv(self, forward_context: object, **kwargs: object) -> None:
        """Does nothing, because `bind_connector_metadata` has started the receives already."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> vllm.TransferResults:
        """Reports ended receives. vLLM calls it after each forward pass, and from 0.35 also between steps."""
        assert self.rank
        return self.decode_worker.transfer_results() if self.decode_worker else self.rank.report_receives(set(), set())

    def build_connector_worker_meta(self) -> FromRanks[StepReport] | None:
        report = self.decode_worker.take_report() if self.decode_worker else None
        return FromRanks(report) if report else None

    # In both.

    def get_kv_connector_stats(self) -> PushStats | None:
        return PushStats.of(self.scheduler.take_metric_updates()) if self.core else super().get_kv_connector_stats()

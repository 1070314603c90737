"""Feeds vLLM's scheduler events to prefill's state machine, and turns its writes into orders."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvpush_connector.contract import CHUNKED_PUSH_SETTING
from kvpush_connector.engine.internals import has_plain_layout
from kvpush_connector.engine.scheduler import HandoffScheduler, log
from kvpush_connector.engine.steps import Orders, WriteResult
from kvpush_connector.handoff.effects import Effect, Ended, Send, Write
from kvpush_connector.handoff.messages import Offer, Outcome
from kvpush_connector.handoff.prefill import PrefillSide
from kvpush_connector.handoff.requests import PrefillParams, describe_prompt, handoff_id
from kvpush_connector.metrics import PushRecord

COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)  # its one token may be a stop


@dataclass
class Running:
    request: Any
    cached_tokens: int | None = None  # its prefix hit, each time that it is admitted


@dataclass
class Sent:
    """One handoff's writes, which count as one push."""

    peer: str
    tokens: int = 0
    writes: list[WriteResult] = field(default_factory=list)  # each for all ranks together


class PrefillScheduler(HandoffScheduler[PrefillSide]):
    def __init__(self, stock: Any, vllm_config: Any) -> None:
        setting = vllm_config.kv_transfer_config.get_from_extra_config
        super().__init__(PrefillSide(float(setting("kv_lease_duration", 30))), stock, vllm_config)
        self._in_chunks, self._vllm_config = bool(setting(CHUNKED_PUSH_SETTING, True)), vllm_config
        self._handoffs: dict[str, str] = {}  # by request id
        self._running: dict[str, Running] = {}  # likewise
        self._results: dict[int, list[WriteResult]] = {}  # by write
        self._sent: dict[str, Sent] = {}  # by handoff

    def bind(self, cache_manager: Any) -> None:
        super().bind(cache_manager)
        self._in_chunks = self._in_chunks and has_plain_layout(cache_manager, self._vllm_config)
        log.info("kvpush: KV is pushed %s", "while prefill runs" if self._in_chunks else "when prefill has ended")

    def add_request(self, request: Any, params: dict[str, Any]) -> None:
        if not params.get("do_remote_decode"):
            return
        try:
            handoff = handoff_id(msgspec.convert(params, PrefillParams), request.request_id)
        except msgspec.ValidationError as error:
            log.warning("kvpush: request %r has bad kv_transfer_params: %s", request.request_id, error)
            return
        prompt = describe_prompt(request)
        request.kv_transfer_params = {"do_remote_decode": True}
        self.stock.on_new_request(request)  # for some models, it leaves the prompt's last tokens to decode
        in_chunks = self._in_chunks and request.num_prompt_tokens == prompt.tokens
        with self.event() as now:
            blocks = -(-prompt.tokens // self.stock.block_size) if in_chunks else None
            if self.side.request_arrived(handoff, prompt, blocks, now):
                self._handoffs[request.request_id] = handoff

    def blocks_allocated(self, request: Any, blocks: Any, tokens_to_receive: int) -> None:
        if self._in_chunks and request.request_id in self._handoffs:
            self._running[request.request_id] = Running(request)

    def take_orders(self) -> Orders:
        if self._running:
            with self.event() as now:
                for running in self._running.values():
                    self._push_finished_blocks(running, now)
        self.orders.may_linger = not self.prompt_sizes
        return super().take_orders()

    def _push_finished_blocks(self, running: Running, now: float) -> None:
        """Only blocks of steps whose output the scheduler has: on a GPU, any later one may still be computing."""
        request = running.request
        if running.cached_tokens is None:
            running.cached_tokens = request.num_computed_tokens
        computed = request.num_computed_tokens - request.num_in_flight_tokens
        # Blocks are cached when allocated, so a prefix hit is known to be computed only once a step on it has returned.
        if request.status != RequestStatus.RUNNING or computed <= running.cached_tokens:
            return
        handoff = self._handoffs[request.request_id]
        if places := self.side.chunk_wanted(handoff, computed // self.stock.block_size):
            (blocks,) = self.cache_manager.get_block_ids(request.request_id)
            self.side.chunk_computed(handoff, self.pin([blocks[places.start : places.stop]]), now)

    def finish_request(self, request: Any, block_ids: Any) -> dict[str, Any] | None:
        self._running.pop(request.request_id, None)
        handoff = self._handoffs.pop(request.request_id, None)
        if handoff is None:
            return None
        # Decode's blocks are the prompt's last ones, so any beyond the prompt would put every one in the wrong place.
        has_kv = request.status in COMPLETE and request.num_computed_tokens == request.num_prompt_tokens
        with self.event() as now:
            blocks = self.pin(self.stock.get_exchange_clipped_blocks(block_ids)) if has_kv else None
            if not self.side.request_finished(handoff, blocks, now):
                return None  # which tells the router that the handoff has failed
        return {
            "do_remote_prefill": True,
            "handoff_id": handoff,
            "remote_request_id": request.request_id,
            "remote_engine_id": self.me.engine_id,
            "remote_host": self.me.host,
            "remote_port": self.me.port,
            "tp_size": self.ranks,
            "pp_size": 1,
            "transfer_mode": "push",
        }

    def step_ended(self, output: Any) -> None:
        for result in output.kv_connector_worker_meta.writes if output.kv_connector_worker_meta else ():
            results = self._results.setdefault(result.number, [])
            results.append(result)
            if len(results) == self.ranks:
                whole = WriteResult.of_all_ranks(self._results.pop(result.number))
                with self.event() as now:
                    self._sent[whole.handoff].writes.append(whole)
                    self.side.write_ended(whole.handoff, whole.number, whole.succeeded, now)

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Write):
            self.orders.writes.append(effect)
            sent = self._sent.setdefault(effect.handoff, Sent(effect.to.engine_id))
            sent.tokens += max(map(len, effect.target), default=0) * self.stock.block_size
        elif isinstance(effect, Send) and isinstance(effect.message, Offer):
            self.orders.connect.add(effect.to)  # so that a first handshake overlaps the prefill
        elif isinstance(effect, Ended):
            self._record(self._sent.pop(effect.handoff, None), effect.outcome)

    def is_writing(self) -> bool:
        """Then blocks are about to come free, and vLLM had better wait than preempt."""
        with self.event() as now:
            return any(push.is_writing(now) and not push.computing for push in self.side.pushes.values())

    def release(self, handoff: str, now: float) -> None:
        self.side.release(handoff, now)

    def _record(self, sent: Sent | None, outcome: Outcome) -> None:
        if outcome is Outcome.EXPIRED:
            self.stats.record_kv_expired_req()
        if sent and outcome is not Outcome.PEER_GONE:
            # Only the time spent writing counts: the gaps between chunks are prefill's, not the link's.
            seconds, size = sum(write.seconds for write in sent.writes), sum(write.size for write in sent.writes)
            succeeded, is_first = all(w.succeeded for w in sent.writes), any(w.is_first for w in sent.writes)
            self.stats.record_push(PushRecord(sent.peer, succeeded, seconds, size, sent.tokens, is_first))

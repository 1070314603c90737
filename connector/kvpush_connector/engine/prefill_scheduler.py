"""Feeds vLLM's scheduler events to prefill's state machine, and turns its writes into orders."""

from typing import Any

import msgspec
from vllm.v1.request import RequestStatus

from kvpush_connector.engine.scheduler import HandoffScheduler, log
from kvpush_connector.engine.steps import WriteResult
from kvpush_connector.handoff.effects import Effect, Ended, Send, Write
from kvpush_connector.handoff.messages import Offer, Outcome
from kvpush_connector.handoff.prefill import PrefillSide
from kvpush_connector.handoff.requests import PrefillParams, describe_prompt, handoff_id
from kvpush_connector.metrics import PushRecord

COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)  # its one token may be a stop


class PrefillScheduler(HandoffScheduler[PrefillSide]):
    def __init__(self, stock: Any, vllm_config: Any) -> None:
        lease = float(vllm_config.kv_transfer_config.get_from_extra_config("kv_lease_duration", 30))
        super().__init__(PrefillSide(lease), stock, vllm_config)
        self._handoffs: dict[str, str] = {}  # by request id
        self._results: dict[str, list[WriteResult]] = {}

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
        with self.event() as now:
            if self.side.request_arrived(handoff, prompt, now):
                self._handoffs[request.request_id] = handoff

    def finish_request(self, request: Any, block_ids: Any) -> dict[str, Any] | None:
        handoff = self._handoffs.pop(request.request_id, None)
        if handoff is None:
            return None
        # Blocks are matched from the end, so any beyond the prompt would put every one in the wrong place.
        has_kv = request.status in COMPLETE and request.num_computed_tokens == request.num_prompt_tokens
        with self.event() as now:
            blocks = self.pin(self.stock.get_exchange_clipped_blocks(block_ids)) if has_kv else None
            self.side.request_finished(handoff, blocks, now)
            if self.side.pushes[handoff].outcome:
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
            results = self._results.setdefault(result.handoff, [])
            results.append(result)
            if len(results) == self.ranks:
                self._write_ended(result.handoff, self._results.pop(result.handoff))

    def _write_ended(self, handoff: str, results: list[WriteResult]) -> None:
        succeeded = all(result.succeeded for result in results)
        seconds, size = max(result.seconds for result in results), sum(result.size for result in results)
        with self.event() as now:
            push = self.side.pushes[handoff]
            if push.decode and push.target and push.outcome is not Outcome.PEER_GONE:
                tokens = max(map(len, push.target.blocks), default=0) * self.stock.block_size
                is_first = any(result.is_first for result in results)
                self.stats.record_push(PushRecord(push.decode.engine_id, succeeded, seconds, size, tokens, is_first))
            self.side.write_ended(handoff, succeeded, now)

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Write):
            self.orders.writes.append(effect)
        elif isinstance(effect, Send) and isinstance(effect.message, Offer):
            self.orders.connect.add(effect.to)  # so that a first handshake overlaps the prefill
        elif isinstance(effect, Ended) and effect.outcome is Outcome.EXPIRED:
            self.stats.record_kv_expired_req()

    def is_writing(self) -> bool:
        """Then blocks are about to come free, and vLLM had better wait than preempt."""
        with self.event() as now:
            return any(push.is_writing(now) for push in self.side.pushes.values())

    def release(self, handoff: str, now: float) -> None:
        self.side.release(handoff, now)

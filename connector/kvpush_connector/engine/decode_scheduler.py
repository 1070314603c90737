"""Feeds vLLM's scheduler events to decode's state machine.

vLLM parks a request that waits for KV until every rank has reported it, exactly once. A failed or aborted request is
reported at once, so that it holds up nothing; our pin alone keeps its blocks out of use while a write may still come.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from kvpush_connector.engine.scheduler import HandoffScheduler, log
from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import Effect, Fail
from kvpush_connector.handoff.messages import Outcome
from kvpush_connector.handoff.requests import DecodeParams, describe_prompt, handoff_id


@dataclass
class Waiter:
    """A request that expects KV. With no handoff, it is to fail as soon as vLLM lets it."""

    handoff: str | None = None
    parked: bool = False
    armed_ranks: int = 0


class DecodeScheduler(HandoffScheduler[DecodeSide]):
    def __init__(self, stock: Any, vllm_config: Any) -> None:
        timeout = float(vllm_config.kv_transfer_config.get_from_extra_config("push_registration_timeout", 480))
        super().__init__(DecodeSide(timeout), stock, vllm_config)
        self._waiters: dict[str, Waiter] = {}  # by request id
        self._request_ids: dict[str, str] = {}  # by handoff, while the request waits for it

    def add_request(self, request: Any, params: dict[str, Any]) -> None:
        if not params.get("do_remote_prefill"):
            return
        request.kv_transfer_params = {"do_remote_prefill": True}  # vLLM reads nothing else of what we checked
        prompt = describe_prompt(request)
        with self.event() as now:
            waiter = self._waiters[request.request_id] = Waiter()
            try:
                checked = msgspec.convert(params, DecodeParams)
                handoff = handoff_id(checked, request.request_id)
                if handoff in self.side.receives:
                    raise ValueError("its handoff id is in use")
            except ValueError as error:
                log.warning("kvpush: request %r has bad kv_transfer_params: %s", request.request_id, error)
                self.stats.record_outcome(Outcome.REFUSED)
                return
            waiter.handoff, self._request_ids[handoff] = handoff, request.request_id
            self.side.request_arrived(handoff, checked.prefill, prompt, request.request_id, now)
            if request.abort_immediately:  # a stand-in for one that the API server rejected, with a made-up prompt
                self.side.effects.clear()

    def tokens_to_receive(self, request: Any, cached_tokens: int) -> int:
        if request.request_id not in self._waiters:
            return 0
        return self.stock.get_num_new_matched_tokens(request, cached_tokens)[0]

    def blocks_allocated(self, request: Any, blocks: Any, tokens_to_receive: int) -> None:
        request_id = request.request_id
        if request_id not in self._waiters:
            return
        with self.event() as now:
            waiter = self._waiters[request_id]
            request.kv_transfer_params["do_remote_prefill"] = False  # after a preemption, it recomputes
            if not tokens_to_receive:
                self._stop_waiting(request_id, now)
                return
            waiter.parked = True
            if waiter.handoff is None:
                self.orders.refuse.append(request_id)
                return
            block_ids = self.stock.get_exchange_clipped_blocks(blocks.get_unhashed_block_ids_all_groups())
            prefill = self.side.receives[waiter.handoff].prefill
            self.side.allocated(waiter.handoff, self.pin(block_ids))
            self.orders.receive_from[request_id] = prefill
            source = {"remote_engine_id": prefill.engine_id, "remote_host": prefill.host, "remote_port": prefill.port}
            source |= {"tp_size": prefill.ranks, "remote_request_id": waiter.handoff, "remote_block_ids": ()}
            self.orders.add_new_req_to_recv(request_id, block_ids, source)

    def finish_request(self, request: Any, block_ids: Any) -> None:
        if request.request_id in self._waiters:
            with self.event() as now:
                if self._waiters[request.request_id].parked:
                    self.orders.fail.append(request.request_id)
                self._stop_waiting(request.request_id, now)

    def step_ended(self, output: Any) -> None:
        report = output.kv_connector_worker_meta
        if not (report or output.finished_recving):
            return
        with self.event() as now:
            for request_id in report.unreachable if report else ():
                if handoff := self._waiters.get(request_id, Waiter()).handoff:
                    self.side.give_up(handoff, Outcome.UNREACHABLE, now, fail=True)
            for request_id in report.armed if report else ():
                waiter = self._waiters.get(request_id, Waiter())
                waiter.armed_ranks += 1
                if waiter.handoff and waiter.armed_ranks == self.ranks:
                    self.side.armed(waiter.handoff)
            for request_id in output.finished_recving or ():
                handoff = self._waiters.pop(request_id, Waiter()).handoff
                if handoff:  # it was never told to fail, so every rank has seen the write land
                    del self._request_ids[handoff]
                    self.side.landed(handoff)

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Fail):
            request_id = self._request_ids.pop(effect.handoff)
            waiter = self._waiters[request_id]
            waiter.handoff = None
            if waiter.parked:
                self.orders.fail.append(request_id)

    def release(self, handoff: str, now: float) -> None:
        self.side.give_up(handoff, Outcome.CANCELLED, now, fail=True)

    def is_queued(self, handoff: str) -> bool:
        return handoff in self._request_ids and not self._waiters[self._request_ids[handoff]].parked

    def _stop_waiting(self, request_id: str, now: float) -> None:
        if handoff := self._waiters.pop(request_id).handoff:
            del self._request_ids[handoff]
            self.side.give_up(handoff, Outcome.CANCELLED, now, fail=False)

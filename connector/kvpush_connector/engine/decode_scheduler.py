"""Feeds vLLM's scheduler events to decode's state machine.

vLLM parks a request that waits for KV until every rank has reported it, exactly once. A failed or aborted request is
reported at once, so that it holds up nothing; our pin alone keeps its blocks out of use while a write may still come.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from kvpush_connector.contract import Progress
from kvpush_connector.engine.scheduler import HandoffScheduler, log
from kvpush_connector.engine.steps import Orders
from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import Effect, Fail
from kvpush_connector.handoff.messages import Outcome, Peer
from kvpush_connector.handoff.requests import DecodeParams, describe_prompt, handoff_id


@dataclass
class Leg:
    """A request that came with transfer parameters, for as long as it lives."""

    handoff: str | None = None  # none if they were bad
    prefill: Peer | None = None
    local_below: int = 0  # with fewer tokens to receive than this, it computes them instead
    progress: Progress = Progress.QUEUED
    is_asking: bool = False  # the state machine has it
    has_failed: bool = False  # it is to end as soon as vLLM lets it
    armed_ranks: int = 0


class DecodeScheduler(HandoffScheduler[DecodeSide]):
    def __init__(self, stock: Any, vllm_config: Any) -> None:
        timeout = float(vllm_config.kv_transfer_config.get_from_extra_config("push_registration_timeout", 480))
        super().__init__(DecodeSide(timeout), stock, vllm_config)
        self._legs: dict[str, Leg] = {}  # by request id
        self._request_ids: dict[str, str] = {}  # by handoff

    def add_request(self, request: Any, params: dict[str, Any]) -> None:
        if not params.get("do_remote_prefill"):
            return
        request.kv_transfer_params = {"do_remote_prefill": True}  # vLLM reads nothing else of what we checked
        with self.event() as now:
            try:
                checked = msgspec.convert(params, DecodeParams)
                handoff = handoff_id(checked, request.request_id)
                if handoff in self._request_ids or handoff in self.side.receives:
                    raise ValueError("its handoff id is in use")
            except ValueError as error:
                log.warning("kvpush: request %r has bad kv_transfer_params: %s", request.request_id, error)
                self.stats.record_outcome(Outcome.REFUSED)
                self._legs[request.request_id] = Leg(has_failed=True)
                return
            leg = self._legs[request.request_id] = Leg(handoff, checked.prefill, checked.local_below)
            self._request_ids[handoff] = request.request_id
            if not leg.local_below:  # else prefill has not been sent its leg, and may never be
                self._ask(leg, request, now)
            if request.abort_immediately:  # a stand-in for one that the API server rejected, with a made-up prompt
                self.side.effects.clear()

    def tokens_to_receive(self, request: Any, cached_tokens: int) -> int:
        leg = self._legs.get(request.request_id)
        if leg is None or leg.progress is not Progress.QUEUED:  # after a preemption, it recomputes
            return 0
        tokens = self.stock.get_num_new_matched_tokens(request, cached_tokens)[0]
        return 0 if tokens < leg.local_below else tokens

    def blocks_allocated(self, request: Any, blocks: Any, tokens_to_receive: int) -> None:
        request_id, leg = request.request_id, self._legs.get(request.request_id)
        if leg is None or leg.progress is not Progress.QUEUED:
            return
        request.kv_transfer_params["do_remote_prefill"] = False
        with self.event() as now:
            if not tokens_to_receive:
                leg.progress = Progress.GENERATING
                self._stop_asking(leg, now)
            elif leg.has_failed or leg.handoff is None or leg.prefill is None:
                leg.progress = Progress.UNKNOWN
                self.orders.refuse.append(request_id)
            else:
                leg.progress = Progress.WAITING
                if not leg.is_asking:
                    self._ask(leg, request, now)
                block_ids = self.stock.get_exchange_clipped_blocks(blocks.get_unhashed_block_ids_all_groups())
                self.side.allocated(leg.handoff, self.pin(block_ids))
                self.orders.receive(request_id, block_ids, leg.prefill)

    def finish_request(self, request: Any, block_ids: Any) -> None:
        if request.request_id in self._legs:
            with self.event() as now:
                leg = self._legs.pop(request.request_id)
                self._request_ids.pop(leg.handoff or "", None)
                if leg.progress is Progress.WAITING:
                    self.orders.fail.append(request.request_id)
                self._stop_asking(leg, now)

    def take_orders(self) -> Orders:
        orders = super().take_orders()
        if orders.is_empty and len(self._legs) == len(self.prompt_sizes):
            orders.may_linger = all(leg.progress is Progress.WAITING for leg in self._legs.values())
        return orders

    def step_ended(self, output: Any) -> None:
        report = output.kv_connector_worker_meta
        if not (report or output.finished_recving):
            return
        with self.event() as now:
            for handoff, _ in self._asking(report.unreachable if report else ()):
                self.side.give_up(handoff, Outcome.UNREACHABLE, now, fail=True)
            for handoff, leg in self._asking(report.armed if report else ()):
                leg.armed_ranks += 1
                if leg.armed_ranks == self.ranks:
                    self.side.armed(handoff)
            for handoff, leg in self._asking(output.finished_recving or ()):
                leg.is_asking = False  # it was never told to fail, so every rank has seen the write land
                self.side.landed(handoff)
            for request_id in self._legs.keys() & (output.finished_recving or ()):
                self._legs[request_id].progress = Progress.GENERATING

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Fail):
            request_id = self._request_ids[effect.handoff]
            leg = self._legs[request_id]
            leg.is_asking, leg.has_failed = False, True
            if leg.progress is Progress.WAITING:
                self.orders.fail.append(request_id)

    def release(self, handoff: str, now: float) -> None:
        self.side.give_up(handoff, Outcome.CANCELLED, now, fail=True)

    def progress(self, handoff: str) -> Progress:
        return self._legs[self._request_ids[handoff]].progress if handoff in self._request_ids else Progress.UNKNOWN

    def _asking(self, request_ids: Any) -> list[tuple[str, Leg]]:
        legs = (self._legs.get(request_id) for request_id in request_ids)
        return [(leg.handoff, leg) for leg in legs if leg and leg.handoff and leg.is_asking]

    def _ask(self, leg: Leg, request: Any, now: float) -> None:
        assert leg.handoff and leg.prefill
        leg.is_asking = True
        self.side.request_arrived(leg.handoff, leg.prefill, describe_prompt(request), request.request_id, now)

    def _stop_asking(self, leg: Leg, now: float) -> None:
        if leg.handoff and leg.is_asking:
            leg.is_asking = False
            self.side.give_up(leg.handoff, Outcome.CANCELLED, now, fail=False)

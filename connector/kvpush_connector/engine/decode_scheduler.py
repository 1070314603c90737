"""Feeds vLLM's scheduler events to decode's state machine.

vLLM parks a request that waits for KV until every rank has reported it, exactly once. A failed or aborted request is
reported at once, so that it holds up nothing; our pin alone keeps its blocks out of use while a write may still come.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import msgspec

from kvpush_connector.contract import Progress
from kvpush_connector.engine.leg_scheduler import LegScheduler
from kvpush_connector.engine.receive_limit import ReceiveLimit, Verdict
from kvpush_connector.engine.scheduler import HandoffScheduler
from kvpush_connector.engine.steps import STEPS_UNDER_WAY, StepOrders, StepReport
from kvpush_connector.handoff.decode import DecodeSide
from kvpush_connector.handoff.effects import CountCached, Effect, Fail, Reconnect, StartAnswer, count_blocks
from kvpush_connector.handoff.messages import CacheCounts, Outcome, Peer
from kvpush_connector.receipt import KV_WAIT_PARAMETER, KvWait
from kvpush_connector.transfer_params import TransferParams
from kvpush_connector.vllm_adapter.protocols import AllocatedBlocks, BlockIds
from kvpush_connector.vllm_adapter.request import Request, log_bad_params

# A request that may turn out to be cached is not announced to prefill at first, because prefill may never get its leg.
# The delay is short, because the router does send that leg if the request queues, and its lease must then be renewed.
DEFER_SECONDS = 2


@dataclass
class Leg:
    """A request that came with transfer parameters, for as long as it lives."""

    request: Request
    handoff: str | None = None  # none if they were bad
    prefill: Peer | None = None
    local_below: int = 0  # with fewer tokens to receive than this, it computes them instead
    progress: Progress = Progress.QUEUED
    is_held_back: bool = False  # by the receive limit
    awaits_first_token: bool = False  # for as long as it may start from prefill's token
    on_landing: Callable[[], None] | None = None
    is_in_handoff: bool = False  # the state machine knows it
    has_failed: bool = False  # it is to end as soon as vLLM lets it
    armed_ranks: int = 0
    arrived_at: float | None = None  # set if the API server has asked for a `KvWait`
    room_at: float | None = None
    landed_at: float | None = None

    def kv_wait(self) -> dict[str, object] | None:
        if self.arrived_at is None or self.room_at is None or self.landed_at is None:
            return None
        kv_wait = KvWait(self.room_at - self.arrived_at, self.landed_at - self.arrived_at)
        return {KV_WAIT_PARAMETER: msgspec.to_builtins(kv_wait)}


class DecodeScheduler(LegScheduler):
    side: DecodeSide

    def __init__(self, shared: HandoffScheduler) -> None:
        self._shared, self._core = shared, shared.core
        self.side = DecodeSide(shared.seconds_setting("push_registration_timeout", 480))
        self._only_waits = False  # every request of the endpoint does, for its KV
        self._limit: ReceiveLimit | None = None  # for the step that is being scheduled
        self._legs: dict[str, Leg] = {}  # by request id
        self._request_ids: dict[str, str] = {}  # by handoff
        self._step_times: deque[float] = deque([time.monotonic()], maxlen=STEPS_UNDER_WAY)

    def takes(self, params: TransferParams) -> bool:
        return params.do_remote_prefill

    def add_request(self, request: Request, params: TransferParams) -> None:
        self._core.prepare_to_receive(request)
        with self._shared.event() as now:
            try:
                handoff, prefill = params.handoff(request.id), params.prefill()
                if request.is_placeholder:  # which may well follow the request whose place it takes
                    self.side.request_rejected(handoff, prefill)
                    return
                if handoff in self._request_ids or handoff in self.side.receives:
                    raise ValueError("its handoff id is in use")
            except ValueError as error:
                log_bad_params(request.id, error)
                self._shared.metrics.record_outcome(Outcome.REFUSED)
                self._legs[request.id] = Leg(request, has_failed=True)
                return
            leg = Leg(request, handoff, prefill, params.local_below, is_in_handoff=True)
            leg.arrived_at = now if params.kv_wait else None
            leg.awaits_first_token = params.first_token and params.resumed_tokens is None
            self._legs[request.id], self._request_ids[handoff] = leg, request.id
            prompt, defer_seconds = self._core.describe_prompt(request), DEFER_SECONDS if params.local_below else 0
            self.side.request_arrived(handoff, prefill, prompt, request.id, now, defer_seconds)

    def tokens_to_receive(self, request: Request, cached_tokens: int) -> int | None:
        leg = self._legs.get(request.id)
        if leg is None or leg.progress is not Progress.QUEUED:  # after a preemption, it recomputes
            return 0
        tokens = self._core.tokens_to_receive(request, cached_tokens)
        if not tokens or tokens < leg.local_below:
            return 0
        with self._shared.event() as now:
            leg.is_held_back = False
            if leg.handoff and leg.is_in_handoff:  # or it has failed, and needs its turn to end
                self._limit = self._limit or ReceiveLimit(self._core.total_blocks, self._shared.receives())
                verdict = self._limit.judge(self.side.receives[leg.handoff], self._core.blocks_for(tokens))
                leg.is_held_back = verdict is Verdict.WAIT
                self.side.needs_kv(leg.handoff)
                if verdict is Verdict.REFUSE:
                    self.side.give_up(leg.handoff, Outcome.REFUSED, now, fail=True)
        return None if leg.is_held_back else tokens

    def blocks_allocated(self, request: Request, blocks: AllocatedBlocks, tokens_to_receive: int) -> None:
        leg = self._legs.get(request.id)
        if leg is None or leg.progress is not Progress.QUEUED:
            return
        self._core.receive_only_once(request)
        with self._shared.event() as now:
            leg.is_held_back = False
            if not tokens_to_receive:
                leg.progress = Progress.GENERATING
                self._leave_handoff(leg, now)
            elif leg.has_failed or leg.handoff is None or leg.prefill is None:
                leg.progress = Progress.UNKNOWN
                self._shared.orders.refuse.append(request.id)
            else:
                leg.progress, leg.room_at = Progress.WAITING, now
                pinned = self._core.pin(self._core.blocks_to_receive(blocks))
                if leg.awaits_first_token and not self._core.make_room_for_first_token(request):
                    leg.awaits_first_token = False
                request.count_cached(CacheCounts())  # until prefill has said
                self.side.allocated(leg.handoff, pinned)
                if self._limit:
                    self._limit.add(leg.prefill, count_blocks(pinned))
                self._shared.orders.receive[request.id] = leg.prefill, pinned

    def finish_request(self, request: Request, block_ids: BlockIds) -> dict[str, object] | None:
        if request.id not in self._legs:
            return None
        with self._shared.event() as now:
            leg = self._legs.pop(request.id)
            self._request_ids.pop(leg.handoff or "", None)
            if leg.progress is Progress.WAITING:
                self._shared.orders.fail.append(request.id)
            self._leave_handoff(leg, now)
        return leg.kv_wait()

    def before_step(self) -> None:
        legs, ranks, self._limit = self._legs.values(), self._shared.me.ranks, None
        self._only_waits = 0 < len(legs) == len(self._shared.requests) and all(
            leg.is_in_handoff and (leg.is_held_back or (leg.progress is Progress.WAITING and leg.armed_ranks == ranks))
            for leg in legs
        )
        if self._only_waits:
            self._shared.sleep_unless_a_step_is_due()

    def step_ordered(self, orders: StepOrders, scheduled: Mapping[str, int]) -> None:
        self._step_times.append(time.monotonic())
        if self._only_waits and orders.is_empty and not self._core.is_in_lockstep:
            with self._shared.event():
                orders.may_linger = self.side.awaits_notification()

    def needs_a_step(self) -> bool:
        return self.side.awaits_notification()

    def tick(self, now: float) -> None:
        self.side.notifications_read(self._step_times[0], now)  # that step has surely ended
        self.side.tick(now)

    def step_ended(self, report: StepReport | None, received: set[str]) -> None:
        if not (report or received):
            return
        with self._shared.event() as now:
            for handoff, _ in self._in_handoff(report.unreachable if report else ()):
                self.side.give_up(handoff, Outcome.UNREACHABLE, now, fail=True)
            for handoff, leg in self._in_handoff(report.armed if report else ()):
                leg.armed_ranks += 1
                if leg.armed_ranks == self._shared.me.ranks:
                    self.side.armed(handoff)
            for handoff, leg in self._in_handoff(received):
                leg.is_in_handoff = False  # it was never told to fail, so every rank has seen the write land
                self.side.landed(handoff)
                leg.landed_at = now
                if leg.on_landing:
                    leg.on_landing()
            for request_id in self._legs.keys() & received:
                self._legs[request_id].progress = Progress.GENERATING

    def carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Reconnect):
            self._shared.orders.reconnect.append(effect.peer.engine_id)
        elif isinstance(effect, CountCached):
            self._legs[self._request_ids[effect.handoff]].request.count_cached(effect.counts)
        elif isinstance(effect, StartAnswer):
            leg = self._legs[self._request_ids[effect.handoff]]
            is_awaited, leg.awaits_first_token = leg.awaits_first_token, False
            if is_awaited and self._core.first_tokens.fits(leg.request, effect.token):
                leg.on_landing = self._core.first_tokens.send(leg.request, effect.token)
                self._shared.metrics.record_first_token()
        elif isinstance(effect, Fail):
            request_id = self._request_ids[effect.handoff]
            leg = self._legs[request_id]
            leg.is_in_handoff, leg.has_failed = False, True
            if leg.progress is Progress.WAITING:
                self._shared.orders.fail.append(request_id)

    def forget_peer(self, engine_id: str) -> None:
        self._shared.orders.gone.append(engine_id)

    def release(self, handoff: str, now: float) -> bool:
        is_ours = handoff in self._request_ids or handoff in self.side.receives
        self.side.give_up(handoff, Outcome.CANCELLED, now, fail=True)
        return is_ours

    def progress(self, handoff: str, now: float) -> Progress:
        if handoff not in self._request_ids:
            return Progress.UNKNOWN
        leg = self._legs[self._request_ids[handoff]]
        return (
            self.side.progress(handoff, now) if leg.is_held_back or leg.progress is Progress.WAITING else leg.progress
        )

    def _in_handoff(self, request_ids: Iterable[str]) -> list[tuple[str, Leg]]:
        """Returns those of the requests that the state machine still has."""
        legs = (self._legs.get(request_id) for request_id in request_ids)
        return [(leg.handoff, leg) for leg in legs if leg and leg.handoff and leg.is_in_handoff]

    def _leave_handoff(self, leg: Leg, now: float) -> None:
        if leg.handoff and leg.is_in_handoff:
            leg.is_in_handoff = False
            self.side.give_up(leg.handoff, Outcome.CANCELLED, now, fail=False)

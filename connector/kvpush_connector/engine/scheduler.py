"""The part of the engine core that every kind of leg shares. It runs their state machines, and carries out effects.

Several threads meet here, under one lock: vLLM's, through the connector's hooks; the side channel's; and for prefill's
legs, the one that hears the ranks. Messages go out at once from any of them. Whatever touches vLLM's own state waits
for the next step, for which an idle engine is woken.
"""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from kvpush_connector import compiling, contract
from kvpush_connector.cache_report import CacheReport, HandOver
from kvpush_connector.contract import Progress
from kvpush_connector.control import Command, CoreStatus, GetStatus, Release
from kvpush_connector.engine.cache_ledger import CacheLedger
from kvpush_connector.engine.estate import Estate
from kvpush_connector.engine.hang_detector import SHORTEST_HANG_SECONDS, HangDetector
from kvpush_connector.engine.leg_scheduler import LegScheduler
from kvpush_connector.engine.load_meter import LoadMeter
from kvpush_connector.engine.receive_limit import STARVING_SHARE
from kvpush_connector.engine.steps import SLEEP_SECONDS, StepOrders
from kvpush_connector.handoff.decode import DecodeHandoff, DecodeSide
from kvpush_connector.handoff.effects import Effect, Ended, Send, Unpin
from kvpush_connector.handoff.messages import PROTOCOL_VERSION, Ask, Blocks, Container, Envelope, Outcome, Peer
from kvpush_connector.handoff.moves import is_move
from kvpush_connector.handoff.peers import Peers
from kvpush_connector.handoff.prefill import PrefillSide
from kvpush_connector.load_report import LoadReport
from kvpush_connector.metrics import MetricUpdate, MetricUpdates
from kvpush_connector.side_channel import SideChannel
from kvpush_connector.vllm_adapter.protocols import AllocatedBlocks, BlockIds
from kvpush_connector.vllm_adapter.request import Request, log_bad_params

if TYPE_CHECKING:
    from kvpush_connector.vllm_adapter.core import Core

log = logging.getLogger("vllm.kvpush")  # below vLLM's logger, to share its handler

SHORT_STEP_SECONDS = 1  # a step that takes longer counts as a long one
LASTING_QUARANTINE_SECONDS = 5  # a cancelled handoff's blocks are in quarantine too, until prefill has confirmed


class HandoffScheduler:
    def __init__(self, core: "Core", pushes: bool) -> None:
        self.parts: list[LegScheduler] = []  # the connector adds them, with that of the endpoint's own role first
        self.core, self.orders, self.metrics = core, StepOrders(step=1), MetricUpdates()
        self.requests: dict[str, Request] = {}  # every live one, split or not, by its id
        self.me = Peer(core.engine_id, *contract.side_channel(core.data_rank), core.ranks, core.stages)
        self.step_due = False
        writing_pods = span.pod_uids[1:] if (span := contract.own_span()) and pushes else ()
        self._container = Container(os.environ.get(contract.POD_UID_VARIABLE, ""), time.time(), writing_pods)
        self._peers, self._lock = Peers(self.me), threading.Lock()
        self._unpins: list[Blocks] = []
        self._last_unpins: list[Blocks] = []
        self._quarantined = 0
        self._mismatched: deque[str] = deque(maxlen=256)  # handoffs, for a router that asks why one failed
        shortest_hang = self.seconds_setting(contract.SHORTEST_HANG_SETTING, SHORTEST_HANG_SECONDS)
        self._hang_detector = HangDetector(shortest_hang, time.monotonic(), core.most_tokens_of_siblings)
        self.meter = LoadMeter()
        self.ledger: CacheLedger[bytes] | None = None  # if this cache's layout can be followed
        self._estate: Estate | None = None  # if it can be moved too
        self._given_up: list[int] = []  # the conversations that have moved on since the last step
        self._resumed: dict[str, list[int]] = {}  # the tokens that each resumed request's grammar has yet to see
        self._quarantined_since: float | None = None
        self._starved_since: float | None = None
        self._channel = SideChannel(self.me.host, self.me.port)
        core.serve_side_channel(partial(self._channel.serve, self))

    def seconds_setting(self, name: str, default: float) -> float:
        return msgspec.convert(self.core.settings.get(name, default), float, strict=False)

    def cache_bound(self) -> None:
        for part in self.parts:
            part.cache_bound()
        if (prefixes := self.core.prefixes).can_be_followed:
            self.ledger = CacheLedger(self.core.cache_tokens, prefixes.block_tokens, prefixes.is_cached)
            self._estate = Estate(self.ledger) if self.core.moves_prefixes else None

    def receives(self) -> Iterator[DecodeHandoff]:
        """All that wait for KV here or are in quarantine, legs and moves alike."""
        sides = (part.side for part in self.parts if isinstance(part.side, DecodeSide))
        return (receive for side in sides for receive in side.receives.values())

    def unpin_last(self, blocks: Blocks) -> None:
        """For a prompt's first blocks. vLLM evicts in the order of freeing, and the rest is of no use without them."""
        self._last_unpins.append(blocks)

    def give_up_copy(self, conversation: int | None) -> None:
        """A session needs one copy. Another would only push a different session out of the fleet's caches."""
        if conversation is not None:
            self._given_up.append(conversation)

    def request_arrived(self, request: Request) -> None:
        params = request.take_transfer_params()
        self.requests[request.id] = request
        self.core.defer_frees()
        if params.leaves_slots:
            self.core.waiting_line.keep_slots()
        if params.goes_first:
            self.core.waiting_line.put_first(request)
        if params.resumed_tokens is not None and not params.do_remote_decode:
            try:
                self._resumed[request.id] = self.core.resume(request, params.resumed_tokens)
            except ValueError as error:  # the API server checks a router's journal first, so this is not one
                log_bad_params(request.id, error)
        for part in self.parts:
            if part.takes(params):
                part.add_request(request, params)
        with self.event() as now:
            self.meter.request_arrived(request, not params.do_remote_decode, params.do_remote_prefill, params.new_share)
            if self.ledger and params.anchors and not request.is_placeholder:
                self.ledger.request_arrived(
                    request.id, params.anchors, request.block_hashes, request.prompt_tokens, now
                )

    def room_given(self, request: Request, blocks: AllocatedBlocks, tokens_to_receive: int) -> None:
        for part in self.parts:
            part.blocks_allocated(request, blocks, tokens_to_receive)
        with self._lock:
            self.meter.room_given(request.id, tokens_to_receive > 0)

    def request_is_ready(self, request: Request) -> None:
        """Notes that vLLM is trying to schedule a request, which it does only once its grammar has been compiled."""
        if tokens := self._resumed.pop(request.id, None):
            self.core.advance_grammar(request, tokens)

    def request_ended(self, request: Request, block_ids: BlockIds) -> dict[str, object] | None:
        self.requests.pop(request.id, None)
        self._resumed.pop(request.id, None)
        self.core.waiting_line.forget(request.id)
        with self.event() as now:
            self.meter.request_ended(request.id)
            if self.ledger:
                self.ledger.request_ended(request.id, now)
            if self._estate:
                self._estate.request_ended(now)
            if not self.requests:
                self._hang_detector.work_ended(now)
        answers = [part.finish_request(request, block_ids) for part in self.parts]
        return {name: value for answer in answers if answer for name, value in answer.items()} or None

    def tokens_to_receive(self, request: Request, cached_tokens: int) -> int | None:
        """Returns None if the request must wait, with no blocks."""
        answers = [part.tokens_to_receive(request, cached_tokens) for part in self.parts]
        return None if None in answers else sum(filter(None, answers))

    def is_stepping(self, now: float) -> bool:
        return self._hang_detector.hung_seconds(now) is None

    @property
    def excused_until(self) -> float:
        """When a kernel was last compiling. That may hold Python's lock, and so silence a rank that is well."""
        return self._hang_detector.excused_until

    @contextmanager
    def event(self, wake: bool = False) -> Iterator[float]:
        """Locks the state machines for one event, and then carries out their effects. Yields the time."""
        with self._lock:
            try:
                yield time.monotonic()
            finally:
                for part in self.parts:
                    effects, part.side.effects = part.side.effects, []
                    for effect in effects:
                        self._carry_out(effect)
                        part.carry_out(effect)
            if wake and self.needs_a_step():
                self.core.wake()

    def take_orders(self, scheduled: Mapping[str, int]) -> StepOrders:
        """Frees the unpinned blocks and returns the ranks' orders, as a step with these requests is scheduled."""
        for part in self.parts:
            part.before_step()
        if self._estate and self.core.is_draining:
            self._bequeath(self._estate)
        with self._lock:
            for blocks in (*self._unpins, *self._last_unpins):
                self.core.unpin(blocks)
            while self._given_up and self.ledger:
                self.core.prefixes.evict_first(self.ledger.give_up(self._given_up.pop()))
            orders, self.orders = self.orders, StepOrders(step=self.orders.step + 1)
            self._unpins, self._last_unpins, self._given_up, self.step_due = [], [], [], False
            self._hang_detector.step_scheduled(sum(scheduled.values()), time.monotonic())
            self.meter.step_scheduled(scheduled, time.monotonic())
        for part in self.parts:
            part.step_ordered(orders, scheduled)
        return orders

    def _bequeath(self, estate: Estate) -> None:
        with self.event() as now:
            sides = (part.side for part in self.parts if isinstance(part.side, PrefillSide))
            loans = sum(not push.is_stalled(now) for side in sides for push in side.pushes.values())
            for send in estate.bequests(loans, now):
                self._carry_out(send)
        if not self.requests:
            self.sleep_unless_a_step_is_due()

    def sleep_unless_a_step_is_due(self) -> None:
        """Call it only when there is nothing to compute. Every event that needs a step ends the sleep.

        While data-parallel endpoints step together, all would wait for this one, so it does not sleep.
        """
        with self._lock:
            is_due = self.needs_a_step()
        if not is_due and not self.core.is_in_lockstep:
            self.core.sleep_until_woken(SLEEP_SECONDS)

    def take_metric_updates(self) -> list[MetricUpdate]:
        """vLLM asks once for each step's output, so this also marks that step's end."""
        with self._lock:
            self.meter.step_ended(time.monotonic())
            return self.metrics.take()

    def has_work(self) -> bool:
        with self._lock:
            now = time.monotonic()
            if self._estate and self.core.is_draining:
                self._estate.drain_began(now)
                if self._estate.must_stay(now):
                    return True
            return self.needs_a_step() or any(part.has_work(now) for part in self.parts)

    def on_envelope(self, envelope: Envelope) -> None:
        with self.event(wake=True) as now:
            delivery = self._peers.open(envelope)
            for reply in delivery.replies:
                self._carry_out(reply)
            if delivery.gone:
                self._peer_gone(delivery.gone, "another process has its address", now)
            for part in self.parts if delivery.is_ours else ():
                part.receive(envelope.sender, envelope.message, now)
            if self._estate and delivery.is_ours and isinstance(envelope.message, Ask):
                self._estate.asked(envelope.message.handoff, now)

    def on_command(self, command: Command) -> CoreStatus:
        with self.event(wake=True) as now:
            self._look_at_steps(now)
            if isinstance(command, Release):
                any(part.release(command.handoff, now) for part in self.parts)
            elif isinstance(command, HandOver):
                if self._estate:
                    self._estate.name_heirs(command.heirs, now)
            elif not isinstance(command, GetStatus):
                for peer in self._peers.ended_with(command.pod_uid, command.finished_at):
                    self._peer_gone(peer, "Kubernetes reports that its container ended", now)
            starved_seconds = None if self._starved_since is None else now - self._starved_since
            handoff = command.handoff if isinstance(command, GetStatus) else None
            progress = self._progress(handoff, now) if handoff else Progress.UNKNOWN
            hung_seconds = self._hang_detector.hung_seconds(now)
            wants_load = isinstance(command, GetStatus) and command.wants_load
            load = self._load_report(now) if wants_load else None
            stuck_seconds = next(filter(None, (part.stuck_seconds(now) for part in self.parts)), None)
            cache = self._cache_report(command.cache_version, now) if isinstance(command, GetStatus) else None
            moves = self.core.moves_prefixes, self.core.has_tier
            return CoreStatus(starved_seconds, stuck_seconds, progress, hung_seconds, load, cache, *moves)

    def _load_report(self, now: float) -> LoadReport:
        sessions = self.ledger.live_sessions(now) if self.ledger else None
        cut_off_from = tuple(name for part in self.parts for name in part.cut_off_from(now))
        return self.meter.report(self.core.used_tokens, now, sessions, cut_off_from)

    def _cache_report(self, since_version: int | None, now: float) -> CacheReport | None:
        if self.ledger is None or since_version is None:
            return None
        return self.ledger.report(since_version, now)

    def on_tick(self) -> None:
        with self.event(wake=True) as now:
            self._look_at_steps(now)
            for part in self.parts:
                part.tick(now)
            for send in self._estate.repeats() if self._estate else ():
                self._carry_out(send)
            quarantined = sum(part.side.quarantined_blocks(now) for part in self.parts)
            if quarantined != self._quarantined:
                self._quarantined = quarantined
                self.metrics.record_quarantined(quarantined)
            self._quarantined_since = (self._quarantined_since or now) if quarantined else None
            if self._quarantined_since and now > self._quarantined_since + LASTING_QUARANTINE_SECONDS:
                self._decline_what_cannot_fit()
            # A decode endpoint's stalled pushes are not worth its streams, so they do not count.
            sides = (part.side for part in self.parts if part is self.parts[0] or isinstance(part.side, DecodeSide))
            if sum(side.quarantined_blocks(now) for side in sides) < STARVING_SHARE * self.core.total_blocks:
                self._starved_since = None
            elif self._starved_since is None:
                self._starved_since = now
                log.error("kvpush: %d KV blocks are quarantined, which leaves no room to work", quarantined)

    def _look_at_steps(self, now: float) -> None:
        """A core that is stuck in a step reads no input, so a request that it has not taken in yet is work too."""
        if not self.requests and not self.core.has_unread_input:
            self._hang_detector.idle(now)
        self._hang_detector.compiled(compiling.compiled_at())

    def _progress(self, handoff: str, now: float) -> Progress:
        """Returns a handoff's progress.

        During a long step, an unknown one counts as queued: vLLM takes in new requests only between steps.
        """
        if handoff in self._mismatched:
            return Progress.MISMATCHED
        reported = (part.progress(handoff, now) for part in self.parts)
        progress = next((each for each in reported if each is not Progress.UNKNOWN), Progress.UNKNOWN)
        is_in_long_step = self._hang_detector.waited_seconds(now) > SHORT_STEP_SECONDS and self.is_stepping(now)
        return Progress.QUEUED if progress is Progress.UNKNOWN and is_in_long_step else progress

    def _decline_what_cannot_fit(self) -> None:
        """Gives back each request that is too long for the room beside the quarantine. It would block the queue."""
        usable = self.core.total_blocks - self._quarantined - 1  # vLLM keeps a block
        for request in list(self.requests.values()):
            if request.is_queued and self.core.blocks_for(request.prompt_tokens + request.output_tokens + 1) > usable:
                log.warning("kvpush: request %r does not fit beside the quarantined blocks", request.id)
                self.core.decline(request)

    def _peer_gone(self, peer: Peer, proof: str, now: float) -> None:
        log.info("kvpush: engine %r is gone: %s", peer.engine_id, proof)
        for part in self.parts:
            part.side.peer_gone(peer, now)
            part.forget_peer(peer.engine_id)
        self.metrics.record_gone(peer.engine_id)

    def _carry_out(self, effect: Effect) -> None:
        if isinstance(effect, Send):
            if self._peers.understands(effect.to, effect.message):
                self._channel.send(Envelope(self.me, self._container, effect.to, effect.message, PROTOCOL_VERSION))
        elif isinstance(effect, Unpin):
            self._unpins.append(effect.blocks)
        elif isinstance(effect, Ended) and not is_move(effect.handoff):
            self.metrics.record_outcome(effect.outcome)
            if effect.outcome is Outcome.MISMATCH:
                self._mismatched.append(effect.handoff)
            if effect.outcome not in (Outcome.WRITTEN, Outcome.CANCELLED, Outcome.ABORTED):
                log.warning("kvpush: handoff %r failed: %s", effect.handoff, effect.outcome)

    def needs_a_step(self) -> bool:
        is_due = (
            bool(self._unpins or self._last_unpins or self.metrics.items) or self.step_due or not self.orders.is_empty
        )
        return is_due or any(part.needs_a_step() for part in self.parts)

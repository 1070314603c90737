"""Decides who serves each attempt at a request, and learns from how the attempt ends.

A request's life here is `begin` once, then `schedule`, `reserve` and `report` for each attempt. `schedule` goes down
this list, and takes the first that applies:

1. A request that cannot be split, or whose prompt is too short to be worth it, goes to one endpoint.
2. A first attempt goes unsplit to a decode endpoint that a rollout has left without prefill, if the others need help.
3. A first attempt goes to the pair whose caches suit its prompt, or else to the least loaded pair. If the prompt seems
   to be cached on decode, decode is asked first, and may serve it alone.
4. After a failed handoff, the request goes to another pair, once.
5. With no pair left, it falls back to one endpoint, unless the fallback policy is Fail.

With objectives, `triage` may then put a first attempt elsewhere, or make it wait. With tenants, so may `backlog`.

A stream that is resumed starts again at the top, as a retry. Only a first attempt needs room on its endpoints. When
there is none, `schedule` raises Busy, and the caller waits in the queue. So it does while the fleet is asleep.
"""

import random
from collections.abc import Callable
from dataclasses import replace

from kvpush_connector.contract import Connector
from kvpush_connector.load_report import LoadReport
from kvpush_router.errors import Harmful, Refusal, Unservable
from kvpush_router.fleet.endpoint import Endpoint, PairingGroup
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.affinity import estimate_affinity
from kvpush_router.scheduling.backlog import BacklogLimit
from kvpush_router.scheduling.blame import FailedHandoff
from kvpush_router.scheduling.demand import DemandMeter
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import HandedOff, Outcome
from kvpush_router.scheduling.outlook import Outlooks
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Busy, Placement, Reason, Split, Unsplit
from kvpush_router.scheduling.prefixes import PrefixMemory
from kvpush_router.scheduling.queue import Line, Queue, Waiter
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.shares import Shares
from kvpush_router.scheduling.triage import Triage
from kvpush_router.settings import MAX_QUEUED_BYTES, FallbackPolicy, Settings

MAX_SPLIT_ATTEMPTS = 2
MAX_UNSPLIT_ATTEMPTS = 3
SUSPENDED = "This model is suspended, and has no engines until its spec.suspend is set to false."


class Scheduler:
    def __init__(self, settings: Settings, chance: random.Random | None = None) -> None:
        self._shares, self._outlooks, self.demand = Shares(settings.tenant_weights), Outlooks(), DemandMeter()
        # One tenant's waiting bodies must leave room for another's to be read, or they could never be shed for it.
        most_bytes = settings.body_memory_mib * 2**19 if settings.has_tenants else MAX_QUEUED_BYTES
        self.queue = Queue(settings.max_queued_requests, min(most_bytes, MAX_QUEUED_BYTES), self._shares)
        self.probing = bool(settings.probes_per_minute)
        self._settings = settings
        self._picker = Picker(self.probing, chance := chance or random.Random())
        self._triage = Triage(settings, self._outlooks, self._picker, chance) if settings.has_objectives else None
        self._backlog = BacklogLimit(self._outlooks, self._picker, settings.ttft_seconds)
        self._memory = PrefixMemory()

    def begin(self, facts: RequestFacts, now: float = 0.0) -> RequestState:
        affinity = estimate_affinity(facts.prefix, facts.tokens, self._memory)
        is_owed = bool(facts.tenant) and self._shares.is_owed(facts.tenant) and not self.queue.has(facts.tenant)
        return RequestState(facts, affinity, self._reason_not_to_split(facts), now, is_owed)

    def must_queue(self, request: RequestState) -> bool:
        """Whether a new request has to wait behind those in the queue, without asking for a placement first.

        None overtakes another tenant, or a more urgent request. One that needs no handoff may overtake one that does,
        which may be waiting only for room for that. With objectives any may, since the others have found no placement
        that meets them.
        """
        if not (self.queue and request.facts.generates):
            return False
        if not self.queue.is_turn_of(request.facts.tenant):
            return True
        if (first := self.queue.first_of(request.facts.tenant)) is None:
            return False
        if first.priority < request.facts.priority:
            return True
        return not self._aims_at_objectives and (self._needs_handoff(request) or not first.needs_handoff)

    def waiter_for(self, request: RequestState, size: int, wake: Callable[[], None]) -> Waiter:
        facts = request.facts
        line = Line.PINNED if facts.stored_id else Line.ON_TIME
        return Waiter(wake, facts.tenant, facts.priority, size, self._needs_handoff(request), line)

    def schedule(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        """Places the request's next attempt, and reserves nothing. Raises Busy, Harmful or Unservable if it cannot."""
        try:
            is_free_to_choose = request.facts.generates and not (request.is_retry or request.facts.stored_id)
            if is_free_to_choose and self._aims_at_objectives:
                return self._place_by_objectives(request, snapshot, now)
            usual = self._place(request, snapshot, now)
            is_limited = is_free_to_choose and request.facts.tenant
            return self._backlog.place(request, usual, snapshot, now) if is_limited else usual
        except Unservable:
            if snapshot.is_asleep and not request.is_retry:
                raise Busy from None  # the operator sees that a request waits, and starts the engines
            if not request.doubted:
                raise
            return self._place(replace(request, doubted=[]), snapshot, now)  # perhaps only a connection was lost

    def reserve(self, request: RequestState, placement: Placement, now: float = 0.0) -> Reservation:
        """Counts the attempt as load on its endpoints, and remembers where its prompt went."""
        self._memory.remember(request.facts.prefix, placement.endpoint.name)
        if self._settings.uses_load_reports and request.facts.generates:
            self._outlooks.note(request, placement, now)
        if self._triage and request.facts.generates:
            self._triage.note(request, placement)
        return Reservation(placement, request.facts.tokens, self.queue.wake_first)

    def charge(self, request: RequestState, snapshot: Snapshot) -> None:
        """Charges a request to its tenant once it has its first placement, and before it leaves the queue."""
        if request.facts.tenant and request.facts.generates:
            tokens = min(request.facts.tokens, snapshot.most_tokens)
            request.charged_tokens = self._shares.charge(request.facts.tenant, tokens)
            self.queue.wake_first()  # it may now be another tenant's turn

    def correct_charge(self, request: RequestState, prompt_tokens: int, answer_tokens: int) -> None:
        if request.charged_tokens:
            self._shares.correct(request.facts.tenant, request.charged_tokens, prompt_tokens, answer_tokens)
            self.queue.wake_first()

    def learn_load(self, endpoint: Endpoint, report: LoadReport, asked_at: float, now: float) -> None:
        self._outlooks.learn(endpoint, report, asked_at, now)
        self.queue.wake_first()

    def report(self, request: RequestState, placement: Placement, outcome: Outcome, now: float) -> list[FailedHandoff]:
        """Updates the pairs' health and the request's state. Returns the handoffs that are now known to have failed."""
        if isinstance(placement, Split) and isinstance(outcome, HandedOff):
            request.prefilled_on = placement.pair.prefill
            placement.pair.health.record_push(request.facts.tokens, outcome.is_timed, now)
            if self._settings.uses_load_reports and outcome.prompt_tokens:
                self._outlooks.learn_tokens(outcome.prompt_tokens, request.facts.tokens, now)
            if not self.probing:
                placement.pair.health.clear_failures()
        return blame.record_outcome(request, placement, outcome, now)

    def begin_resume(self, request: RequestState, group: PairingGroup, avoided: list[Endpoint]) -> None:
        """Starts the request's attempts afresh, after its stream has broken off. The suspicion on it stays."""
        request.resumes_in, request.unsplit_reason = group, self._reason_not_to_split(request.facts)
        request.failed_pairs, request.avoided = [], avoided
        request.unsplit_failures = request.unexplained_errors = 0

    def go_on_after_first_token(self, request: RequestState, group: PairingGroup) -> None:
        """Notes that a handoff failed when the client had a token. The retries go on as usual, but as resumes."""
        request.resumes_in = group

    def can_move(self, request: RequestState, snapshot: Snapshot, now: float, streaming_on: Endpoint | None) -> bool:
        """Whether the request would find a place, if its attempt on an unusable endpoint were given up now."""
        trial = replace(request)
        if streaming_on:
            self.begin_resume(trial, streaming_on.pairing_group, [])
        try:
            self.schedule(trial, snapshot, now)
        except Refusal:
            return False
        except Busy:
            pass  # a retry needs no room
        return not request.facts.stored_id

    def refusal(self, snapshot: Snapshot, now: float) -> str | None:
        """Says why a new request that is long enough to split would get 503 now. One that would queue is served."""
        try:
            self.schedule(self.begin(RequestFacts(self._settings.min_remote_prefill_tokens), now), snapshot, now)
        except Unservable as refusal:
            return str(refusal)
        except Busy:
            pass
        return None

    def _reason_not_to_split(self, facts: RequestFacts) -> Reason | None:
        if not facts.generates or not facts.can_split:
            return Reason.UNSPLITTABLE
        return Reason.SHORT_PROMPT if facts.tokens < self._settings.min_remote_prefill_tokens else None

    @property
    def _aims_at_objectives(self) -> bool:
        """Engines with a stock connector, or an earlier one of ours, make no load reports."""
        return self._triage is not None and self._outlooks.has_pace

    def _place_by_objectives(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        """A request that the usual rules refuse is refused all the same, so the fallback policy keeps its meaning."""
        try:
            usual = self._place(request, snapshot, now)
        except Busy:
            usual = None
        assert self._triage
        try:
            placement = self._triage.place(request, usual, snapshot, now)
        except Busy:
            if request.is_owed and usual:
                return usual
            raise
        if request.facts.tenant and not (request.is_owed or self._backlog.allows(request, placement, snapshot, now)):
            raise Busy
        return placement

    def _place(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        if blame.is_harmful(request):
            raise Harmful("Several engines were lost while they served this request, so it is not given to another.")
        if blame.is_at_fault(request):
            raise Unservable("Two engines failed to serve this request.")
        if snapshot.is_suspended and not snapshot.endpoints:
            raise Unservable(SUSPENDED)
        reason = request.unsplit_reason
        if reason and not reason.is_fallback:
            return self._place_unsplit(request, snapshot, reason)
        if placement := (self._place_retry if request.is_retry else self._place_first)(request, snapshot, now):
            return placement
        reason = reason or Reason.NO_PAIR
        if self._settings.fallback_policy is FallbackPolicy.FAIL:
            raise Unservable(f"The request could not be split ({reason}), and the fallback policy is Fail.")
        return self._place_unsplit(request, snapshot, reason)

    def _place_first(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement | None:
        may_fall_back = self._settings.fallback_policy is FallbackPolicy.LOCAL
        if may_fall_back and (unpaired := self._picker.unpaired_decode(snapshot)):
            return Unsplit(unpaired, Reason.NO_PAIR)
        tokens, seems_cached = request.facts.tokens, self._seems_cached(request)
        preferred = self._picker.pair_by_affinity(snapshot, request.affinity, 0 if seems_cached else tokens, now)
        if pair := preferred or self._picker.pair_by_load(snapshot, tokens, now):
            # Only our own connector can be asked whether it has the prompt.
            can_ask = pair.decode.connector is Connector.KV_PUSH and pair.decode.identity is not None
            local_below = self._settings.min_remote_prefill_tokens if seems_cached and can_ask else 0
            return Split(pair, local_below, by_affinity=pair is preferred)
        if not snapshot.settled:
            raise Busy  # an endpoint has just joined, and may complete a pair
        return None

    def _place_retry(self, request: RequestState, snapshot: Snapshot, now: float) -> Split | None:
        if request.unsplit_reason is Reason.PROMPT_MISMATCH or len(request.failed_pairs) >= MAX_SPLIT_ATTEMPTS:
            return None
        pair = self._picker.pair_for_retry(snapshot, request, now)
        return Split(pair) if pair else None

    def _place_unsplit(self, request: RequestState, snapshot: Snapshot, reason: Reason) -> Unsplit:
        candidates, stored_id = snapshot.for_unsplit, request.facts.stored_id
        if request.is_retry or stored_id:
            allowed = [endpoint for endpoint in snapshot.endpoints if request.may_answer_on(endpoint)]
            holders = [endpoint for endpoint in allowed if stored_id and stored_id.startswith(endpoint.id_prefix)]
            candidates = snapshot.order_for_unsplit(holders or allowed)
        needs_room = request.facts.generates and not request.is_retry
        if candidates.endpoints and request.unsplit_failures < MAX_UNSPLIT_ATTEMPTS:
            return Unsplit(self._picker.single_endpoint(candidates, request.affinity, needs_room), reason)
        if needs_room and not snapshot.settled:
            raise Busy  # the last endpoint has left, and its successor has just joined
        raise Unservable("No engine is ready to serve this request.")

    def _needs_handoff(self, request: RequestState) -> bool:
        return request.unsplit_reason is None and not self._seems_cached(request)

    def _seems_cached(self, request: RequestState) -> bool:
        """Guesses whether decode has nearly all of the prompt. The guess is generous, because decode checks it."""
        affinity = request.affinity
        return bool(affinity.shared_tokens) and affinity.new_tokens < 2 * self._settings.min_remote_prefill_tokens

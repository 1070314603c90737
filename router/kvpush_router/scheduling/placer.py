"""Chooses where each attempt at a request runs, and learns from how it ends. Every placement is made in `place`."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from kvpush_router.errors import Refusal, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.affinity import estimate_affinity
from kvpush_router.scheduling.blame import FailedHandoff
from kvpush_router.scheduling.cache_index import CacheIndex
from kvpush_router.scheduling.candidates import Candidates
from kvpush_router.scheduling.filters import Filters
from kvpush_router.scheduling.heirs import heir_of_stream
from kvpush_router.scheduling.latency_model import LatencyModel, Option
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.load_estimate import LoadEstimates, Work
from kvpush_router.scheduling.outcome import HandedOff, Outcome
from kvpush_router.scheduling.parts import Parts
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Asleep, Busy, Late, Placement, Split, WaitsApart
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.score import Choice, LeastDelay, Score, delay_of
from kvpush_router.scheduling.slo_policy import SloPolicy
from kvpush_router.settings import Settings


class Placer:
    def __init__(self, settings: Settings, chance: random.Random, on_room: Callable[[], None]) -> None:
        self._settings, self._chance, self._on_room, self.caches = settings, chance, on_room, CacheIndex()
        self.estimates, picker = LoadEstimates(), Picker(settings.has_probes, chance)
        self.candidates, self._filters = Candidates(settings, self.estimates, picker, chance), Filters(settings)
        self._parts = Parts(settings, chance)
        self._score: Score = SloPolicy(settings, chance) if settings.has_objectives else LeastDelay(chance)

    @property
    def aims_at_objectives(self) -> bool:
        """Engines with a stock connector make no load reports."""
        return self._settings.has_objectives and self.estimates.has_pace

    def begin(self, facts: RequestFacts, now: float = 0.0) -> RequestState:
        affinity = estimate_affinity(facts.prefix, facts.tokens, self.caches)
        anchors = facts.prefix.anchors() if facts.generates and facts.prompts == 1 else None
        return RequestState(facts, affinity, self.candidates.reason_not_to_split(facts), now, anchors)

    def place(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        """Places the request's next attempt, and reserves nothing. Raises Busy or a Refusal if it cannot."""
        if now > request.arrived_at and request.anchors:
            request.affinity = estimate_affinity(request.facts.prefix, request.facts.tokens, self.caches)
        part = self._parts.of(request, snapshot)
        try:
            return self._place_in(request, part, now)
        except Busy as busy:
            if part is snapshot or isinstance(busy, Late):
                raise
            raise WaitsApart from None  # the rest of the fleet may have room for those behind it

    def _place_in(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        """Only a first attempt has a choice, and only load reports can tell one candidate from another.

        A request that has no usual placement is refused whatever the score, so the fallback policy keeps its meaning.
        """
        request.option = None
        if request.resumes_from and (heir := self.heir_of_stream(request, snapshot, now)):
            return heir
        if not (request.facts.generates and self.estimates.has_pace):
            return self._usual(request, snapshot, now)
        model = LatencyModel(self.estimates, request, snapshot, now, self._settings.may_cross_roles)
        if request.is_retry or request.facts.stored_id:
            request.option = model.predict(placement := self._usual(request, snapshot, now))
            return placement
        try:
            usual = self._usual(request, snapshot, now)
            if not (snapshot.has(usual.endpoint) and all(map(self.estimates.of, usual.endpoints))):
                return usual  # it is a last resort, or nothing is known of its load
        except Asleep:
            raise
        except Busy:
            usual = None
        request.option = self._choose(Choice(request, usual, snapshot, model))
        return request.option.placement

    def heir_of_stream(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement | None:
        part = self._parts.of(request, snapshot)
        return heir_of_stream(request, part, LatencyModel(self.estimates, request, part, now, False), self._settings)

    def _choose(self, choice: Choice) -> Option:
        choice.seen.extend(filter(None, map(choice.model.predict, self.candidates.all(choice))))
        try:
            best = self._score.pick(choice, self._filters.allowed(choice))
        except Busy:
            if choice.request.is_owed and choice.seen:  # a tenant that is owed service waits for no better moment
                return min(choice.seen, key=partial(delay_of, choice))
            raise
        self._filters.check_room(choice, best)
        return best

    def refusal(self, snapshot: Snapshot, now: float, request: RequestState | None = None) -> str | None:
        """Says why the request would be refused now, or else a new one that is long enough to split.

        It reserves nothing and teaches nothing, so asking does not change where any request goes.
        """
        draws = self._chance.getstate()
        try:
            request = request or self.begin(RequestFacts(self._settings.short_prompt_tokens))
            self._usual(request, self._parts.of(request, snapshot), now)
        except Refusal as refusal:
            return str(refusal)
        except Busy:
            pass  # it would wait, and then be served
        finally:
            self._chance.setstate(draws)
        return None

    def reserve(self, request: RequestState, placement: Placement, now: float) -> Reservation:
        """Counts the attempt as load on its endpoints, and remembers where its prompt went."""
        facts, option = request.facts, request.option
        if request.anchors:
            keeps_copy = isinstance(placement, Split) and not (placement.local_below or placement.gives_up_copy)
            for endpoint in placement.endpoints if keeps_copy else [placement.endpoint]:
                self.caches.note_sent(endpoint, request.anchors.hashes, now)
        reservation = Reservation(placement, facts.tokens, self._on_room, facts.sequences)
        if not option and placement.lender and (estimate := self.estimates.of_streams(placement.endpoint)):
            estimate.add(Work(0, 0, self.estimates.tokens_of(facts), 1, now))  # a stream that is handed over
        elif option and option.placement is placement:
            reservation.on_release = option.add_to_estimates(self.estimates.tokens_of(facts), facts.sequences, now)
            self._score.note(option)
        return reservation

    def report(self, request: RequestState, placement: Placement, outcome: Outcome, now: float) -> list[FailedHandoff]:
        """Updates the pairs' health and the request's state. Returns the handoffs that are now known to have failed."""
        if isinstance(placement, Split) and isinstance(outcome, HandedOff):
            request.prefilled_on = placement.pair.prefill
            placement.pair.health.record_push(request.facts.tokens, outcome.is_timed, now)
            if not self._settings.has_probes:
                placement.pair.health.clear_failures()
        return blame.record_outcome(request, placement, outcome, now)

    def begin_resume(self, request: RequestState, lost: Endpoint, avoided: list[Endpoint]) -> None:
        """Starts the request's attempts afresh, after its stream has broken off. The suspicion on it stays."""
        request.resumes_from, request.unsplit_reason = lost, self.candidates.reason_not_to_split(request.facts)
        request.failed_pairs, request.avoided, request.option = [], avoided, None
        request.unsplit_failures = request.unexplained_errors = 0

    def _usual(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        try:
            return self.candidates.usual(request, snapshot, now)
        except Unservable:
            if snapshot.intent.is_asleep and not request.resumes_from and not blame.is_at_fault(request):
                raise Asleep from None  # the operator sees that a request waits, and starts the engines
            if not request.doubted:
                raise
            return self.candidates.usual(replace(request, doubted=[]), snapshot, now)  # perhaps only a connection died

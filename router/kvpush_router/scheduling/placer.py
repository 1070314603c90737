"""Chooses where each attempt at a request runs, and learns from how it ends. Every placement is made in `place`."""

import random
from collections.abc import Callable
from dataclasses import replace

from kvpush_router.errors import Refusal, Unservable
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.affinity import estimate_affinity
from kvpush_router.scheduling.blame import FailedHandoff
from kvpush_router.scheduling.candidates import Candidates
from kvpush_router.scheduling.filters import Filters
from kvpush_router.scheduling.latency_model import LatencyModel, Option
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.load_estimate import LoadEstimates
from kvpush_router.scheduling.outcome import HandedOff, Outcome
from kvpush_router.scheduling.picker import Picker
from kvpush_router.scheduling.placement import Asleep, Busy, Placement, Split
from kvpush_router.scheduling.prefixes import PrefixMemory
from kvpush_router.scheduling.request import RequestFacts, RequestState
from kvpush_router.scheduling.score import Choice, LeastDelay, Score
from kvpush_router.scheduling.slo_policy import SloPolicy
from kvpush_router.settings import Settings


class Placer:
    def __init__(self, settings: Settings, chance: random.Random, on_room: Callable[[], None]) -> None:
        self._settings, self._on_room, self._memory = settings, on_room, PrefixMemory()
        self.estimates, picker = LoadEstimates(), Picker(bool(settings.probes_per_minute), chance)
        self.candidates, self._filters = Candidates(settings, self.estimates, picker, chance), Filters(settings)
        self._score: Score = (
            SloPolicy(settings, self.estimates, picker, chance) if settings.has_objectives else LeastDelay()
        )

    @property
    def aims_at_objectives(self) -> bool:
        """Engines with a stock connector make no load reports."""
        return self._settings.has_objectives and self.estimates.has_pace

    def begin(self, facts: RequestFacts, now: float = 0.0) -> RequestState:
        affinity = estimate_affinity(facts.prefix, facts.tokens, self._memory)
        return RequestState(facts, affinity, self.candidates.reason_not_to_split(facts), now)

    def place(self, request: RequestState, snapshot: Snapshot, now: float) -> Placement:
        """Places the request's next attempt, and reserves nothing. Raises Busy or a Refusal if it cannot.

        Only a first attempt has a choice, and only load reports can tell one candidate from another. A request that has
        no usual placement is refused whatever the score, so the fallback policy keeps its meaning.
        """
        has_choice = request.facts.generates and not (request.is_retry or request.facts.stored_id)
        if not (has_choice and self.estimates.has_pace):
            return self._usual(request, snapshot, now)
        try:
            usual = self._usual(request, snapshot, now)
            if not all(map(self.estimates.of, usual.endpoints)):
                return usual
        except Asleep:
            raise
        except Busy:
            usual = None
        model = LatencyModel(self.estimates, self._settings, now, snapshot.prefills)
        choice, options = Choice(request, usual, snapshot, model), list[Option]()
        for candidate in self.candidates.all(choice, self._score.wants_stand_ins(now)):
            if (option := model.predict(request, candidate)) is None:
                continue
            choice.seen.append(option)
            if self._filters.allow(choice, option):
                options.append(option)
                if self._score.is_good_enough(choice, option):
                    break
        try:
            return self._score.pick(choice, options)
        except Busy:
            if request.is_owed and usual:  # a tenant that is owed service waits for no better moment
                return usual
            raise

    def refusal(self, snapshot: Snapshot, now: float, request: RequestState | None = None) -> str | None:
        """Says why the request would be refused now, or else a new one that is long enough to split."""
        try:
            self._usual(request or self.begin(RequestFacts(self._settings.min_remote_prefill_tokens)), snapshot, now)
        except Refusal as refusal:
            return str(refusal)
        except Busy:
            pass  # it would wait, and then be served
        return None

    def reserve(self, request: RequestState, placement: Placement, now: float = 0.0) -> Reservation:
        """Counts the attempt as load on its endpoints, and remembers where its prompt went."""
        self._memory.remember(request.facts.prefix, placement.endpoint.name)
        if self._settings.uses_load_reports and request.facts.generates:
            self.estimates.note(request, placement, now)
            self._score.note(request, placement)
        return Reservation(placement, request.facts.tokens, self._on_room)

    def report(self, request: RequestState, placement: Placement, outcome: Outcome, now: float) -> list[FailedHandoff]:
        """Updates the pairs' health and the request's state. Returns the handoffs that are now known to have failed."""
        if isinstance(placement, Split) and isinstance(outcome, HandedOff):
            request.prefilled_on = placement.pair.prefill
            placement.pair.health.record_push(request.facts.tokens, outcome.is_timed, now)
            if self._settings.uses_load_reports and outcome.prompt_tokens:
                self.estimates.learn_tokens(outcome.prompt_tokens, request.facts.tokens, now)
            if not self._settings.probes_per_minute:
                placement.pair.health.clear_failures()
        return blame.record_outcome(request, placement, outcome, now)

    def begin_resume(self, request: RequestState, lost: Endpoint, avoided: list[Endpoint]) -> None:
        """Starts the request's attempts afresh, after its stream has broken off. The suspicion on it stays."""
        request.resumes_from, request.unsplit_reason = lost, self.candidates.reason_not_to_split(request.facts)
        request.failed_pairs, request.avoided = [], avoided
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

"""Predicts what one request would mean on each endpoint: its own waits, and the delay that it adds to others.

A request has two parts, which may run on one endpoint or on two. Computing its prompt stalls every stream there, and
answering it makes each of their steps a little longer. Each part is predicted once for each endpoint.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from kvpush_connector.step_time import attention_pairs
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.load import FEW
from kvpush_router.scheduling.load_estimate import LoadEstimate, LoadEstimates, Work
from kvpush_router.scheduling.placement import Placement, Split
from kvpush_router.scheduling.request import RequestState

MOVE_STEPS = 5  # that the two ends of a move take, beside the link's time
HANDOFF_STEPS = 2  # likewise, that decode takes after the last write
RETRY_RISK_SECONDS = 1  # that a move must save a retry. The same fault may have taken the lender, unseen so far
KEPT_FOR_THE_OWED = 1 / 16  # of each cache, for the tenants that are owed service
BUSIEST = 0.8  # the share of its time that an endpoint is expected to give to prompts, at most


@dataclass(slots=True)
class Computing:
    """The prompt, on one endpoint."""

    estimate: LoadEstimate
    lender: Endpoint | None  # from which its prefix is moved first
    new_tokens: float
    work_seconds: float  # that those add to the endpoint's steps
    repeated_seconds: float  # the part of that which another endpoint's cache would have saved
    backlog_seconds: float
    first_token_seconds: float  # from now, if it has room
    stalled_streams: float


@dataclass(slots=True)
class Answering:
    """The answer, on one endpoint."""

    estimate: LoadEstimate
    room_seconds: float  # until enough answers have ended for it to fit
    token_seconds: float  # with no prompt beside it
    seconds: float  # of the whole answer, with the prompts that are expected beside it
    others_seconds: float  # that it adds to the other streams together
    evicted_seconds: float  # that other sessions are expected to compute again, because of the room that it takes


@dataclass(slots=True)
class Option:
    """A candidate placement, with what it is predicted to mean."""

    placement: Placement
    computing: Computing
    answering: Answering
    room_seconds: float
    handoff_seconds: float  # between its first token and its second

    def add_to_estimates(self, tokens: float, streams: int, now: float) -> Callable[[], None]:
        """Counts an attempt on its endpoints, until their reports include it. Returns what to call at its end."""
        computing, prompt = self.computing.estimate, (self.computing.new_tokens, self.computing.work_seconds)
        if computing is self.answering.estimate:
            computing.add(Work(*prompt, tokens, streams, now))
        else:
            computing.add(Work(*prompt, tokens, 0, now))
            self.answering.estimate.add(Work(0, 0, tokens, streams, now))
        return partial(self.answering.estimate.take_back, tokens, streams)


class LatencyModel:
    """Good for one request, at one moment."""

    def __init__(self, estimates: LoadEstimates, request: RequestState, snapshot: Snapshot, now: float, moves: bool):
        self.estimates, self.now, self._request, self._snapshot = estimates, now, request, snapshot
        facts, self._cached = request.facts, request.affinity.cached
        self.tokens = estimates.tokens_of(facts)
        self.answer_tokens = min(estimates.answer_tokens.value, facts.most_answer_tokens or math.inf)
        self._scale = self.tokens / max(1, facts.tokens)
        self._moves = moves
        self._lenders = list(itertools.islice(filter(self._may_lend, self._cached), FEW))
        self._most_cached = next((self._scale * n for each, n in self._cached.items() if each.usable or each.lends), 0)
        self._computing: dict[Endpoint, Computing | None] = {}
        self._answering: dict[Endpoint, Answering | None] = {}

    @cached_property
    def least_first_token_seconds(self) -> float:
        """On an idle endpoint that has as much of it cached as any."""
        return self.estimates.idle_seconds(self.tokens - self._most_cached, self._most_cached)

    def predict(self, placement: Placement) -> Option | None:
        """Returns None if nothing is known of an endpoint. It gives the placement its lender."""
        computer = placement.computes_prompt
        if not ((computing := self.computing(computer)) and (answering := self.answering(placement.endpoint))):
            return None
        placement.new_share = min(1.0, computing.new_tokens / max(1.0, self.tokens))
        placement.lender = computing.lender
        if computer is placement.endpoint:
            return Option(placement, computing, answering, answering.room_seconds, 0.0)
        assert isinstance(placement, Split)
        placement.gives_up_copy = self._moves and self._can_move(placement.endpoint, computer, computing.estimate)
        room_seconds = max(answering.room_seconds, self._room_seconds(computing.estimate, 1))
        return Option(
            placement, computing, answering, room_seconds, self._handoff_seconds(placement, computing, answering)
        )

    def computing(self, endpoint: Endpoint) -> Computing | None:
        if endpoint not in self._computing:
            estimate = self.estimates.of(endpoint)
            self._computing[endpoint] = self._predict_computing(endpoint, estimate) if estimate else None
        return self._computing[endpoint]

    def answering(self, endpoint: Endpoint) -> Answering | None:
        if endpoint not in self._answering:
            estimate = self.estimates.of_streams(endpoint)
            self._answering[endpoint] = self._predict_answering(endpoint, estimate) if estimate else None
        return self._answering[endpoint]

    def _predict_computing(self, endpoint: Endpoint, estimate: LoadEstimate) -> Computing:
        cached = self._cached_on(endpoint)
        work, lender, move_seconds = self._work_seconds(estimate, cached), None, 0.0
        for each in self._lenders:
            if (theirs := self._cached_on(each)) > cached and self._can_move(each, endpoint, estimate):
                seconds = (theirs - cached) * self._link_seconds(each) + MOVE_STEPS * estimate.present_step_seconds
                rest, risk = self._work_seconds(estimate, theirs), RETRY_RISK_SECONDS * self._request.is_retry
                if seconds + risk < work - rest or not self._snapshot.has(each):
                    cached, work, lender, move_seconds = theirs, rest, each, seconds
                break
        repeated = work - self._work_seconds(estimate, self._most_cached) if self._most_cached > cached else 0.0
        new_tokens, backlog = self.tokens - cached, estimate.backlog_seconds(self.now)
        # With async scheduling a new request waits out the steps under way, and its last chunk takes a whole step.
        steps = estimate.present_step_seconds * (2.5 if estimate.streams else 1)
        seconds = max(backlog, move_seconds) + estimate.elapsed(new_tokens, work) + steps
        streams = float(estimate.streams)
        if siblings := [it.streams for each in endpoint.siblings[:FEW] if (it := self.estimates.of(each))]:
            streams += sum(siblings) * len(endpoint.siblings) / len(siblings)  # they step together
        return Computing(estimate, lender, new_tokens, work, repeated, backlog, seconds, streams)

    def _predict_answering(self, endpoint: Endpoint, estimate: LoadEstimate) -> Answering:
        sequences, tokens_per_step = self._request.facts.sequences, max(1.0, self.estimates.tokens_per_step.value)
        added = estimate.pace.added_seconds(sequences, sequences * self.tokens) / tokens_per_step
        token_seconds = estimate.step_seconds / tokens_per_step + added
        tokens = self.answer_tokens / (1 - min(BUSIEST, estimate.prompt_share.value))
        room_seconds, evicted = self._room_seconds(estimate, sequences), self._evicted_seconds(endpoint, estimate)
        return Answering(
            estimate, room_seconds, token_seconds, tokens * token_seconds, tokens * added * estimate.streams, evicted
        )

    def _handoff_seconds(self, placement: Split, computing: Computing, answering: Answering) -> float:
        """What prefill has cached is written while it computes the rest, and so is each chunk but the last."""
        pair = placement.pair
        slowdown = max(pair.cost, pair.health.slowdown if pair.health.slow_until > self.now else 1)
        per_token, lacking = self._link_seconds(pair.prefill) * slowdown, self.tokens - self._cached_on(pair.decode)
        last_chunk = min(lacking, computing.new_tokens, computing.estimate.pace.chunk_tokens)
        written_early = computing.work_seconds * (computing.new_tokens > last_chunk)
        seconds = max(last_chunk * per_token, lacking * per_token - written_early)
        return seconds + HANDOFF_STEPS * answering.estimate.step_seconds

    def _room_seconds(self, estimate: LoadEstimate, sequences: int) -> float:
        """How long until it has the slots, and its cache holds the prompt. One with no stream has them in its turn."""
        if not estimate.streams:
            return 0.0
        is_owed = self._request.is_owed
        kept = KEPT_FOR_THE_OWED if self._request.facts.tenant and not is_owed else 0
        for_slots = 0 if is_owed else _turnovers(estimate.streams, sequences, estimate.slots)
        turnovers = max(_turnovers(estimate.held_tokens, self.tokens, (1 - kept) * estimate.cache_tokens), for_slots)
        return turnovers and turnovers * self.estimates.answer_tokens.value * estimate.step_seconds

    def _evicted_seconds(self, endpoint: Endpoint, estimate: LoadEstimate) -> float:
        """Its new tokens push out as many old ones. The more of the cache is live, the likelier those are needed."""
        if not (likely_tokens := estimate.report.sessions.likely_tokens):
            return 0.0
        added = self.tokens - self._cached_on(endpoint)
        chance = ((likely_tokens + added) / estimate.cache_tokens) ** 2
        return min(2, chance) * self._work_seconds(estimate, self.tokens - added)

    def _cached_on(self, endpoint: Endpoint) -> float:
        return self._scale * self._cached.get(endpoint, 0)

    def _work_seconds(self, estimate: LoadEstimate, cached: float) -> float:
        tokens = self.tokens - cached
        return estimate.pace.work_seconds(tokens, attention_pairs(cached, tokens) / self._request.facts.prompts)

    def _link_seconds(self, source: Endpoint) -> float:
        own = (estimate := self.estimates.of(source)) and estimate.report.push_seconds_per_token
        return own or self.estimates.push_seconds_per_token

    def _may_lend(self, endpoint: Endpoint) -> bool:
        """One that drains always may. Otherwise it must have no tier, where the prefix may be, and be above suspicion.

        A request that has failed on an endpoint knows of its death before any poll does.
        """
        if not (endpoint.lends and self._snapshot.has(endpoint)):
            return endpoint.lends
        return self._moves and not endpoint.has_tier and not self._request.has_failed_on(endpoint)

    def _can_move(self, lender: Endpoint, endpoint: Endpoint, estimate: LoadEstimate) -> bool:
        return (
            endpoint in self._snapshot.neighbours.borrowers_of(lender)
            and lender.name not in estimate.report.cut_off_from
        )


def _turnovers(taken: float, wanted: float, capacity: float) -> float:
    """The share of the running answers that must end before `wanted` fits. At most `capacity` is running."""
    return max(0, taken + min(wanted, capacity) - capacity) / max(1, min(taken, capacity))

"""Predicts what one more request would mean for an endpoint: its first token, its pace, and the harm to others.

A prompt makes the steps that compute it longer, which delays every stream on that endpoint. A stream that runs faster
than the objective builds up *slack*, and a delay uses that up. One that ends before it has made the rest good misses
the objective. Nobody knows when an answer will end, so each token is given the same chance of being the last. A
prompt's *harm* is the number of streams that it is expected to make miss.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kvpush_connector.contract import Role
from kvpush_connector.step_time import UNREACHABLE
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.load import FEW, SAMPLE, has_room
from kvpush_router.scheduling.load_estimate import LoadEstimate, LoadEstimates
from kvpush_router.scheduling.placement import Placement
from kvpush_router.scheduling.request import RequestState
from kvpush_router.settings import Settings

USABLE = 0.92  # the share of an objective, or of a cache, that predictions may fill. The rest covers their errors
BUSIEST = 0.75  # the share of its time that an endpoint can give to prompts before they queue, and spoil its streams


@dataclass(frozen=True, slots=True)
class Option:
    """A candidate placement, with what it is predicted to mean."""

    placement: Placement
    backlog_seconds: float  # where its prompt is computed
    room_seconds: float  # until enough answers have ended for it to fit
    first_token_seconds: float  # from now, if it has room
    step_seconds: float  # of the endpoint that answers
    chance_of_pace: float
    harm: float
    is_cached: bool  # most of its prompt is, so it would be more work elsewhere


@dataclass(frozen=True)
class LatencyModel:
    """Good for one moment."""

    estimates: LoadEstimates
    settings: Settings
    now: float
    prefills: Sequence[Endpoint]
    _harms: dict[tuple[Endpoint, float], float] = field(default_factory=dict)

    @property
    def tpot_seconds(self) -> float | None:
        return self.settings.tpot_seconds

    def predict(self, request: RequestState, placement: Placement) -> Option | None:
        """Returns None if nothing is known of an endpoint, or this router has filled the one that answers."""
        computer, computed = self.estimates.prompt_work(request, placement)
        endpoint, tokens = placement.endpoint, self.estimates.tokens_of(request)
        computing, answering = self.estimates.of(computer), self.estimates.of(endpoint)
        is_pushed, miscount = computer is not endpoint, self.estimates.tokens_per_estimate.value
        if not (computing and answering and has_room(endpoint, request.facts.tokens * is_pushed, miscount)):
            return None
        room_seconds = self._room_seconds(endpoint, answering, tokens)
        if is_pushed and computer.role is Role.DECODE:  # a stand-in's streams need their room too
            room_seconds = max(room_seconds, self._room_seconds(computer, computing, tokens))
        seconds = self._first_token_seconds(computing, computed)
        return Option(
            placement,
            computing.backlog_seconds(self.now),
            room_seconds,
            seconds,
            answering.light_step_seconds(),
            self._chance_of_pace(answering, seconds) * self._chance_of_being_spared(endpoint, answering),
            self.harm(computer, computed),
            is_cached=computed < tokens / 2,
        )

    def _first_token_seconds(self, estimate: LoadEstimate, tokens: float) -> float:
        """With async scheduling a new request waits out the step under way, and its last chunk takes a whole step."""
        return estimate.backlog_seconds(self.now) + estimate.prompt_seconds(tokens) + 2 * estimate.light_step_seconds()

    def harm(self, endpoint: Endpoint, tokens: float) -> float:
        """Siblings step together, so a prompt delays their streams too."""
        if (endpoint, tokens) not in self._harms:
            some = endpoint.siblings[:FEW]
            to_siblings = sum(self._harm_on(each, tokens) * len(endpoint.siblings) / len(some) for each in some)
            self._harms[endpoint, tokens] = self._harm_on(endpoint, tokens) + to_siblings
        return self._harms[endpoint, tokens]

    def _chance_of_pace(self, estimate: LoadEstimate, begins_in: float) -> float:
        """The chance that a stream which begins then keeps to the objective, given the prompts that are still ahead."""
        if self.tpot_seconds is None:
            return 1.0
        if estimate.streams and self._token_seconds(estimate, 1) > USABLE * self._objective(estimate):
            return 0.0
        tokens_left = max(0.0, estimate.backlog_seconds(self.now) - begins_in) / estimate.prompt_seconds(1)
        return self._lasts_for(tokens_left * estimate.pace.seconds_per_token / self._gain(estimate))

    def _chance_of_being_spared(self, endpoint: Endpoint, estimate: LoadEstimate) -> float:
        """The chance that a stream on a prefill endpoint is not spoiled by the prompts that have yet to come.

        That depends on whether the other prefill endpoints can take them all.
        """
        if self.tpot_seconds is None or endpoint.role is not Role.PREFILL or not self.prefills:
            return 1.0
        busy, free = self._prefills_busy_and_free
        free = max(0.0, free - (not estimate.streams))
        left_over = max(0.0, busy / BUSIEST - free) / max(1.0, len(self.prefills) - free)
        return max(0.0, 1 - left_over)

    def risk_of_starting_early(self, endpoint: Endpoint) -> float:
        """The chance that a stream misses because prefill's token came a step early, which lengthens its first gap."""
        if self.tpot_seconds is None or (estimate := self.estimates.of(endpoint)) is None:
            return 0.0
        return 1 - self._lasts_for(estimate.light_step_seconds() / self._gain(estimate))

    def _room_seconds(self, endpoint: Endpoint, estimate: LoadEstimate, tokens: float) -> float:
        """How long until it has a slot, and its cache holds the prompt.

        With objectives, the streams also keep room to grow, since one that is preempted would miss them.
        """
        if not (endpoint.identity and estimate.streams):
            return 0.0
        answer_tokens, cache_tokens = self.estimates.answer_tokens.value, endpoint.identity.kv_cache_tokens or 0
        fullest = USABLE if self.settings.has_objectives else 1
        turnovers = max(
            _turnovers(estimate.held_tokens, tokens, fullest * cache_tokens),
            _turnovers(estimate.streams, 1, endpoint.identity.max_requests),
        )
        return turnovers * answer_tokens * self._token_seconds(estimate)

    @cached_property
    def _prefills_busy_and_free(self) -> tuple[float, float]:
        """How many prefill endpoints the latest prompts would keep busy, and how many have no stream."""
        some = list(filter(None, map(self.estimates.of, self.prefills[:: -(-len(self.prefills) // SAMPLE)])))
        busy = sum(estimate.prompt_seconds(estimate.prompt_rate.value) for estimate in some)
        scale = len(self.prefills) / max(1, len(some))
        return scale * busy, scale * sum(not estimate.streams for estimate in some)

    def _harm_on(self, endpoint: Endpoint, tokens: float) -> float:
        estimate = self.estimates.of(endpoint)
        if self.tpot_seconds is None or estimate is None or not estimate.streams:
            return 0.0
        gain, objective, report = self._gain(estimate), self._objective(estimate), estimate.report
        pending, delay = (count * estimate.pace.seconds_per_token for count in (estimate.prompt_tokens, tokens))

        def added_misses(slack: float, untouched_tokens: float) -> float:
            before, after = (max(untouched_tokens, owed / gain) for owed in (-slack, delay - slack))
            return self._lasts_for(before) - self._lasts_for(after)

        steps_ahead, harm = estimate.prompt_tokens / estimate.pace.chunk_tokens, 0.0
        for stream in report.some_streams:
            slack = stream.tokens * objective - stream.seconds - pending
            harm += added_misses(slack, steps_ahead) * report.streams / len(report.some_streams)
        for place in range(count := min(estimate.coming_streams, SAMPLE)):
            harm += added_misses(-pending * place / count, 0) * estimate.coming_streams / count
        # A request that was late for its first token has missed already. This router's own stand for everyone's.
        return harm * (1 - endpoint.late_requests / endpoint.requests if endpoint.requests else 1)

    def _lasts_for(self, tokens: float) -> float:
        """The chance that an answer goes on for that many more tokens."""
        return math.exp(-tokens / self.estimates.answer_tokens.value)

    def _token_seconds(self, estimate: LoadEstimate, more_streams: int = 0) -> float:
        return estimate.light_step_seconds(more_streams) / max(1.0, self.estimates.tokens_per_step.value)

    def _objective(self, estimate: LoadEstimate) -> float:
        """One that is out of reach is raised, or every stream would count as lost."""
        return max(self.tpot_seconds or 0, UNREACHABLE * self._token_seconds(estimate, -estimate.streams) / USABLE)

    def _gain(self, estimate: LoadEstimate) -> float:
        """The slack that a stream earns with each token."""
        objective = self._objective(estimate)
        return max(objective - self._token_seconds(estimate), (1 - USABLE) * objective)


def _turnovers(taken: float, wanted: float, capacity: float | None) -> float:
    """The share of the running answers that must end before `wanted` fits. At most `capacity` is running."""
    return max(0, taken + wanted - capacity) / max(1, min(taken, capacity)) if capacity else 0

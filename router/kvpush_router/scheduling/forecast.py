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
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.load import SAMPLE
from kvpush_router.scheduling.outlook import Outlook, Outlooks

UNREACHABLE = 1.1  # an objective below this many empty steps is raised to that, or every stream would count as lost
FULLEST_STEP = 0.95  # of the objective. Beyond it an endpoint takes no more streams
FULLEST_CACHE = 0.97
GROWTH = 0.25  # the share of a mean answer that is kept free for each stream
LEAST_GAIN = 0.02  # of the objective
BUSIEST_PREFILL = 0.7  # the share of its time that an endpoint can give to prompts before they queue
SPOILING_SHARE = 0.8  # of its time for prompts, at which none of its streams keeps pace
MOST_COMING, MOST_SIBLINGS = 8, 3  # that are looked at


@dataclass(frozen=True)
class Forecast:
    outlooks: Outlooks
    tpot_seconds: float | None
    now: float
    prefills: Sequence[Endpoint]
    _harms: dict[tuple[Endpoint, float], float] = field(default_factory=dict)

    def first_token_seconds(self, outlook: Outlook, tokens: float) -> float:
        """With async scheduling a new request waits out the step under way, and its last chunk takes a whole step."""
        return outlook.backlog_seconds(self.now) + outlook.prompt_seconds(tokens) + 2 * outlook.light_step_seconds()

    def harm(self, endpoint: Endpoint, tokens: float) -> float:
        """Siblings step together, so a prompt delays their streams too."""
        if (endpoint, tokens) not in self._harms:
            some = endpoint.siblings[:MOST_SIBLINGS]
            to_siblings = sum(self._harm_on(each, tokens) * len(endpoint.siblings) / len(some) for each in some)
            self._harms[endpoint, tokens] = self._harm_on(endpoint, tokens) + to_siblings
        return self._harms[endpoint, tokens]

    def chance_of_pace(self, outlook: Outlook, begins_in: float) -> float:
        """The chance that a stream which begins then keeps to the objective, given the prompts that are still ahead."""
        if self.tpot_seconds is None:
            return 1.0
        if outlook.streams and self._token_seconds(outlook, 1) > FULLEST_STEP * self._objective(outlook):
            return 0.0
        tokens_left = max(0.0, outlook.backlog_seconds(self.now) - begins_in) / outlook.prompt_seconds(1)
        return self._lasts_for(tokens_left * outlook.seconds_per_token / self._gain(outlook))

    def chance_of_being_spared(self, endpoint: Endpoint, outlook: Outlook) -> float:
        """The chance that a stream on a prefill endpoint is not spoiled by the prompts that have yet to come.

        That depends on whether the other prefill endpoints can take them all.
        """
        if self.tpot_seconds is None or endpoint.role is not Role.PREFILL or not self.prefills:
            return 1.0
        busy, free = self._prefills_busy_and_free
        free = max(0.0, free - (not outlook.streams))
        left_over = max(0.0, busy - BUSIEST_PREFILL * free) / max(1.0, len(self.prefills) - free)
        return max(0.0, 1 - left_over / SPOILING_SHARE)

    def risk_of_starting_early(self, outlook: Outlook) -> float:
        """The chance that a stream misses because prefill's token came a step early, which lengthens its first gap."""
        return 1 - self._lasts_for(outlook.light_step_seconds() / self._gain(outlook)) if self.tpot_seconds else 0.0

    def has_room(self, endpoint: Endpoint, outlook: Outlook, tokens: float) -> bool:
        """Whether the cache holds the prompt, and leaves every stream room to grow."""
        identity = endpoint.identity
        if not identity or not outlook.streams:
            return True
        needed = outlook.held_tokens + tokens + GROWTH * self.outlooks.answer_tokens.value * (outlook.streams + 1)
        fits_cache = needed <= FULLEST_CACHE * (identity.kv_cache_tokens or math.inf)
        return fits_cache and outlook.streams < (identity.max_requests or math.inf)

    @cached_property
    def _prefills_busy_and_free(self) -> tuple[float, float]:
        """How many prefill endpoints the latest prompts would keep busy, and how many have no stream."""
        some = list(filter(None, map(self.outlooks.of, self.prefills[:: -(-len(self.prefills) // SAMPLE)])))
        busy = sum(outlook.prompt_seconds(outlook.prompt_rate.value) for outlook in some)
        scale = len(self.prefills) / max(1, len(some))
        return scale * busy, scale * sum(not outlook.streams for outlook in some)

    def _harm_on(self, endpoint: Endpoint, tokens: float) -> float:
        outlook = self.outlooks.of(endpoint)
        if self.tpot_seconds is None or outlook is None or not outlook.streams:
            return 0.0
        gain, objective, report = self._gain(outlook), self._objective(outlook), outlook.report
        pending, delay = (count * outlook.seconds_per_token for count in (outlook.prompt_tokens, tokens))

        def added_misses(slack: float, untouched_tokens: float) -> float:
            before, after = (max(untouched_tokens, owed / gain) for owed in (-slack, delay - slack))
            return self._lasts_for(before) - self._lasts_for(after)

        steps_ahead, harm = outlook.prompt_tokens / outlook.chunk_tokens, 0.0
        for stream in report.some_streams:
            slack = stream.tokens * objective - stream.seconds - pending
            harm += added_misses(slack, steps_ahead) * report.streams / len(report.some_streams)
        for place in range(count := min(outlook.coming_streams, MOST_COMING)):
            harm += added_misses(-pending * place / count, 0) * outlook.coming_streams / count
        # A request that was late for its first token has missed already. This router's own stand for everyone's.
        return harm * (1 - endpoint.late_requests / endpoint.requests if endpoint.requests else 1)

    def _lasts_for(self, tokens: float) -> float:
        """The chance that an answer goes on for that many more tokens."""
        return math.exp(-tokens / self.outlooks.answer_tokens.value)

    def _token_seconds(self, outlook: Outlook, more_streams: int = 0) -> float:
        return outlook.light_step_seconds(more_streams) / max(1.0, self.outlooks.tokens_per_step.value)

    def _objective(self, outlook: Outlook) -> float:
        return max(self.tpot_seconds or 0, UNREACHABLE * self._token_seconds(outlook, -outlook.streams))

    def _gain(self, outlook: Outlook) -> float:
        """The slack that a stream earns with each token."""
        objective = self._objective(outlook)
        return max(objective - self._token_seconds(outlook), LEAST_GAIN * objective)

"""What a router expects of each endpoint: its last load report, moved on by the time and by what was sent since.

Reports count every router's requests, so routers need not talk to each other.
"""

import math
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import msgspec

from kvpush_connector.contract import Identity
from kvpush_connector.load_report import LoadReport
from kvpush_connector.step_time import StepTimeModel, attention_pairs
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.load import SAMPLE
from kvpush_router.scheduling.request import RequestFacts

DELIVERY_SECONDS = 0.03  # from a placement until the endpoint's core has the request
MEMORY_SECONDS = 5  # of the averages here. They must follow a change of workload
LONGEST_CONTEXT_SECONDS = 10  # for which the longest context counts, after an endpoint has reported it
MOST_MISCOUNT = 5
STALE_PACE_SECONDS = 30  # an endpoint that was slow so long ago, and has been avoided since, gets another chance
FREEZES_SECONDS = 60  # over which freezes are counted, since long prompts are rare
# An endpoint that seems idle may just have been given a prompt by another router. The wait for that counts as this,
# times the share of its time that other routers use. So each router comes to prefer endpoints of its own.
COLLISION_SECONDS = 0.4
COLLISION_PROMPTS = 8  # it is never longer than so many usual prompts, or very short ones would crowd those endpoints
FEWEST_ANSWERS = 16  # over which their mean length is taken


@dataclass(frozen=True, slots=True)
class Work:
    """What one placement gives one endpoint."""

    prompt_tokens: float  # to compute
    prompt_seconds: float  # that those add to its steps
    held_tokens: float
    streams: int
    sent_at: float


class Ratio:
    """A quotient of two sums, in which old terms fade. It keeps its value while nothing is added."""

    def __init__(self, value: float, weight: float, least_weight: float | None = None) -> None:
        self._above, self._below, self._least, self._added_at = (
            value * weight,
            weight,
            least_weight or weight,
            -math.inf,
        )
        self.value = value

    def add(self, above: float, below: float, now: float) -> None:
        kept = max(math.exp((self._added_at - now) / MEMORY_SECONDS), min(1.0, self._least / self._below))
        self._above, self._below, self._added_at = kept * self._above + above, kept * self._below + below, now
        self.value = self._above / self._below


class LoadEstimate:
    """One endpoint's."""

    def __init__(self, identity: Identity, report: LoadReport, pace: StepTimeModel, now: float) -> None:
        self.report, self.pace, self.reported_at = report, pace, now
        self.cache_tokens, self.slots = identity.kv_cache_tokens or math.inf, identity.max_requests or math.inf
        self._unreported: list[Work] = []
        self.prompt_share = Ratio(0, 1, MEMORY_SECONDS)  # of its time, that goes to prompts
        self.frozen_share = Ratio(0, 1, FREEZES_SECONDS)
        self._own_share = Ratio(0, 1, MEMORY_SECONDS)  # and to this router's
        self._usual_prompt_seconds = Ratio(COLLISION_SECONDS, 1, COLLISION_PROMPTS)
        self._add_up()

    def learn(self, report: LoadReport, pace: StepTimeModel, asked_at: float, now: float) -> None:
        counted_until, seconds = asked_at - report.unread_seconds - DELIVERY_SECONDS, now - self.reported_at
        self._own_share.add(sum(w.prompt_seconds for w in self._unreported if w.sent_at <= counted_until), seconds, now)
        self.prompt_share.add(report.totals.prompt_seconds - self.report.totals.prompt_seconds, seconds, now)
        self.frozen_share.add(report.totals.frozen_seconds - self.report.totals.frozen_seconds, seconds, now)
        self.report, self.pace, self.reported_at = report, pace, now
        self._unreported = [work for work in self._unreported if work.sent_at > counted_until]
        self._add_up()

    def add(self, work: Work) -> None:
        self._unreported.append(work)
        if work.prompt_seconds:
            self._usual_prompt_seconds.add(work.prompt_seconds, 1, work.sent_at)
        self._add_up()

    def take_back(self, held_tokens: float, streams: int) -> None:
        """Notes that one of this router's requests has ended here. The next report will show that by itself."""
        self.add(Work(0, 0, -held_tokens, -streams, -math.inf))

    def _add_up(self) -> None:
        report, pace = self.report, self.pace
        self.held_tokens, self.coming_streams = float(report.held_tokens), report.coming_streams
        context_tokens, ended = float(report.coming_context_tokens), 0
        for work in self._unreported:
            self.held_tokens += work.held_tokens
            self.coming_streams, ended = self.coming_streams + max(0, work.streams), ended + max(0, -work.streams)
            context_tokens += abs(work.held_tokens) * work.streams
        self.streams = max(0, report.streams + self.coming_streams - ended)
        self.coming_streams = max(0, self.streams - report.streams)
        added = pace.added_seconds(self.streams - report.streams, context_tokens)
        self.step_seconds = max(pace.empty_seconds, pace.step_seconds(report.streams) + added)  # with no prompt in it
        self.present_step_seconds = min(self.step_seconds, pace.step_seconds(report.streams))
        work_seconds = pace.work_seconds(report.prompt_tokens, report.prompt_pairs)
        self._free_at = self.reported_at - report.running_seconds + self.elapsed(report.prompt_tokens, work_seconds)
        for work in self._unreported:
            self._free_at = max(self._free_at, work.sent_at) + self.elapsed(work.prompt_tokens, work.prompt_seconds)

    def elapsed(self, tokens: float, work_seconds: float) -> float:
        """How long it takes to compute those prompt tokens, in whole chunks beside its streams."""
        return work_seconds + tokens / self.pace.chunk_tokens * self.step_seconds

    def backlog_seconds(self, now: float) -> float:
        """How long a new prompt would wait for those ahead of it."""
        others = min(1.0, max(0.0, self.prompt_share.value - self._own_share.value))
        expected = self._free_at - now + others * (now - self.reported_at)
        return max(expected, others * min(COLLISION_SECONDS, COLLISION_PROMPTS * self._usual_prompt_seconds.value))


class LoadEstimates:
    """Those of the whole fleet, with what they show of the workload."""

    def __init__(self) -> None:
        self.answer_tokens = Ratio(100, 2, FEWEST_ANSWERS)  # the mean length of an answer
        self.answer_seconds = Ratio(2, 2, FEWEST_ANSWERS)
        self.tokens_per_step = Ratio(1, 100)
        self.tokens_per_estimate = Ratio(1, 1000)  # the router has no tokenizer, and learns how far off it is
        self.most_tokens = math.inf  # of one prompt. An engine refuses a longer one at no cost
        self._most_tokens_at = -math.inf
        self.push_seconds_per_token = 0.0  # the latest that any endpoint has measured
        self._estimates: WeakKeyDictionary[Endpoint, LoadEstimate] = WeakKeyDictionary()
        self._latest: StepTimeModel | None = None
        # The latest that any endpoint has learned. Those of prompts are for a single rank.
        self._empty_seconds = self._seconds_per_token = self._seconds_per_pair = 0.0
        self._seconds_per_context_token: dict[int, float] = {}  # the mean of the endpoints that have so many ranks

    @property
    def has_pace(self) -> bool:
        """Whether some endpoint has reported how quickly it computes a prompt."""
        return bool(self._seconds_per_token or self._seconds_per_pair)

    def of(self, endpoint: Endpoint) -> LoadEstimate | None:
        """Returns None if the endpoint makes no reports, or no endpoint had computed a prompt by its last."""
        estimate = self._estimates.get(endpoint)
        return estimate if estimate and (estimate.pace.seconds_per_token or estimate.pace.seconds_per_pair) else None

    def of_streams(self, endpoint: Endpoint) -> LoadEstimate | None:
        """Is `of`, but needs no prompt to have been timed."""
        return self._estimates.get(endpoint)

    def learn(self, endpoint: Endpoint, report: LoadReport, asked_at: float, now: float) -> None:
        identity = endpoint.identity
        assert identity
        pace = self._latest = self._pace_of(identity, report)
        if estimate := self._estimates.get(endpoint):
            self._learn_of_answers(estimate, report, now)
            estimate.learn(report, pace, asked_at, now)
        else:
            self._estimates[endpoint] = LoadEstimate(identity, report, pace, now)
        most_tokens = identity.layout.max_tokens if identity.layout else math.inf
        if most_tokens >= self.most_tokens or now > self._most_tokens_at + LONGEST_CONTEXT_SECONDS:
            self.most_tokens, self._most_tokens_at = most_tokens, now
        self.push_seconds_per_token = report.push_seconds_per_token or self.push_seconds_per_token

    def learn_tokens(self, counted: int, estimated: int, now: float) -> None:
        """Takes an engine's count of a prompt. One that is far off, as with an image, says nothing about the others."""
        if estimated / MOST_MISCOUNT <= counted <= estimated * MOST_MISCOUNT:
            self.tokens_per_estimate.add(counted, estimated, now)

    def idle_seconds(self, tokens: float, position: float) -> float:
        """What a prompt would take on the endpoint that last reported, if that were idle."""
        pace, pairs = self._latest, attention_pairs(position, tokens)
        return DELIVERY_SECONDS + (pace.empty_seconds + pace.work_seconds(tokens, pairs) if pace else 0.0)

    def tokens_of(self, facts: RequestFacts) -> float:
        return min(facts.tokens * self.tokens_per_estimate.value, self.most_tokens * facts.prompts)

    def _pace_of(self, identity: Identity, report: LoadReport) -> StepTimeModel:
        """An endpoint's pace is its own where it has lately measured that, and else the fleet's.

        The cost of context is always the fleet's. Each endpoint's is so noisy that equal ones would get unequal loads.
        """
        own, ranks = StepTimeModel.of(identity, report), identity.tensor_parallel_size
        if report.step_seconds is not None and report.step_age_seconds < STALE_PACE_SECONDS:
            self._empty_seconds = own.empty_seconds
            if slope := own.seconds_per_context_token:
                mean = self._seconds_per_context_token.get(ranks, slope)
                self._seconds_per_context_token[ranks] = mean + (slope - mean) / SAMPLE
        elif not report.streams or report.step_seconds is None:
            seconds = min(report.step_seconds or math.inf, self._empty_seconds or report.step_seconds or 0)
            own = StepTimeModel.of(identity, msgspec.structs.replace(report, step_seconds=seconds))
        if report.seconds_per_token and (report.token_age_seconds < STALE_PACE_SECONDS or not self.has_pace):
            self._seconds_per_token = own.seconds_per_token * ranks
            self._seconds_per_pair = own.seconds_per_pair * ranks or self._seconds_per_pair
        else:
            own = replace(
                own, seconds_per_token=min(own.seconds_per_token or math.inf, self._seconds_per_token / ranks)
            )
        per_context_token = self._seconds_per_context_token.get(ranks)
        per_pair = own.seconds_per_pair or self._seconds_per_pair / ranks
        return replace(own, seconds_per_pair=per_pair, seconds_per_context_token=per_context_token)

    def _learn_of_answers(self, estimate: LoadEstimate, report: LoadReport, now: float) -> None:
        """Tokens made for each answer that ends is the mean length, without waiting for the long ones to end."""
        before, after = estimate.report.totals, report.totals
        tokens, steps = after.answer_tokens - before.answer_tokens, after.answer_steps - before.answer_steps
        if tokens > 0:
            self.answer_tokens.add(tokens, after.answers - before.answers, now)
            stream_seconds = report.streams * (now - estimate.reported_at)
            self.answer_seconds.add(stream_seconds, after.answers - before.answers, now)
            self.tokens_per_step.add(tokens, steps, now)

"""What a router expects of each endpoint: its last load report, moved on by the time and by what was sent since.

Reports count every router's requests, so routers need not talk to each other.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from kvpush_connector.load_report import LoadReport, Totals
from kvpush_connector.step_time import StepTimeModel
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.load import SAMPLE
from kvpush_router.scheduling.placement import Placement, Split
from kvpush_router.scheduling.request import RequestState

DELIVERY_SECONDS = 0.03  # from a placement until the endpoint's core has the request
MEMORY_SECONDS = 5  # of the averages here. They must follow a change of workload
MOST_MISCOUNT = 5
FRESH_SECONDS = 0.1  # for which a report counts as just made


@dataclass(frozen=True, slots=True)
class Work:
    """What one placement gives one endpoint."""

    prompt_tokens: float  # to compute
    held_tokens: float
    streams: int
    sent_at: float


class Ratio:
    """A quotient of two sums, in which old terms fade. It keeps its value while nothing is added."""

    def __init__(self, value: float, weight: float) -> None:
        self._above, self._below, self._least, self._added_at = value * weight, weight, weight, -math.inf

    def add(self, above: float, below: float, now: float) -> None:
        kept = max(math.exp((self._added_at - now) / MEMORY_SECONDS), min(1.0, self._least / self._below))
        self._above, self._below, self._added_at = kept * self._above + above, kept * self._below + below, now

    @property
    def value(self) -> float:
        return self._above / self._below


class LoadEstimate:
    """One endpoint's. Its pace is its own where it has learned that, and else another endpoint's."""

    pace: StepTimeModel

    def __init__(self, report: LoadReport, now: float) -> None:
        self.report, self.reported_at = report, now
        self._unreported: list[Work] = []
        self._from_others = Ratio(0, 1)  # the prompt tokens that other routers send it in a second
        self.prompt_rate = Ratio(0, 1)  # those that all routers do
        self._add_up()

    def learn(self, report: LoadReport, asked_at: float, now: float) -> None:
        counted_until = asked_at - report.unread_seconds - DELIVERY_SECONDS
        own = sum(work.prompt_tokens for work in self._unreported if work.sent_at <= counted_until)
        everyones = report.totals.prompt_tokens - self.report.totals.prompt_tokens
        self._from_others.add(everyones - own, now - self.reported_at, now)
        self.prompt_rate.add(everyones * report.uncached_share, now - self.reported_at, now)
        self.report, self.reported_at = report, now
        self._unreported = [work for work in self._unreported if work.sent_at > counted_until]
        self._add_up()

    def add(self, work: Work) -> None:
        self._unreported.append(work)
        self._add_up()

    def _add_up(self) -> None:
        report, sent = self.report, self._unreported
        self.prompt_tokens = report.prompt_tokens + sum(work.prompt_tokens for work in sent)  # since the report
        self.held_tokens = report.held_tokens + sum(work.held_tokens for work in sent)
        self.coming_streams = report.coming_streams + sum(work.streams for work in sent)
        self.streams = report.streams + self.coming_streams

    def light_step_seconds(self, more_streams: int = 0) -> float:
        """How long a step with no prompt in it takes."""
        return self.pace.step_seconds(self.streams + more_streams)

    def prompt_seconds(self, tokens: float) -> float:
        return self.pace.prompt_seconds(tokens, self.streams)

    def backlog_seconds(self, now: float) -> float:
        """How long a new prompt would wait for those ahead of it."""
        free_at = self.reported_at + self.prompt_seconds(self.report.prompt_tokens)
        for work in self._unreported:
            free_at = max(free_at, work.sent_at) + self.prompt_seconds(work.prompt_tokens)
        from_others = min(1.0, self.prompt_seconds(max(0.0, self._from_others.value))) * (now - self.reported_at)
        return max(0.0, free_at - now + from_others)


class LoadEstimates:
    """Those of the whole fleet, with what they show of the workload."""

    def __init__(self) -> None:
        self.answer_tokens = Ratio(100, 2)  # the mean length of an answer
        self.tokens_per_step = Ratio(1, 100)
        self.tokens_per_estimate = Ratio(1, 1000)  # the router has no tokenizer, and learns how far off it is
        self.most_tokens = math.inf  # of one prompt. An engine refuses a longer one at no cost
        self._lately_reported: deque[Endpoint] = deque(maxlen=SAMPLE)
        self._estimates: WeakKeyDictionary[Endpoint, LoadEstimate] = WeakKeyDictionary()
        self._step_seconds = self._rank_seconds_per_token = 0.0  # the latest that any endpoint has learned

    @property
    def has_pace(self) -> bool:
        """Whether some endpoint has reported how quickly it computes a prompt."""
        return bool(self._rank_seconds_per_token)

    def of(self, endpoint: Endpoint) -> LoadEstimate | None:
        """Returns None if the endpoint makes no reports, or no endpoint has computed a prompt yet."""
        estimate = self._estimates.get(endpoint)
        return estimate if estimate and estimate.pace.seconds_per_token else None

    def has_just_reported(self, endpoint: Endpoint, now: float) -> bool:
        return (estimate := self.of(endpoint)) is not None and now - estimate.reported_at <= FRESH_SECONDS

    def just_reported(self, now: float) -> list[Endpoint]:
        return [each for each in dict.fromkeys(self._lately_reported) if self.has_just_reported(each, now)]

    def fullness(self, endpoints: Sequence[Endpoint]) -> float:
        """About what share of their caches is held by streams that have begun."""
        held = room = 0.0
        for endpoint in endpoints:
            if (estimate := self.of(endpoint)) and endpoint.identity and endpoint.identity.kv_cache_tokens:
                held += estimate.held_tokens * estimate.report.streams / max(1, estimate.streams)
                room += endpoint.identity.kv_cache_tokens
        return held / room if room else 0.0

    def learn(self, endpoint: Endpoint, report: LoadReport, asked_at: float, now: float) -> None:
        assert endpoint.identity
        layout, ranks = endpoint.identity.layout, endpoint.identity.tensor_parallel_size
        if estimate := self._estimates.get(endpoint):
            self._learn_of_answers(estimate.report.totals, report.totals, now)
            estimate.learn(report, asked_at, now)
        else:
            estimate = self._estimates[endpoint] = LoadEstimate(report, now)
        self.most_tokens = layout.max_tokens if layout else math.inf
        self._step_seconds = self._step_seconds if report.step_seconds is None else report.step_seconds
        self._rank_seconds_per_token = (report.seconds_per_token or 0) * ranks or self._rank_seconds_per_token
        known = replace(report, step_seconds=self._step_seconds, seconds_per_token=self._rank_seconds_per_token / ranks)
        estimate.pace = StepTimeModel.of(endpoint.identity, known)
        self._lately_reported.append(endpoint)

    def learn_tokens(self, counted: int, estimated: int, now: float) -> None:
        """Takes an engine's count of a prompt. One that is far off, as with an image, says nothing about the others."""
        if estimated / MOST_MISCOUNT <= counted <= estimated * MOST_MISCOUNT:
            self.tokens_per_estimate.add(counted, estimated, now)

    def tokens_of(self, request: RequestState, less_cached: int = 0) -> float:
        facts = request.facts
        return min((facts.tokens - less_cached) * self.tokens_per_estimate.value, self.most_tokens * facts.prompts)

    def prompt_work(self, request: RequestState, placement: Placement) -> tuple[Endpoint, float]:
        """Returns the endpoint that computes the prompt, and the tokens that its cache probably lacks."""
        affinity, endpoint = request.affinity, placement.endpoint
        if isinstance(placement, Split) and not placement.local_below:
            return placement.pair.prefill, self.tokens_of(request, affinity.shared_tokens * placement.by_affinity)
        is_cached = isinstance(placement, Split) or affinity.last_decode == endpoint.name
        return endpoint, self.tokens_of(request, (request.facts.tokens - affinity.new_tokens) * is_cached)

    def note(self, request: RequestState, placement: Placement, now: float) -> None:
        """Counts an attempt in the estimates of its endpoints, until their reports include it."""
        tokens, (computer, computed) = self.tokens_of(request), self.prompt_work(request, placement)
        self._add(placement.endpoint, Work(computed * (computer is placement.endpoint), tokens, 1, now))
        if computer is not placement.endpoint:
            self._add(computer, Work(computed, tokens, 0, now))

    def _add(self, endpoint: Endpoint, work: Work) -> None:
        if estimate := self._estimates.get(endpoint):
            estimate.add(work)

    def _learn_of_answers(self, before: Totals, after: Totals, now: float) -> None:
        """Tokens made for each answer that ends is the mean length, without waiting for the long ones to end."""
        tokens, steps = after.answer_tokens - before.answer_tokens, after.answer_steps - before.answer_steps
        if tokens > 0:
            self.answer_tokens.add(tokens, after.answers - before.answers, now)
            self.tokens_per_step.add(tokens, steps, now)

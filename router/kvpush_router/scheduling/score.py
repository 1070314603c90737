"""The last step of a placement: which of the options that passed the filters is taken.

Without objectives, that is the one that adds the least delay, its own and others' together.
"""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvpush_connector.load_report import FREEZE_SECONDS
from kvpush_router.fleet.member import load_poll_seconds
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.latency_model import Answering, Computing, LatencyModel, Option
from kvpush_router.scheduling.placement import Busy, Placement, Reason
from kvpush_router.scheduling.request import RequestState

POLLS_AHEAD = 1.2  # an endpoint is given work to last until its next report, and a little longer
FIRST_TOKEN_WEIGHT = 1.5  # of a first token that takes twice as long, against whole answers that do
FREEZE_WEIGHT = 25  # one long pause in a stream is worse than many short ones
REPEAT_WEIGHT = 60  # work that is done again holds up the first tokens of later requests, and evicts their sessions
JITTER, SHORT_PROMPTS_JITTER = 0.01, 0.3  # of a delay
SLOW_ENGINE = 3  # times another's step
SMALL_GAIN_SECONDS = 0.1  # of its first token, for which a conversation does not leave its cache


@dataclass(frozen=True, slots=True)
class Choice:
    """All that is known while one request's first attempt is being placed."""

    request: RequestState
    usual: Placement | None  # none if its usual endpoints are full
    snapshot: Snapshot
    model: LatencyModel
    seen: list[Option] = field(default_factory=list)  # with those that a filter has removed

    @property
    def now(self) -> float:
        return self.model.now

    @property
    def seconds_to_next_report(self) -> float:
        """At most. An endpoint with less to compute might run dry before the routers know."""
        return POLLS_AHEAD * load_poll_seconds(len(self.snapshot.endpoints))


class Score(Protocol):
    def pick(self, choice: Choice, options: Sequence[Option]) -> Option:
        """Raises Busy, or Late if the request should wait behind those that are on time."""

    def note(self, option: Option) -> None:
        """Learns that an attempt has been sent."""


def first_token_weight(model: LatencyModel) -> float:
    """A wait counts by what it adds to the first token's time, and a stall by what it adds to a whole answer's.

    With equal weights, a chat's prompt would queue for seconds to spare each of many streams a moment.
    """
    return 1 + FIRST_TOKEN_WEIGHT * model.estimates.answer_seconds.value / model.least_first_token_seconds


def delay_of_computing(model: LatencyModel, it: Computing) -> float:
    own = it.work_seconds + first_token_weight(model) * (it.first_token_seconds - it.work_seconds)
    steps = max(1, it.new_tokens / it.estimate.pace.chunk_tokens)
    stall = it.work_seconds + FREEZE_WEIGHT * max(0, it.work_seconds - steps * FREEZE_SECONDS)
    return own + it.stalled_streams * stall + REPEAT_WEIGHT * it.repeated_seconds


def delay_of_answering(it: Answering) -> float:
    own = it.seconds * (1 + FREEZE_WEIGHT * it.estimate.frozen_share.value)
    return own + it.others_seconds + REPEAT_WEIGHT * it.evicted_seconds


def delay_of(choice: Choice, option: Option) -> float:
    """In seconds, some of them weighted."""
    model, answering = choice.model, option.answering
    waits = first_token_weight(model) * (option.room_seconds + SMALL_GAIN_SECONDS * _leaves_home(choice, option))
    delay = delay_of_computing(model, option.computing) + delay_of_answering(answering) + waits
    if option.handoff_seconds and (passing := model.answering(option.placement.endpoints[0])):
        # A split answer also sits out the prompts that its endpoint has yet to compute.
        behind = answering.estimate.backlog_seconds(choice.now) - option.computing.first_token_seconds
        # The next prompt takes the room of prefill's copy. So only one that is large for its cache evicts much.
        evicted = passing.evicted_seconds * min(0.5, model.tokens / passing.estimate.cache_tokens)
        delay += max(option.handoff_seconds, behind) + REPEAT_WEIGHT * evicted
    return delay


def _leaves_home(choice: Choice, option: Option) -> bool:
    """Whether the conversation would change its endpoint, or be computed again.

    A turn may come before any report of the last one. So on idle engines, routers all choose by the same hash.
    """
    request, endpoint = choice.request, option.placement.endpoint
    if homes := request.affinity.homes:
        return endpoint not in homes or not (option.computing.lender or option.placement.endpoints[0] in homes)
    if request.anchors is None or request.anchors.conversation is None or choice.usual is None:
        return False
    hashed = choice.model.estimates.of(choice.usual.endpoint)
    is_likely_home = request.anchors.is_follow_up or bool(hashed and not hashed.streams)
    return is_likely_home and endpoint is not choice.usual.endpoint


def jittered_delay(choice: Choice, option: Option, chance: random.Random) -> float:
    """Routers then choose differently between equals, and do not all send to one endpoint.

    Short prompts come by the hundred between two reports, and have no cache to lose. So they are spread far more.
    """
    spread = SHORT_PROMPTS_JITTER if choice.request.unsplit_reason is Reason.SHORT_PROMPT else JITTER
    return delay_of(choice, option) * (1 + spread * chance.random())


class LeastDelay:
    def __init__(self, chance: random.Random) -> None:
        self._chance = chance

    def pick(self, choice: Choice, options: Sequence[Option]) -> Option:
        if not options:
            raise Busy
        # With fixed roles, requests follow the pairing plan for as long as its engines keep up with the others.
        # One that has timed only its first few steps sets no standard.
        timed = (each.answering for each in options if each.answering.estimate.report.least_step_seconds)
        first, quickest = options[0], min((each.token_seconds for each in timed), default=math.inf)
        is_quick = not first.room_seconds and first.answering.token_seconds <= SLOW_ENGINE * quickest
        if first.placement is choice.usual and is_quick and not choice.request.is_owed:
            return first
        return min(options, key=lambda each: jittered_delay(choice, each, self._chance))

    def note(self, option: Option) -> None:
        pass

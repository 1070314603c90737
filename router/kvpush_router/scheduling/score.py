"""The last step of a placement: which of the options that passed the filters is taken."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from kvpush_router.fleet.member import load_poll_seconds
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.latency_model import LatencyModel, Option
from kvpush_router.scheduling.placement import Busy, Placement
from kvpush_router.scheduling.request import RequestState

POLLS_AHEAD = 1.2  # an endpoint is given work to last until its next report, and a little longer
SMALL_GAIN_SECONDS = 0.1  # for which a conversation does not leave its cache


@dataclass(frozen=True, slots=True)
class Choice:
    """All that is known while one request's first attempt is being placed."""

    request: RequestState
    usual: Placement | None  # none if its usual endpoints are full
    snapshot: Snapshot
    model: LatencyModel
    seen: list[Option] = field(default_factory=list)  # so far, with those that a filter has removed

    @property
    def now(self) -> float:
        return self.model.now

    @property
    def seconds_to_next_report(self) -> float:
        """At most. An endpoint with less to compute might run dry before the routers know."""
        return POLLS_AHEAD * load_poll_seconds(len(self.snapshot.endpoints))


class Score(Protocol):
    def is_good_enough(self, choice: Choice, option: Option) -> bool:
        """Whether the later candidates need not be looked at."""

    def pick(self, choice: Choice, options: Sequence[Option]) -> Placement:
        """Raises Busy, or Late if the request should wait behind those that are on time."""

    def wants_stand_ins(self, now: float) -> bool:
        """Whether decode endpoints that have no stream should count as prefill."""

    def note(self, request: RequestState, placement: Placement) -> None:
        """Learns that an attempt has been sent."""


class LeastDelay:
    """The score without objectives. It takes the usual placement if that can start now, and else the soonest."""

    def is_good_enough(self, choice: Choice, option: Option) -> bool:
        return option.placement is choice.usual and not option.room_seconds and not choice.request.is_owed

    def pick(self, choice: Choice, options: Sequence[Option]) -> Placement:
        def seconds(option: Option) -> float:
            """A decode endpoint's streams count a little too, through its step time, and so break ties."""
            has_cache = option.placement is choice.usual and choice.request.affinity.conversation is not None
            return (
                option.room_seconds + option.first_token_seconds + option.step_seconds - SMALL_GAIN_SECONDS * has_cache
            )

        if not options:
            raise Busy
        return min(options, key=seconds).placement

    def wants_stand_ins(self, now: float) -> bool:
        return False

    def note(self, request: RequestState, placement: Placement) -> None:
        pass

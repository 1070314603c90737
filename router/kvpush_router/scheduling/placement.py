"""What the scheduler decides for one attempt at a request."""

from dataclasses import dataclass
from enum import StrEnum

from kvpush_connector.contract import Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair


class Reason(StrEnum):
    """Why a request ran on one endpoint, or why a handoff failed. docs/router.md lists what each value means."""

    UNSPLITTABLE = "unsplittable"
    SHORT_PROMPT = "short_prompt"
    CACHED_PREFIX = "cached_prefix"
    PREFILL_BUSY = "prefill_busy"
    DECODE_BUSY = "decode_busy"
    NO_GAIN = "no_gain"
    ONE_ROLE = "one_role"
    NO_PAIR = "no_pair"
    PREFILL_UNREACHABLE = "prefill_unreachable"
    PREFILL_ERROR = "prefill_error"
    PREFILL_TIMEOUT = "prefill_timeout"
    DECODE_UNREACHABLE = "decode_unreachable"
    DECODE_ERROR = "decode_error"
    TRANSFER_TIMEOUT = "transfer_timeout"
    PROMPT_MISMATCH = "prompt_mismatch"

    @property
    def is_fallback(self) -> bool:
        """Whether the request should have been split. Otherwise it ran on one endpoint by choice."""
        return self not in BY_CHOICE


BY_CHOICE = {
    Reason.UNSPLITTABLE,
    Reason.SHORT_PROMPT,
    Reason.CACHED_PREFIX,
    Reason.PREFILL_BUSY,
    Reason.DECODE_BUSY,
    Reason.NO_GAIN,
    Reason.ONE_ROLE,
}


@dataclass(slots=True)
class Unsplit:
    """One endpoint serves the whole request."""

    endpoint: Endpoint
    reason: Reason
    is_late: bool = False  # it is not expected to meet the objectives
    lender: Endpoint | None = None  # from which the prompt's cached prefix is moved first
    new_share: float | None = None  # of the prompt, that is expected to be computed

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return (self.endpoint,)

    @property
    def computes_prompt(self) -> Endpoint:
        return self.endpoint


@dataclass(slots=True)
class Split:
    """A pair serves the request: prefill computes the prompt, and decode answers."""

    pair: Pair
    # If set, decode is asked first, and serves alone when it has fewer tokens than this left to compute.
    local_below: int = 0
    is_late: bool = False
    lender: Endpoint | None = None  # to prefill
    new_share: float | None = None
    may_start_early: bool = True  # from prefill's token, before the KV has landed
    gives_up_copy: bool = False  # prefill does, once decode has the KV. The next turn can move it back

    @property
    def endpoints(self) -> tuple[Endpoint, ...]:
        return self.pair.prefill, self.pair.decode

    @property
    def endpoint(self) -> Endpoint:
        """The endpoint that answers."""
        return self.pair.decode

    @property
    def computes_prompt(self) -> Endpoint:
        """The endpoint that is expected to."""
        return self.pair.decode if self.local_below else self.pair.prefill


Placement = Split | Unsplit


def served_as(unsplit_reason: Reason | None, prefill: Endpoint | None) -> str:
    """The value of X-KVPush-Served. `prefill` is the endpoint that pushed the KV, if the request was split."""
    if unsplit_reason:
        return f"{'fallback' if unsplit_reason.is_fallback else 'local'}; reason={unsplit_reason}"
    assert prefill
    return f"split; reason={Reason.PREFILL_BUSY}" if prefill.role is Role.DECODE else "split"


class Busy(Exception):
    """There are endpoints for this request, but none can take it now. It should wait in the queue."""


class Asleep(Busy):
    """The request should wait for the engines to start, and not be put on the first that does."""


class WaitsApart(Busy):
    """The request waits for something that others do not need, so they should pass it."""


class Late(Busy):
    """The request can no longer meet the objectives, so it should wait behind those that can."""

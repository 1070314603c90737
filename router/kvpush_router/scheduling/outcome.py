"""How one attempt at a request ended, as far as the scheduler needs to know."""

from dataclasses import dataclass

from kvpush_router.scheduling.placement import Reason


@dataclass(slots=True)
class HandedOff:
    """The KV reached decode, which has begun its answer."""

    is_timed: bool  # whether prefill or the router has measured the transfer


@dataclass(slots=True)
class Answered:
    """One endpoint answered with no handoff. The client gets that answer, even if it is an error."""

    is_engine_error: bool = False


@dataclass(slots=True)
class HandoffFailed:
    """A split attempt failed before its first byte."""

    reason: Reason


@dataclass(slots=True)
class Unreachable:
    """An unsplit attempt could not reach its endpoint."""

    error: str


Outcome = HandedOff | Answered | HandoffFailed | Unreachable

"""How one attempt at a request ended, as far as the scheduler needs to know. Each failure says where the fault lies."""

from dataclasses import dataclass
from enum import Enum, auto

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.placement import Reason


@dataclass(slots=True)
class HandedOff:
    """The KV reached decode, which has begun its answer."""

    is_timed: bool  # whether prefill or the router has measured the transfer


@dataclass(slots=True)
class Begun:
    """A stream has its first token, which may be prefill's. Only the next will show that the KV has arrived."""


@dataclass(slots=True)
class Answered:
    """An endpoint answered with no handoff. The client gets that answer."""

    is_error: bool = False  # then the request itself was at fault


@dataclass(slots=True)
class HandoffFailed:
    """The KV did not get from one working endpoint to the other."""

    reason: Reason


class Trouble(Enum):
    DECLINED = auto()  # it is well, but turned the request away
    ABSENT = auto()  # it is draining, or was gone before the request came
    LACKS_MEDIA = auto()  # it is well, but the request names media by a uuid that is not in its cache
    DISCONNECTED = auto()  # it is well, but the request's own connection died
    LOST = auto()  # it vanished or fell silent while it had the request
    HUNG = auto()  # its steps stopped while it had the request
    CRASHED = auto()  # its core died while it had the request
    UNEXPLAINED = auto()  # it gave an error, and cannot say whose fault that is


@dataclass(slots=True)
class EndpointFailed:
    """One endpoint failed, before or after its first byte."""

    endpoint: Endpoint
    trouble: Trouble
    error: str  # for the log


Failure = HandoffFailed | EndpointFailed
Outcome = HandedOff | Begun | Answered | Failure

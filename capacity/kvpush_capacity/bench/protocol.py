"""What `kvpush bench` and its agent tell each other, through a port-forward. Each call can safely be repeated."""

from enum import StrEnum

import msgspec

from kvpush_capacity.goodput import Served
from kvpush_capacity.traces.requests import Trace

PORT = 8200
ENGINES_ROUTE = "/engines"  # PUT a Setup, and get each endpoint's Identity
RUN_ROUTE = "/runs/{number}"  # PUT a Run. GET waits a moment, and gives its Progress
SILENCE_SECONDS = 45  # after which the agent takes the command for dead, and ends


class System(StrEnum):
    CONFIGURED = "as configured"
    FIXED = "fixed roles"
    UNSPLIT = "unsplit"


class Setup(msgspec.Struct):
    urls: list[str]  # of the endpoints
    router_args: list[str]
    routers: int
    tenants: list[str]  # none unless the resource has tenants
    clients: int
    gpus: dict[str, float] = {}  # by URL


class Run(msgspec.Struct):
    system: System
    history: Trace  # it is sent first, to its end
    requests: Trace
    seconds: float | None  # after which they are cut off


class Seen(msgspec.Struct, array_like=True):
    """What the client of one request saw."""

    served: Served | None = None  # none with no answer, since JSON has no infinity
    prompt_tokens: int = 0  # by the engine's count
    late_seconds: float = 0  # from when it was due until it was sent
    error: str = ""


class Outcome(msgspec.Struct):
    seen: list[Seen]
    busiest_client: float  # the share of the time for which it used a CPU, like the next
    busiest_router: float


class Progress(msgspec.Struct):
    stage: str = ""
    error: str = ""
    outcome: Outcome | None = None

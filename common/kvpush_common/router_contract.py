"""What the operator and the router must agree on: the API key's variable, a router's report, and pairing's series."""

from enum import StrEnum
from typing import Annotated

import msgspec

API_KEY_VARIABLE = "KVPUSH_API_KEY"
TENANT_NAME = r"^[-_a-zA-Z0-9][-._a-zA-Z0-9]*$"  # a key of a Secret, other than a hidden file's name
REPORT_ROUTE = "/kvpush/account"
METRICS_TOKEN_PARAMETER = "token"  # in the query of /metrics

HANDOFFS = "kvpush_router_handoffs"
PROBES = "kvpush_router_probes"
TRANSFER_SECONDS = "kvpush_router_transfer_seconds"
TRANSFER_TOKENS = "kvpush_router_transfer_tokens"

OK = "ok"  # the outcome of a handoff that worked
ENGINE_LOST = ("prefill_unreachable", "decode_unreachable")  # the outcomes that say nothing about a pair's link


class Contact(StrEnum):
    """How an endpoint answered a router's last poll."""

    SERVING = "serving"
    UNWELL = "unwell"  # it answered, and reported a problem
    SILENT = "silent"


Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Demand(msgspec.Struct, frozen=True):
    """What clients have asked of one router since it started. Its tokens are its own estimates of prompts."""

    idle_seconds: Annotated[float, msgspec.Meta(ge=0)] | None = None  # 0 during a request, and none before the first
    queued_requests: Count = 0  # now, like the next
    queued_tokens: Count = 0  # of the prompts that are for prefill
    unplaced_requests: Count = 0  # those that are queued, and all that have left the queue with no engine
    unplaced_tokens: Count = 0
    placed_requests: Count = 0  # of which the next three are parts
    whole_on_decode: Count = 0  # because prefill was busy
    whole_on_prefill: Count = 0
    on_stand_ins: Count = 0  # split, with a decode endpoint in prefill's place
    # Of the prompts that decode was given: its own, which were not worth splitting, and those that were for prefill.
    decodes_own_tokens: Count = 0
    moved_tokens: Count = 0
    # How requests to generate have ended. Those that were invalid, or whose clients left early, are in none of these.
    good_requests: Count = 0  # served, within the objectives if there are any
    late_requests: Count = 0
    shed_requests: Count = 0
    failed_requests: Count = 0
    # What became of the tokens that were sent before, by the engines' counts.
    reused_tokens: Count = 0
    moved_prefix_tokens: Count = 0
    recomputed_tokens: Count = 0
    generating_idle_seconds: float | None = None  # as `idle_seconds`, but blind to calls such as to list the models


class Moments(msgspec.Struct, array_like=True):
    """Of the logarithms of some times."""

    count: Count = 0
    total: Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)] = 0.0
    squares: Annotated[float, msgspec.Meta(ge=0, le=1e18)] = 0.0

    def add(self, other: "Moments") -> None:
        self.count += other.count
        self.total += other.total
        self.squares += other.squares


class Sample(msgspec.Struct):
    """How the requests of one side of a canary have ended. Times are by classes of requests that are alike in size."""

    requests: Count = 0
    failed_sessions: Count = 0  # each counts once, so that one client's loop cannot decide
    ttft: dict[int, Moments] = {}
    tpot: dict[int, Moments] = {}


class CanaryReport(msgspec.Struct):
    name: str  # as in `labels.CANARY`
    new: Sample
    old: Sample


class RouterReport(msgspec.Struct, frozen=True):
    """What one router says at `REPORT_ROUTE` about its own ability to serve."""

    refusal: str | None = None  # why a request that should be split would get 503 now
    endpoints: dict[str, Contact] = {}  # by URL: those that it lists, and has polled
    demand: Demand | None = None
    canary: CanaryReport | None = None

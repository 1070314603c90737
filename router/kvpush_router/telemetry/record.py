"""What is noted of one request, for the log, the metrics and its trace. It is plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.telemetry.timeline import Timeline
from kvpush_router.telemetry.tracing import RequestTrace

CLIENT_LEFT = 499


class Tokens(NamedTuple):
    prompt: int = 0
    answer: int = 0
    are_estimated: bool = False


class CacheUse(NamedTuple):
    """What became of the part of a prompt that was sent before, in tokens."""

    reused: int  # found in the cache of the engine that needed it
    moved: int  # from another engine's cache
    recomputed: int  # an estimate, since only the router knows what was sent before, and only in bytes


class Origin(NamedTuple):
    """What a prompt has in common with earlier ones, so that a log can be replayed. The hashes are of `Prefix`."""

    conversation: int | None
    prefix: int | None
    repeated_share: float  # of it, that was sent before


class Side(NamedTuple):
    canary: str  # its name
    is_new: bool


class Served(NamedTuple):
    """The attempt that gave the client its first byte, or the last one if none did."""

    how: str  # the value of X-KVPush-Served
    endpoint: Endpoint
    prefill: Endpoint | None  # if it was split


@dataclass(slots=True)
class Record:
    # The server writes these.
    client_id: str
    route: str
    timeline: Timeline
    trace: RequestTrace | None
    status: int = 500  # to count, which keep-alives may have kept from the client's headers
    tenant: str = ""
    generates: bool = False  # it has a valid key, and is for a route that generates
    refusal: str | None = None  # the router's own error, if the request ended with one
    is_over_quota: bool = False
    quota_headers: dict[str, str] = field(default_factory=dict)
    # `generation` writes these.
    origin: Origin | None = None
    side: Side | None = None  # during a canary
    # The request's `history` writes these.
    served: Served | None = None
    resumed_on: Endpoint | None = None
    attempt_ids: list[str] = field(default_factory=list)
    tokens: Tokens = field(default_factory=Tokens)
    cache_use: CacheUse | None = None  # if its engine has said
    has_error_event: bool = False

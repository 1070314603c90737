"""What the router knows of one engine, and of one pair: state only, with no I/O."""

import zlib
from dataclasses import dataclass, field

from kvpush_connector.contract import Connector, Identity, Role
from kvpush_connector.pair_rules import why_cannot_pair

REST_SECONDS = (0.25, 1, 2, 4, 8, 10)
CHECK_SECONDS = 3  # how long a request may wait for a pair's probe, rather than be served on one engine


@dataclass(eq=False)
class Link:
    """The path from one prefill engine to one decode engine. After a failure it rests, for longer each time."""

    has_met: bool = False  # the engines have shaken hands
    is_warm: bool = False
    failures: int = 0  # in a row
    resting_until: float = 0.0
    measured_at: float = 0.0
    checked_since: float | None = None

    def works(self, now: float, probing: bool) -> bool:
        """With probes, only a probe tries a new or failed link. Without them, users' requests have to."""
        return self.is_warm and not self.failures if probing else self.resting_until <= now

    def is_being_checked(self, now: float) -> bool:
        """It is new, or has failed only once, and a probe will soon tell."""
        return self.checked_since is not None and now < self.checked_since + CHECK_SECONDS

    def passed_probe(self, now: float) -> None:
        self.is_warm, self.measured_at = True, now
        self.pardon()

    def failed(self, now: float) -> None:
        if now >= self.resting_until:  # requests that were under way together fail together, and count once
            self.resting_until = now + REST_SECONDS[min(self.failures, len(REST_SECONDS) - 1)]
            self.checked_since = now if self.is_warm and not self.failures else None
            self.failures += 1

    def pardon(self) -> None:
        self.failures, self.resting_until, self.checked_since = 0, 0.0, None


@dataclass(eq=False)
class Engine:
    """One vLLM process. A restart at the same address is another Engine."""

    url: str
    role: Role
    connector: Connector
    identity: Identity | None = None  # none for a vLLM that kvpush did not launch
    joined_at: float = 0.0
    usable: bool = True
    requests: int = 0
    handoff_tokens: int = 0  # of the prompts that it has yet to prefill, or to receive
    links: dict["Engine", Link] = field(default_factory=dict, repr=False)  # from a prefill engine
    # What a decode leg must be told to leave at the same time as this engine's prefill leg.
    coordinates: dict[str, object] | None = None

    def __post_init__(self) -> None:
        self.name = self.identity.name if self.identity else self.url.partition("://")[2]
        self.lot = zlib.crc32(self.name.encode())
        self.tag = f"{self.lot:08x}"  # starts each request id, so a stored response is found
        if identity := self.identity:
            self.coordinates = {
                "remote_engine_id": identity.engine_id,
                "remote_host": identity.side_channel_host,
                "remote_port": identity.side_channel_port,
                "tp_size": identity.tensor_parallel_size,
                "pp_size": 1,
            }
        self.pool = (self.connector, identity.pairing_key if identity else "")

    def link(self, decode: "Engine", now: float) -> Link:
        return self.links.get(decode) or self.links.setdefault(decode, Link(checked_since=now))

    def can_push_to(self, decode: "Engine") -> bool:
        zones = {engine.identity.topology.zone for engine in (self, decode) if engine.identity}
        roles_fit = self.role is Role.PREFILL and decode.role is Role.DECODE
        return roles_fit and self.pool == decode.pool and len(zones - {None}) <= 1 and not self.conflict_with(decode)

    def conflict_with(self, decode: "Engine") -> str | None:
        """Why this prefill engine's KV would not fit that decode engine's cache."""
        return why_cannot_pair(self.identity, decode.identity) if self.identity and decode.identity else None

    def has_room(self, handoff_tokens: int = 0) -> bool:
        """Requests that wait for KV hold blocks and cannot be preempted, so they may take only half the cache."""
        if not self.identity or not self.requests:
            return True
        max_requests, cache = self.identity.max_requests, self.identity.kv_cache_tokens
        if max_requests and self.requests >= max_requests:
            return False
        return not (
            cache and handoff_tokens and self.handoff_tokens and self.handoff_tokens + handoff_tokens > cache / 2
        )


class Load:
    """One request's share of an engine's load. Each part can be given back early, and only once."""

    def __init__(self, engine: Engine, handoff_tokens: int) -> None:
        self._engine, self._tokens, self._held = engine, handoff_tokens, True
        engine.requests += 1
        engine.handoff_tokens += handoff_tokens

    def set_handoff_tokens(self, tokens: int) -> None:
        self._engine.handoff_tokens += tokens - self._tokens
        self._tokens = tokens

    def end(self) -> None:
        self.set_handoff_tokens(0)
        self._engine.requests -= self._held
        self._held = False

"""What the router knows about one endpoint."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvpush_connector.contract import Connector, EndpointName, EngineName, Identity, Role
from kvpush_connector.pair_rules import why_cannot_pair
from kvpush_router.fleet.pair_health import PairHealth

PairingGroup = tuple[Connector, str]  # a connector and a pairing key: only endpoints that share both can pair


@dataclass(eq=False)
class Endpoint:
    """One running vLLM scheduler. After a restart at the same address, it is a new Endpoint."""

    url: str
    role: Role
    connector: Connector
    identity: Identity | None = None  # none for a vLLM that kvpush did not launch
    joined_at: float = 0.0
    usable: bool = True
    requests: int = 0  # that this router has open on it
    late_requests: int = 0  # those of them that were too late to meet the objectives
    handoff_tokens: int = 0  # of the prompts that it has yet to prefill, or to receive
    siblings: Sequence["Endpoint"] = field(default=(), repr=False)  # the other usable ones of a data-parallel engine
    kept_even_with: Sequence["Endpoint"] = field(default=(), repr=False)  # those of them that are sent requests
    # The next two are used only on endpoints that push.
    pair_health: dict["Endpoint", PairHealth] = field(default_factory=dict, repr=False)  # by decode endpoint
    push_address: dict[str, object] | None = None  # how decode reaches it, in the terms of `kv_transfer_params`

    def __post_init__(self) -> None:
        identity, address = self.identity, self.url.partition("://")[2]
        self.name = identity.name if identity else EndpointName(address)
        self.engine = identity.engine if identity else EngineName(address)
        self.name_hash = zlib.crc32(self.name.encode())
        self.id_prefix = f"{self.name_hash:08x}"  # starts each request's id, so that a stored response can be found
        self.pairing_group: PairingGroup = (self.connector, identity.pairing_key if identity else "")
        if identity:
            self.push_address = {
                "remote_engine_id": identity.engine_id,
                "remote_host": identity.side_channel_host,
                "remote_port": identity.side_channel_port,
                "tp_size": identity.tensor_parallel_size,
                "pp_size": identity.pipeline_parallel_size,
            }

    @property
    def zone(self) -> str | None:
        return self.identity.topology.zone if self.identity else None

    @property
    def keeps_journals(self) -> bool:
        return self.identity is not None and self.identity.keeps_journals

    def is_sibling_of(self, other: "Endpoint") -> bool:
        """Whether they are endpoints of one data-parallel engine, which step together and fail together."""
        return self is not other and self.engine == other.engine and bool(self.identity and self.identity.group)

    def health_with(self, decode: "Endpoint", now: float) -> PairHealth:
        """The health of this prefill endpoint's pair with that decode endpoint. The first call makes it."""
        return self.pair_health.get(decode) or self.pair_health.setdefault(decode, PairHealth(awaits_probe_since=now))

    def can_push_to(self, decode: "Endpoint") -> bool:
        ours, theirs = self.zone, decode.zone
        roles_fit = self.role is Role.PREFILL and decode.role is Role.DECODE
        return (
            roles_fit
            and self.pairing_group == decode.pairing_group
            and (ours == theirs or ours is None or theirs is None)
            and not self.conflict_with(decode)
        )

    def can_stand_in_for(self, decode: "Endpoint") -> bool:
        """Whether this decode endpoint can do prefill's job for that one, which is in its pairing group and zone."""
        return self.identity is not None and self.identity.can_stand_in and not self.conflict_with(decode)

    def conflict_with(self, decode: "Endpoint") -> str | None:
        """Why this prefill endpoint's KV would not fit that decode endpoint's cache, or None if it would."""
        return why_cannot_pair(self.identity, decode.identity) if self.identity and decode.identity else None

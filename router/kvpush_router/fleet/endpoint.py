"""What the router knows about one endpoint."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvpush_connector.adapter_report import Adapter
from kvpush_connector.contract import Connector, EndpointName, EngineName, Identity, Role
from kvpush_connector.handoff.messages import CACHED_VERSION, Peer
from kvpush_connector.pair_rules import why_cannot_pair
from kvpush_connector.transfer_params import TransferParams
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
    # The fleet's monitor writes these.
    usable: bool = True
    is_last_resort: bool = False  # it is not usable, but can serve unsplit what no other endpoint can
    lends: bool = False  # its prefixes can be moved to others, which is so even while it drains
    # Each new snapshot writes these.
    siblings: Sequence["Endpoint"] = field(default=(), repr=False)  # the other usable ones of a data-parallel engine
    kept_even_with: Sequence["Endpoint"] = field(default=(), repr=False)  # those of them that are sent requests
    pair_health: dict["Endpoint", PairHealth] = field(default_factory=dict, repr=False)  # by the endpoint it pushes to
    # `scheduling.load` writes these.
    requests: int = 0  # that this router has open on it. Each of a request's sequences counts as one
    late_requests: int = 0  # those of them that were too late to meet the objectives
    handoff_tokens: int = 0  # of the prompts that it has yet to prefill, or to receive

    def __post_init__(self) -> None:
        identity, address = self.identity, self.url.partition("://")[2]
        self.name = identity.name if identity else EndpointName(address)
        self.engine = identity.engine if identity else EngineName(address)
        self.name_hash = zlib.crc32(self.name.encode())
        self.id_prefix = f"{self.name_hash:08x}"  # starts each request's id, so that a stored response can be found
        self.pairing_group: PairingGroup = (self.connector, identity.pairing_key if identity else "")
        # How decode reaches it. A plain vLLM serves no identity, so a handoff learns this from its answers.
        self.push_address = TransferParams.pushed_from(identity) if identity else None

    @property
    def zone(self) -> str | None:
        return self.identity.topology.zone if self.identity else None

    @property
    def runs_kvpush(self) -> bool:
        """Whether it has our connector, which resumes streams, and knows all of `TransferParams`.

        One that is too old to keep journals is used as a plain vLLM would be, until the operator has rolled it.
        """
        return self.identity is not None and self.identity.keeps_journals

    @property
    def is_draining(self) -> bool:
        return self.identity is not None and self.identity.is_draining

    @property
    def reports_cache(self) -> bool:
        return self.identity is not None and self.identity.cache is not None

    @property
    def moves_prefixes(self) -> bool:
        return self.identity is not None and self.identity.moves_prefixes

    @property
    def has_tier(self) -> bool:
        return self.identity is not None and self.identity.has_tier

    @property
    def answer_flags(self) -> str:
        return self.identity.answer_flags if self.identity else ""

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.identity.adapters if self.identity else ()

    @property
    def peer(self) -> Peer:
        """How other endpoints reach it. It must have an identity."""
        assert self.push_address
        return self.push_address.prefill()

    @property
    def passes_cache_figures(self) -> bool:
        """Whether prefill's counts of cached tokens reach decode's usage. If not, the router puts them there."""
        return self.identity is not None and (self.identity.protocol_version or 0) >= CACHED_VERSION

    @property
    def may_have_adapters(self) -> bool:
        layout = self.identity and self.identity.layout
        return not layout or ("--enable-lora", "on") in layout.shared_settings

    def is_sibling_of(self, other: "Endpoint") -> bool:
        """Whether they are endpoints of one data-parallel engine, which step together and fail together."""
        return self is not other and self.engine == other.engine and bool(self.identity and self.identity.group)

    def can_go_on_from(self, lost: "Endpoint") -> bool:
        """Whether it can resume a stream that began on that endpoint. Only the very same model can."""
        has_other_weights = self.identity and lost.identity and self.identity.has_other_weights_than(lost.identity)
        return self.runs_kvpush and self.pairing_group == lost.pairing_group and not has_other_weights

    def health_with(self, decode: "Endpoint", now: float) -> PairHealth:
        """The health of this prefill endpoint's pair with that decode endpoint. The first call makes it."""
        return self.pair_health.get(decode) or self.pair_health.setdefault(decode, PairHealth(awaits_probe_since=now))

    def can_push_to(self, decode: "Endpoint") -> bool:
        return self.role is Role.PREFILL and decode.role is Role.DECODE and self.can_send_kv_to(decode)

    def can_send_kv_to(self, other: "Endpoint") -> bool:
        is_near = self.zone == other.zone or self.zone is None or other.zone is None
        return self.pairing_group == other.pairing_group and is_near and not self.conflict_with(other)

    def can_stand_in_for(self, decode: "Endpoint") -> bool:
        """Whether this decode endpoint can do prefill's job for that one, which is in its pairing group and zone."""
        return self.identity is not None and self.identity.can_stand_in and not self.conflict_with(decode)

    def conflict_with(self, decode: "Endpoint") -> str | None:
        """Why this prefill endpoint's KV would not fit that decode endpoint's cache, or None if it would."""
        return why_cannot_pair(self.identity, decode.identity) if self.identity and decode.identity else None

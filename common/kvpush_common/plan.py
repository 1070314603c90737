"""The pairing plan, which the operator publishes in a ConfigMap, and the routers and `kvpush status` read."""

from collections.abc import Set
from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec

from kvpush_connector.pair_rules import peer_slots

PLAUSIBLE_FIXED_SECONDS = 0.01  # the most on any fabric. It is a bound, and a fast one has far less
CONFIG_MAP_KEY = "plan.json"
LATENCY_POLICY = "Latency"
FULL_MESH = 16  # up to this many endpoints in each role, every prefill endpoint may pair with every decode endpoint
SLOTS_FOR_PEERS = 64  # of a rank's 255 in NIXL. The rest are for the peers that replace them

Weight = Annotated[float, msgspec.Meta(ge=0, le=1)]
Positive = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class PairState(StrEnum):
    OK = "ok"
    SLOW = "slow"
    FAILING = "failing"  # but it is an engine's last path, so a router that finds it working may use it
    QUARANTINED = "quarantined"


BROKEN_STATES = (PairState.FAILING, PairState.QUARANTINED)


class PlannedPair(msgspec.Struct, frozen=True, array_like=True):
    """The plan's entry for one pair."""

    weight: Weight  # the share of the prefill engine's requests; with 0 the pair is a spare
    state: PairState = PairState.OK
    cost: Positive = 1.0  # relative to a healthy pair on the nearest network layer
    slowdown: Positive = 1.0  # the part of that which is this link's own
    fixed_seconds: Positive | None = None  # measured, like the next
    seconds_per_token: Positive | None = None

    def seconds(self, tokens: float) -> float:
        """What a push of so many tokens takes, as far as that has been measured."""
        return (self.fixed_seconds or 0) + (self.seconds_per_token or 0) * tokens


class Health(msgspec.Struct, frozen=True):
    ok: bool | None = None
    reason: str = "NotMeasured"
    message: str = "No push has been measured yet."


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    version: int = 0  # rises when weights or states change, and not when only the figures do
    policy: str = LATENCY_POLICY
    engines: tuple[str, ...] = ()
    # By prefill engine, then decode engine, as places in `engines`: names would not fit a large fleet's ConfigMap.
    rows: dict[int, dict[int, PlannedPair]] = {}
    typical_tokens: Positive = 512.0
    seconds_per_token: Positive | None = None  # of a push that costs 1, fixed part included
    bytes_per_token: Positive | None = None
    health: Health = Health()
    # What a restarted operator needs to plan on from here.
    slow_engines: dict[str, Positive] = {}
    layer_steps: dict[str, dict[int, float]] = {}

    def __post_init__(self) -> None:
        if not all(0 <= place < len(self.engines) for prefill, row in self.rows.items() for place in (prefill, *row)):
            raise ValueError("a pair names an engine that the plan does not list")

    def bytes_per_second(self, pair: PlannedPair) -> float | None:
        """Returns a pair's bandwidth.

        A fixed cost beyond the plausible counts against it, because that cost is estimated from few pushes and could
        hide a slow link.
        """
        if not (pair.seconds_per_token and self.bytes_per_token):
            return None
        excess = max(0.0, (pair.fixed_seconds or 0) - PLAUSIBLE_FIXED_SECONDS)
        return self.bytes_per_token / (pair.seconds_per_token + excess / max(1, self.typical_tokens))

    def pairs(self) -> dict[tuple[str, str], PlannedPair]:
        names = self.engines
        return {(names[p], names[d]): pair for p, row in self.rows.items() for d, pair in row.items()}

    def to_config_map_data(self) -> dict[str, str]:
        return {CONFIG_MAP_KEY: msgspec.json.encode(self).decode()}


def plan_of(pairs: dict[tuple[str, str], PlannedPair], **fields: Any) -> Plan:
    places = {name: place for place, name in enumerate(sorted({name for pair in pairs for name in pair}))}
    rows: dict[int, dict[int, PlannedPair]] = {}
    for (prefill, decode), pair in sorted(pairs.items(), key=lambda item: item[0]):
        rows.setdefault(places[prefill], {})[places[decode]] = pair
    return Plan(engines=tuple(places), rows=rows, **fields)


def in_milliseconds(seconds: float, decimals: int = 0) -> str:
    """Writes a push time with that many decimals, or with as many as two significant digits need."""
    milliseconds = seconds * 1e3
    return f"{milliseconds:.2g} ms" if milliseconds < 10 ** (1 - decimals) else f"{milliseconds:.{decimals}f} ms"


def most_peers(senders: Set[tuple[int, int]], receivers: Set[int]) -> int:
    """How many peers an endpoint may have. That is `FULL_MESH`, unless each takes many of NIXL's peer slots.

    It takes the senders' tensor and pipeline sizes, and the receivers' tensor sizes.
    """
    slots_for_a_pair = max((peer_slots(*sender, receiver) for sender in senders for receiver in receivers), default=1)
    return max(3, min(FULL_MESH, SLOTS_FOR_PEERS // slots_for_a_pair))


def config_map_name(instance: str) -> str:
    return f"{instance}-pairing"


def read_plan(config_map: dict[str, Any] | None) -> Plan | None:
    """Reads the plan from its ConfigMap. Returns None if it is missing, corrupt or in an unknown format."""
    try:
        return msgspec.json.decode((config_map or {})["data"][CONFIG_MAP_KEY], type=Plan)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None

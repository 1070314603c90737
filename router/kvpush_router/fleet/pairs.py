"""Lists the pairs that a router may use: those in the plan, and a few for each endpoint that the plan leaves out."""

import heapq
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvpush_common.plan import FULL_MESH, PairState, Plan, PlannedPair
from kvpush_connector.contract import Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pair_health import PairHealth

UNPLANNED_PEERS = 6  # chosen by each side, so an endpoint has about twice as many in all
PLAN_GRACE_SECONDS = 10


@dataclass(frozen=True, eq=False)
class Pair:
    """A prefill endpoint and a decode endpoint that it can push to."""

    prefill: Endpoint
    decode: Endpoint
    health: PairHealth  # what this router has seen. The remaining fields are what the operator's plan says.
    weight: float
    seconds_per_token: float
    state: PairState


def build_pairs(endpoints: Sequence[Endpoint], plan: Plan | None, now: float) -> dict[Endpoint, list[Pair]]:
    """Returns the pairs of each prefill endpoint that has any."""
    by_name: dict[str, Endpoint] = {endpoint.name: endpoint for endpoint in endpoints}
    entries: dict[tuple[Endpoint, Endpoint], PlannedPair | None] = {
        (prefill, decode): planned
        for (p, d), planned in (plan.pairs() if plan else {}).items()
        if (prefill := by_name.get(p)) and (decode := by_name.get(d)) and prefill.can_push_to(decode)
    }
    in_plan = {endpoint for both in entries for endpoint in both}
    for both in _unplanned_pairs(endpoints, in_plan, plan is not None, now):
        entries.setdefault(both, None)

    rows: dict[Endpoint, dict[Endpoint, PlannedPair | None]] = {}
    for (prefill, decode), planned in entries.items():
        rows.setdefault(prefill, {})[decode] = planned
    usual_seconds = (plan and plan.seconds_per_token) or 0.0

    def pair(prefill: Endpoint, decode: Endpoint, planned: PlannedPair) -> Pair:
        health = prefill.health_with(decode, now)
        return Pair(prefill, decode, health, planned.weight, usual_seconds * planned.cost, planned.state)

    return {
        prefill: [pair(prefill, decode, planned or PlannedPair(1 / len(row))) for decode, planned in row.items()]
        for prefill, row in rows.items()
    }


def _unplanned_pairs(
    endpoints: Sequence[Endpoint], in_plan: set[Endpoint], has_plan: bool, now: float
) -> Iterator[tuple[Endpoint, Endpoint]]:
    """Finds peers for the endpoints that the plan leaves out.

    In a small fleet they pair with everyone. In a large one each pair uses up one of an endpoint's limited peer slots,
    so a new endpoint first waits a little for the plan. After that it gets a few peers, chosen by a hash of the names
    so that every router chooses the same ones.
    """
    by_role = {role: [endpoint for endpoint in endpoints if endpoint.role is role] for role in Role}
    is_small = max(map(len, by_role.values())) <= FULL_MESH
    for endpoint in endpoints:
        if endpoint in in_plan or (has_plan and not is_small and now < endpoint.joined_at + PLAN_GRACE_SECONDS):
            continue
        if endpoint.role is Role.PREFILL:
            possible = [(endpoint, decode) for decode in by_role[Role.DECODE] if endpoint.can_push_to(decode)]
        else:
            possible = [(prefill, endpoint) for prefill in by_role[Role.PREFILL] if prefill.can_push_to(endpoint)]
        yield from possible if is_small else heapq.nsmallest(UNPLANNED_PEERS, possible, key=_pair_hash)


def _pair_hash(both: tuple[Endpoint, Endpoint]) -> int:
    """Hashes two names. The CRC is squared because it is linear: similar names would get related values."""
    return zlib.crc32(f"{both[0].id_prefix} {both[1].id_prefix}".encode()) ** 2 % 2_147_483_647

"""Lists the pairs that a router may use: those in the plan, and a few for each endpoint that the plan leaves out."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvpush_common.plan import FULL_MESH, PairState, Plan, PlannedPair, most_peers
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
    cost: float
    state: PairState

    @property
    def has_stand_in(self) -> bool:
        """Whether a decode endpoint does prefill's part. See `stand_ins`."""
        return self.prefill.role is Role.DECODE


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

    def pair(prefill: Endpoint, decode: Endpoint, planned: PlannedPair) -> Pair:
        health = prefill.health_with(decode, now)
        return Pair(prefill, decode, health, planned.weight, planned.cost, planned.state)

    return {
        prefill: [pair(prefill, decode, planned or PlannedPair(1 / len(row))) for decode, planned in row.items()]
        for prefill, row in rows.items()
    }


def _unplanned_pairs(
    endpoints: Sequence[Endpoint], in_plan: set[Endpoint], has_plan: bool, now: float
) -> Iterator[tuple[Endpoint, Endpoint]]:
    """Finds peers for the endpoints that the plan leaves out.

    In a small fleet they pair with everyone. In a large one each pair uses up one of an endpoint's limited peer slots,
    so a new endpoint first waits a little for the plan. After that it gets a few peers: those that follow it on a ring
    ordered by the hashes of the names. So every router chooses the same ones, and a change moves only its neighbours.
    """
    rings = {role: sorted((each for each in endpoints if each.role is role), key=place_on_ring) for role in Role}
    most = _most_peers(rings[Role.PREFILL], rings[Role.DECODE])
    is_small, few = max(map(len, rings.values())) <= most, UNPLANNED_PEERS * most // FULL_MESH
    for endpoint in endpoints:
        if endpoint in in_plan or (has_plan and not is_small and now < endpoint.joined_at + PLAN_GRACE_SECONDS):
            continue
        is_prefill = endpoint.role is Role.PREFILL
        ring = rings[Role.DECODE if is_prefill else Role.PREFILL]
        start = bisect.bisect(ring, place_on_ring(endpoint), key=place_on_ring)
        others = (ring[(start + step) % len(ring)] for step in range(len(ring)))
        possible = ((endpoint, other) if is_prefill else (other, endpoint) for other in others)
        fitting = ((prefill, decode) for prefill, decode in possible if prefill.can_push_to(decode))
        yield from itertools.islice(fitting, None if is_small else few)


def _most_peers(prefills: Sequence[Endpoint], decodes: Sequence[Endpoint]) -> int:
    senders = {(it.tensor_parallel_size, it.pipeline_parallel_size) for each in prefills if (it := each.identity)}
    receivers = {each.identity.tensor_parallel_size for each in decodes if each.identity}
    return most_peers(senders, receivers)


def place_on_ring(endpoint: Endpoint) -> int:
    """The CRC is squared because it is linear: similar names would get related values."""
    return endpoint.name_hash**2 % 2_147_483_647

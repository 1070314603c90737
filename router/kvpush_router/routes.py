"""Which pairs a router may use: those of the plan, and a few for any engine that the plan does not know."""

import heapq
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvpush_common.plan import FULL_MESH, PairState, Plan, PlannedPair
from kvpush_connector.contract import Role
from kvpush_router.engines import Engine, Link

UNPLANNED_PEERS = 6  # chosen by each side, so about twice as many in all
PLAN_GRACE_SECONDS = 10


@dataclass(frozen=True, eq=False)
class Route:
    prefill: Engine
    decode: Engine
    link: Link
    weight: float
    seconds_per_token: float = 0.0
    state: PairState = PairState.OK

    @property
    def is_quarantined(self) -> bool:
        return self.state is PairState.QUARANTINED

    @property
    def is_suspect(self) -> bool:
        """The operator is waiting for news that it has healed."""
        return self.state is not PairState.OK


def build_routes(engines: Sequence[Engine], plan: Plan | None, now: float) -> dict[Engine, list[Route]]:
    """By prefill engine."""
    by_name = {engine.name: engine for engine in engines}
    pairs: dict[tuple[Engine, Engine], PlannedPair | None] = {
        (prefill, decode): planned
        for (p, d), planned in (plan.pairs() if plan else {}).items()
        if (prefill := by_name.get(p)) and (decode := by_name.get(d)) and prefill.can_push_to(decode)
    }
    known = {engine for pair in pairs for engine in pair}
    for pair in _unplanned_pairs(engines, known, plan is not None, now):
        pairs.setdefault(pair, None)

    peers: dict[Engine, dict[Engine, PlannedPair | None]] = {}
    for (prefill, decode), planned in pairs.items():
        peers.setdefault(prefill, {})[decode] = planned
    usual = (plan and plan.seconds_per_token) or 0.0
    return {
        prefill: [
            Route(prefill, decode, prefill.link(decode, now), 1 / len(row), usual)
            if planned is None
            else Route(
                prefill,
                decode,
                prefill.link(decode, now),
                planned.weight,
                usual * planned.cost,
                planned.state,
            )
            for decode, planned in row.items()
        ]
        for prefill, row in peers.items()
    }


def _unplanned_pairs(
    engines: Sequence[Engine], planned: set[Engine], has_plan: bool, now: float
) -> Iterator[tuple[Engine, Engine]]:
    """Each pair costs both engines one of their few peer slots, so a large fleet waits a little for the plan.

    Failing that, peers go by a hash of the names, on which every router agrees.
    """
    roles = {role: [engine for engine in engines if engine.role is role] for role in Role}
    is_small = max(map(len, roles.values())) <= FULL_MESH
    for engine in engines:
        if engine in planned or (has_plan and not is_small and now < engine.joined_at + PLAN_GRACE_SECONDS):
            continue
        is_prefill = engine.role is Role.PREFILL
        pairs = [(engine, d) for d in roles[Role.DECODE]] if is_prefill else [(p, engine) for p in roles[Role.PREFILL]]
        pairs = [pair for pair in pairs if pair[0].can_push_to(pair[1])]
        yield from (
            pairs
            if is_small
            else heapq.nsmallest(UNPLANNED_PEERS, pairs, key=lambda pair: lot(pair[0].tag, pair[1].tag))
        )


def lot(*words: str) -> int:
    """CRC alone is linear, so similar names would draw related lots."""
    return zlib.crc32(" ".join(words).encode()) ** 2 % 2_147_483_647

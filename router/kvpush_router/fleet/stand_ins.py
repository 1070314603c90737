"""Lists the pairs in which a decode endpoint stands in for prefill: it computes a prompt, and pushes it to another.

Decode engines are put in the order of their ordinals, and every second one may stand in. It pushes only to a few
engines that come just before it, and that do not stand in. So it spends few of NIXL's peer slots, whatever the fleet's
size does. And no two ever push to each other, even if routers see different fleets. Each could otherwise fill its cache
with room for the other's KV, and have none left in which to compute the other's prompts.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from kvpush_common.plan import PairState
from kvpush_connector.contract import Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.pairs import Pair

RECEIVERS = 3  # of each stand-in


def build_stand_in_pairs(endpoints: Sequence[Endpoint], now: float) -> dict[Endpoint, list[Pair]]:
    """Returns the pairs of each stand-in. The plan does not cover them."""
    lines: defaultdict[object, dict[str, list[Endpoint]]] = defaultdict(dict)
    for each in sorted(endpoints, key=lambda each: (len(each.engine), each.engine, each.name)):
        if each.role is Role.DECODE:
            lines[each.pairing_group, each.zone].setdefault(each.engine, []).append(each)
    rows = {}
    for engines in (list(line.values()) for line in lines.values()):
        for place in range(1, len(engines), 2):
            for rank, stand_in in enumerate(engines[place]):
                # Siblings start at different endpoints of the receiving engine, which keeps that one even.
                nearest_first = (each for engine in engines[place - 1 :: -2] for each in engine[rank:] + engine[:rank])
                if receivers := list(itertools.islice(filter(stand_in.can_stand_in_for, nearest_first), RECEIVERS)):
                    rows[stand_in] = [_pair(stand_in, each, 1 / len(receivers), now) for each in receivers]
    return rows


def _pair(stand_in: Endpoint, decode: Endpoint, weight: float, now: float) -> Pair:
    health = stand_in.health_with(decode, now)
    return Pair(stand_in, decode, health, weight, cost=1.0, seconds_per_token=0.0, state=PairState.OK)

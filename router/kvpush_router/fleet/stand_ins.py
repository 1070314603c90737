"""Lists the pairs in which a decode endpoint stands in for prefill: it computes a prompt, and pushes it to another.

Decode engines are numbered by their ordinals, and the odd ones may stand in. Each pushes only to a few even ones that
come just before it. So it spends few of NIXL's peer slots, and an engine that comes or goes moves only its neighbours'
pairs. And no two ever push to each other, even if routers see different fleets. Each could otherwise fill its cache
with room for the other's KV, and have none left in which to compute the other's prompts.
"""

import itertools
import math
import re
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
    for each in sorted(endpoints, key=lambda each: (_ordinal(each.engine), each.engine, each.name)):
        if each.role is Role.DECODE:
            lines[each.pairing_group, each.zone].setdefault(each.engine, []).append(each)
    rows = {}
    for line in lines.values():
        even: list[list[Endpoint]] = []
        for number, engine in zip(_numbers(list(line)), line.values(), strict=True):
            if number % 2 == 0:
                even.append(engine)
                continue
            for rank, stand_in in enumerate(engine):
                # Siblings start at different endpoints of the receiving engine, which keeps that one even.
                nearest_first = (each for other in reversed(even) for each in other[rank:] + other[:rank])
                if receivers := list(itertools.islice(filter(stand_in.can_stand_in_for, nearest_first), RECEIVERS)):
                    rows[stand_in] = [_pair(stand_in, each, 1 / len(receivers), now) for each in receivers]
    return rows


def _numbers(engines: Sequence[str]) -> Sequence[int]:
    """Engines of several pods have ordinals in steps of that many. Outside Kubernetes, names may have none."""
    ordinals = [_ordinal(engine) for engine in engines]
    step = math.gcd(*ordinals)
    return [ordinal // step for ordinal in ordinals] if step else range(len(engines))


def _ordinal(engine: str) -> int:
    found = re.search(r"[0-9]{1,9}$", engine)
    return int(found[0]) if found else 0


def _pair(stand_in: Endpoint, decode: Endpoint, weight: float, now: float) -> Pair:
    health = stand_in.health_with(decode, now)
    return Pair(stand_in, decode, health, weight, cost=1.0, state=PairState.OK)

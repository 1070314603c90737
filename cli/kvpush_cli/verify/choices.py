"""Chooses which pairs to check."""

import random
from collections import Counter
from collections.abc import Collection, Iterable

from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.pool import Pair, form_pools


def possible_pairs(endpoints: Iterable[Endpoint]) -> list[Pair]:
    return [(p.name, d.name) for pool in form_pools(endpoints) for p in pool.prefills for d in pool.decodes]


def unpaired(engines: Iterable[str], pairs: Iterable[Pair]) -> list[str]:
    return sorted(set(engines).difference(*pairs))


def sample_pairs(pairs: list[Pair], in_use: Collection[Pair], most: int, chance: random.Random) -> list[Pair]:
    """Returns all the pairs, or a sample of `most` that touches as many engines as it can.

    The sample keeps to the pairs that routers use, if there are any, since each new pair takes a peer slot for good.
    """
    if len(pairs) <= most:
        return sorted(pairs)
    left = [pair for pair in pairs if pair in in_use] or list(pairs)
    chance.shuffle(left)
    chosen: list[Pair] = []
    uses = Counter[str]()
    while left and len(chosen) < most:
        chosen.append(min(left, key=lambda pair: uses[pair[0]] + uses[pair[1]]))
        left.remove(chosen[-1])
        uses.update(chosen[-1])
    return sorted(chosen)

"""Chooses which pairs may exist at all.

NIXL on EFA can meet about 255 peers in a process's life, and forgetting one frees nothing. So each endpoint gets a few
more peers than it needs, and keeps them: pairs are only ever added, to endpoints that are short of healthy ones.
With a pipeline or unequal tensor sizes, one peer is several to NIXL, and an endpoint gets fewer.
"""

import zlib
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.pool import Pair, Pool

WANTED_SHARE = 0.75  # of the most peers that it may have. The rest are spares
FEWEST_PEERS = 2
BARRED = 1e6


def fan_out(own: int, others: int, most_peers: int, with_spares: bool) -> int:
    """Returns how many peers an endpoint gets, if its role has `own` endpoints and the other role has `others`.

    Every endpoint of the larger role needs a few peers, so those of a much smaller role get more than `most_peers`.
    """
    if max(own, others) <= most_peers:
        return others
    if own >= others:
        peers = most_peers if with_spares else int(WANTED_SHARE * most_peers)
        return min(others, max(FEWEST_PEERS + with_spares, peers * others // own))
    return min(others, fan_out(others, own, most_peers, with_spares) * others // own)


def choose_new_pairs(
    pool: Pool, pairs: Collection[Pair], unhealthy: Collection[Pair], costs: NDArray[np.float64]
) -> set[Pair]:
    """Returns the pairs to add. Each round is an optimal assignment, so a cheapest one-to-one pairing is among them."""
    present, healthy = np.zeros((2, *costs.shape), bool)
    for pair in pairs:
        place = pool.places[pair[0]], pool.places[pair[1]]
        present[place], healthy[place] = True, pair not in unhealthy
    before = present.copy()
    # Ties are broken by a hash of the names, so an endpoint that comes back gets the peers that it had.
    costs = costs + 1e-3 * (np.multiply.outer(_name_hashes(pool.prefills), _name_hashes(pool.decodes)) % 8191) / 8191
    most = pool.most_peers
    while _add_round(present, healthy, costs, most) | _add_round(present.T, healthy.T, costs.T, most):
        pass
    return {(pool.prefills[p].name, pool.decodes[d].name) for p, d in zip(*np.nonzero(present & ~before), strict=True)}


def _add_round(present: NDArray[np.bool_], healthy: NDArray[np.bool_], costs: NDArray[np.float64], most: int) -> bool:
    """Gives one more peer to each row that is short of them."""
    own, others = present.shape
    is_short = healthy.sum(axis=1) < fan_out(own, others, most, with_spares=False)
    rows = np.flatnonzero(is_short & (present.sum(axis=1) < fan_out(own, others, most, with_spares=True)))
    degrees = present.sum(axis=0)
    columns = np.flatnonzero(degrees < fan_out(others, own, most, with_spares=True))
    if not len(rows) or not len(columns):
        return False
    block = np.ix_(rows, columns)
    # Peers that have all they need are taken last, and rows that have the fewest go first.
    is_served = healthy.sum(axis=0)[columns] >= fan_out(others, own, most, with_spares=False)
    offers = costs[block] + 0.15 * is_served + healthy.sum(axis=1)[rows, None] + BARRED * present[block]
    chosen = [
        (rows[r], columns[c]) for r, c in zip(*linear_sum_assignment(offers), strict=True) if offers[r, c] < BARRED
    ]
    for place in chosen:
        present[place] = healthy[place] = True
    return bool(chosen)


def _name_hashes(endpoints: tuple[Endpoint, ...]) -> NDArray[np.int64]:
    return np.array([zlib.crc32(endpoint.name.encode()) % 2**24 + 1 for endpoint in endpoints])

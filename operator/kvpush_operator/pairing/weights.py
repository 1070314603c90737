"""Weighs pairs for the least expected push time, with every endpoint keeping its fair share.

That is a transportation problem. With equal costs its solver returns a one-to-one matching, which would tie each
prefill endpoint to a single decode endpoint. So its answer only tells us which pairs are in *some* cheapest plan,
and the traffic is then spread evenly over those.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linprog
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from kvpush_operator.pairing.pool import Pair

Floats = NDArray[np.float64]
Places = NDArray[np.int64]


def weigh(costs: Mapping[Pair, float]) -> dict[Pair, float]:
    """Returns each pair's share of its prefill endpoint's requests."""
    if not costs:
        return {}
    rows, columns = (np.unique([pair[side] for pair in costs], return_inverse=True)[1] for side in (0, 1))
    cost = np.fromiter(costs.values(), float)
    flow = cheapest_even_flow(rows, columns, cost)
    # An endpoint that the shares leave nothing still has to send its requests somewhere.
    flow += 1e-9 * (np.bincount(rows, flow) < 1e-6)[rows] / cost
    return dict(zip(costs, (flow / np.bincount(rows, flow)[rows]).tolist(), strict=True))


def cheapest_even_flow(rows: Places, columns: Places, cost: Floats) -> Floats:
    pairs, prefills, decodes = len(cost), rows.max() + 1, columns.max() + 1
    # One more, very dear, endpoint on each side takes what the given pairs cannot carry, so there is always a solution.
    rows = np.concatenate([rows, np.arange(prefills), np.full(decodes + 1, prefills)])
    columns = np.concatenate([columns, np.full(prefills, decodes), np.arange(decodes + 1)]) + prefills + 1
    cost = np.concatenate([cost, np.full(prefills + decodes, 100 * cost.max()), [0]])
    everything = [prefills * decodes]
    shares = np.concatenate([np.full(prefills, decodes), everything, np.full(decodes, prefills), everything])

    edges = np.arange(len(cost))
    incidence = coo_array((np.ones(2 * len(cost)), (np.concatenate([rows, columns]), np.concatenate([edges, edges]))))
    solution = linprog(cost, A_eq=incidence, b_eq=shares, method="highs-ds")
    prices = solution.eqlin.marginals
    is_tied = cost - prices[rows] - prices[columns] < 1e-6
    flow = _spread(rows, columns, _on_some_cycle(rows, columns, is_tied, solution.x > 1e-9), shares)
    return flow[:pairs]


def _on_some_cycle(rows: Places, columns: Places, is_tied: NDArray[np.bool_], is_used: NDArray[np.bool_]) -> Floats:
    """Marks the pairs that can take traffic at no extra cost. Such a pair lies on a cycle of pairs that tie."""
    tails, heads = np.concatenate([rows[is_tied], columns[is_used]]), np.concatenate([columns[is_tied], rows[is_used]])
    nodes = columns.max() + 1
    _, part = connected_components(
        coo_array((np.ones(len(tails)), (tails, heads)), (nodes, nodes)), connection="strong"
    )
    usable: Floats = (is_tied & (part[rows] == part[columns])).astype(float)
    return usable


def _spread(rows: Places, columns: Places, flow: Floats, shares: Places) -> Floats:
    """Iterative proportional fitting, which finds the most even flow that gives each endpoint its share."""
    for _ in range(500):
        flow = flow * shares[columns] / np.bincount(columns, flow)[columns]
        correction = shares[rows] / np.bincount(rows, flow)[rows]
        flow = flow * correction
        if np.abs(correction - 1).max() < 1e-4:
            break
    return flow

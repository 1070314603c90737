"""Splits each pair's measured cost into parts for its layer, its endpoints and its link, by Tukey's median polish."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median, median_low

from kvpush_operator.pairing.pool import Pair

PAIRS_TO_KNOW_A_LAYER = 3
PAIRS_TO_KNOW_AN_ENDPOINT = 2  # with one, nothing tells an endpoint from its link
ROUNDS = 4


@dataclass
class Parts:
    """Logarithms, which add up to each pair's cost. A healthy endpoint's part and the nearest layer's are about 0."""

    usual: float
    layers: dict[int, float]
    endpoints: dict[str, float]
    links: dict[Pair, float]
    pairs_by_distance: dict[int, list[Pair]]
    pairs_by_endpoint: dict[str, list[Pair]]


def decompose(costs: Mapping[Pair, float], distances: Mapping[Pair, int], layer_guess: Callable[[int], float]) -> Parts:
    """Starts from what the layers were last found to cost, because medians can otherwise settle on a poor split."""
    by_distance: defaultdict[int, list[Pair]] = defaultdict(list)
    by_side: tuple[defaultdict[str, list[Pair]], ...] = defaultdict(list), defaultdict(list)
    for pair in costs:
        for pairs in (by_distance[distances[pair]], by_side[0][pair[1]], by_side[1][pair[0]]):
            pairs.append(pair)
    sides = [
        {name: pairs for name, pairs in side.items() if len(pairs) >= PAIRS_TO_KNOW_AN_ENDPOINT} for side in by_side
    ]
    layers = {
        distance: layer_guess(distance)
        for distance, pairs in by_distance.items()
        if len(pairs) >= PAIRS_TO_KNOW_A_LAYER
    }
    endpoints = {name: 0.0 for side in sides for name in side}
    if len(layers) == 1:
        layers = {}  # with nothing to compare it to, its part is the usual one
    left = {pair: cost - layers.get(distances[pair], 0) for pair, cost in costs.items()}
    usual = median_low(left.values())
    left = {pair: cost - usual for pair, cost in left.items()}

    def take(pairs: list[Pair], part: float) -> float:
        for pair in pairs:
            left[pair] -= part
        return part

    for _ in range(ROUNDS):
        for side in sides:
            for name, pairs in side.items():
                own = [left[pair] for pair in pairs]
                endpoints[name] += take(pairs, min(own) if len(own) == 2 else median(own))
        for distance in layers:
            layers[distance] += take(by_distance[distance], median(left[pair] for pair in by_distance[distance]))
    for side in filter(None, sides):
        healthy = sorted(endpoints[name] for name in side)[len(side) // 4]  # most of a small role may be slow
        usual += healthy
        endpoints |= {name: endpoints[name] - healthy for name in side}
    nearest = layers[min(layers)] if layers else 0.0
    layers = {distance: part - nearest for distance, part in layers.items()}
    return Parts(usual + nearest, layers, endpoints, left, by_distance, sides[0] | sides[1])

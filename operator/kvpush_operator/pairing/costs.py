"""Decides which differences between pairs are real.

A pair's cost is the product of three things: its network layer's, its engines', and its link's own. Each stays exactly
1, or at its last value, until the measurements differ from that by far more than their noise. So even links tie, and
the plan holds still. Everything here is a logarithm.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import TypeVar

from kvpush_operator.pairing.estimates import EVIDENCE, SMALLEST_FAULT, Estimate
from kvpush_operator.pairing.pool import Pair, Pool

Key = TypeVar("Key", Pair, str)

PRIOR_STEP = 0.1  # what one more layer of distance is taken to cost, until it is measured
SMALLEST_STEP = 0.05
PAIRS_TO_KNOW_A_LAYER = 3
SURE = 5  # standard errors: thousands of pairs are judged again and again
MEDIAN_ERROR = 1.25  # a median's standard error, over a mean's


@dataclass
class Costs:
    steps: dict[int, float] = field(default_factory=dict)  # measured: from each distance's nearer neighbour to it
    engines: dict[str, float] = field(default_factory=dict)
    links: dict[Pair, float] = field(default_factory=dict)
    usual: float | None = None  # of the seconds that a typical push takes at no cost

    def layer(self, distance: int) -> float:
        return sum(self.steps.get(step, PRIOR_STEP) for step in range(1, distance + 1))

    def of(self, pair: Pair, distance: int) -> float:
        return self.layer(distance) + sum(self.engines.get(name, 0) for name in pair) + self.links.get(pair, 0)

    def revise(self, pool: Pool, estimates: Mapping[Pair, Estimate], pairs: int, tokens: float, noise: float) -> None:
        """`estimates` covers the measured ones of the pool's `pairs`."""
        if not estimates:
            return
        measured = {pair: math.log(estimate.seconds(tokens)) for pair, estimate in estimates.items()}
        errors = {pair: MEDIAN_ERROR * noise / math.sqrt(estimate.samples) for pair, estimate in estimates.items()}
        distances = {pair: pool.distance(pair) for pair in estimates}
        if 2 * len(estimates) >= pairs:
            self._revise_layers(measured, errors, distances)
        layers = {distance: self.layer(distance) for distance in set(distances.values())}
        excess = {pair: cost - layers[distances[pair]] for pair, cost in measured.items()}
        proven = [excess[pair] for pair, estimate in estimates.items() if estimate.samples >= EVIDENCE]
        # Among few pairs, most may be slow. Among many, the fastest is only the luckiest.
        self.usual = median(excess.values()) if len(excess) > 8 else min(proven or excess.values())
        excess = {pair: cost - self.usual for pair, cost in excess.items() if estimates[pair].samples >= EVIDENCE}
        for side in (1, 0):
            self._revise_engines(side, excess, errors)
            excess = {pair: cost - self.engines.get(pair[side], 0) for pair, cost in excess.items()}
        for pair, cost in excess.items():
            is_steady = cost + estimates[pair].lately > SMALLEST_FAULT / 2
            if is_steady or pair in self.links:
                _hold(self.links, pair, cost, errors[pair])

    def _revise_layers(
        self, measured: Mapping[Pair, float], errors: Mapping[Pair, float], distances: Mapping[Pair, int]
    ) -> None:
        by_distance: defaultdict[int, list[Pair]] = defaultdict(list)
        for pair in measured:
            if pair not in self.links and self.engines.keys().isdisjoint(pair):
                by_distance[distances[pair]].append(pair)
        for step in range(min(distances.values()) + 1, max(distances.values()) + 1):
            self.steps.setdefault(step, 0.0)  # measurements have taken over from the guess
        levels = {}
        for distance, pairs in sorted(by_distance.items()):
            if len(pairs) >= PAIRS_TO_KNOW_A_LAYER:
                level = median(measured[pair] for pair in pairs)
                spread = max(1.4826 * median(abs(measured[p] - level) for p in pairs), median(errors[p] for p in pairs))
                levels[distance] = level, MEDIAN_ERROR * spread / math.sqrt(len(pairs))
        for near, far in pairwise(levels):
            gap = levels[far][0] - levels[near][0]
            doubt = max(SMALLEST_STEP, (SURE - 1) * math.hypot(levels[far][1], levels[near][1]))
            if abs(gap - (self.layer(far) - self.layer(near))) > doubt:
                self.steps |= dict.fromkeys(range(near + 1, far), 0.0)
                self.steps[far] = round(gap, 3) if abs(gap) > doubt else 0.0

    def _revise_engines(self, side: int, excess: Mapping[Pair, float], errors: Mapping[Pair, float]) -> None:
        """An engine is slow when nearly all its pairs are. With a single pair, nothing tells it from its link."""
        by_engine: defaultdict[str, list[Pair]] = defaultdict(list)
        for pair in excess:
            by_engine[pair[side]].append(pair)
        for name, pairs in by_engine.items():
            if len(pairs) >= 2:
                costs, error = sorted(excess[pair] for pair in pairs), median(errors[pair] for pair in pairs)
                error /= math.sqrt(min(len(pairs), 4))
                is_slow = costs[len(costs) // 4] > _threshold(error) / (2 if name in self.engines else 1)
                _hold(self.engines, name, median(costs) if is_slow else 0, error)


def _threshold(error: float) -> float:
    return max(SMALLEST_FAULT, SURE * error)


def _hold(table: dict[Key, float], key: Key, cost: float, error: float) -> None:
    """It takes the whole threshold to become slow, or to be slow by another amount, and half of it to recover."""
    if key in table and cost < min(_threshold(error), table[key]) / 2:
        del table[key]
    elif cost > 0 and abs(cost - table.get(key, 0)) > _threshold(error):
        table[key] = round(cost, 3)

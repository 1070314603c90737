"""Decides which differences between pairs are real.

A pair's cost is how many times as long its pushes take as a usual push. It is the product of three factors: one for its
network layer, one for each of its endpoints, and one for the link between just those two. Data-parallel engines have a
fourth, for the two nodes, which `paths` finds. A factor stays at 1, or at its last value, until the measurements differ
from that by far more than their noise. So equal pairs tie exactly, and the plan holds still. All values here are
logarithms, so the factors add.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median, median_low
from typing import NamedTuple, TypeVar

from kvpush_operator.pairing.pool import Pair, Pool

Key = TypeVar("Key", Pair, str)

PRIOR_STEP = 0.1  # what one more layer of distance is taken to cost, until it is measured
SMALLEST_STEP = 0.05
SMALLEST_FAULT = math.log(1.6)
SURE = 5  # standard errors. So many are needed because thousands of factors are judged every second
MEDIAN_ERROR = 1.25  # a median's standard error, over a mean's
PAIRS_TO_KNOW_A_LAYER = 3


class Pace(NamedTuple):
    median: float
    error: float  # the median's


Paces = Mapping[Pair, Pace]


@dataclass
class Costs:
    steps: dict[int, float] = field(default_factory=dict)  # what each further layer adds, where it is measured
    endpoints: dict[str, float] = field(default_factory=dict)
    links: dict[Pair, float] = field(default_factory=dict)
    paths: dict[Pair, float] = field(default_factory=dict)  # the same for all the pairs between two nodes
    usual: float | None = None  # the pace of a pair whose factors are all 1

    def layer(self, distance: int) -> float:
        return sum(self.steps.get(step, PRIOR_STEP) for step in range(1, distance + 1))

    def of(self, pool: Pool, pairs: Iterable[Pair]) -> dict[Pair, float]:
        layers, ends, links = list(map(self.layer, range(pool.distances.max() + 1))), self.endpoints, self.slowdowns()
        return {p: layers[pool.distance(p)] + ends.get(p[0], 0) + ends.get(p[1], 0) + links.get(p, 0) for p in pairs}

    def slowdowns(self) -> dict[Pair, float]:
        """The part of each slow pair's cost that lies between its endpoints."""
        return self.links | {pair: cost + self.links.get(pair, 0) for pair, cost in self.paths.items()}

    def revise(self, pool: Pool, paces: Paces, changed: Set[Pair], is_mostly_measured: bool) -> None:
        """Fits each kind of factor to what the others leave. A link gets one only if its pair's pace has `changed`."""

        def unexplained() -> dict[Pair, float]:
            shared = Costs(self.steps, self.endpoints, paths=self.paths).of(pool, paces)
            return {pair: pace.median - shared[pair] for pair, pace in paces.items()}

        # Medians of different ages differ after a busy spell. So the first blame of an endpoint needs a fresh change.
        for side in (1, 0) if self.endpoints or changed - self.links.keys() else ():
            self._revise_endpoints(side, unexplained(), paces)
        if is_mostly_measured:
            self._revise_layers(pool, unexplained(), paces)
        left = unexplained()
        self.usual = median_low(pace - self.links.get(pair, 0) for pair, pace in left.items())
        for pair, pace in left.items():
            if pair in changed or pair in self.links:
                _update_factor(self.links, pair, pace - self.usual, 0 if pair in changed else paces[pair].error)

    def _revise_endpoints(self, side: int, left: Mapping[Pair, float], paces: Paces) -> None:
        """An endpoint is slow if most of its pairs are. With only one pair, nothing tells it from its link."""
        pairs_of: defaultdict[str, list[Pair]] = defaultdict(list)
        for pair in left:
            pairs_of[pair[side]].append(pair)
        held = self.endpoints
        parts = {n: median_low(left[p] for p in its) + held.get(n, 0) for n, its in pairs_of.items() if len(its) > 1}
        healthy = sorted(parts.values())[len(parts) // 4] if parts else 0  # most of a small role may be slow
        for name, part in parts.items():
            _update_factor(self.endpoints, name, part - healthy, _error_of_median(pairs_of[name], paces))

    def _revise_layers(self, pool: Pool, left: Mapping[Pair, float], paces: Paces) -> None:
        pairs_at: defaultdict[int, list[Pair]] = defaultdict(list)
        for pair in left.keys() - self.links.keys() - self.paths.keys():
            pairs_at[pool.distance(pair)].append(pair)
        known = sorted(distance for distance, pairs in pairs_at.items() if len(pairs) >= PAIRS_TO_KNOW_A_LAYER)
        layers = {each: median(map(left.__getitem__, pairs_at[each])) + self.layer(each) for each in known}
        for step in range(min(pairs_at, default=0) + 1, max(pairs_at, default=0) + 1):
            self.steps.setdefault(step, 0.0)  # measurements have taken over from the guess
        for near, far in pairwise(known):
            gap, error = layers[far] - layers[near], (_error_of_median(pairs_at[each], paces) for each in (near, far))
            doubt = max(SMALLEST_STEP, (SURE - 1) * math.hypot(*error))
            if abs(gap - (self.layer(far) - self.layer(near))) > doubt:
                self.steps |= dict.fromkeys(range(near + 1, far), 0.0)
                self.steps[far] = round(gap, 3) if abs(gap) > doubt / 2 else 0.0


def _error_of_median(pairs: list[Pair], paces: Paces) -> float:
    return MEDIAN_ERROR * math.sqrt(len(pairs)) / sum(1 / paces[pair].error for pair in pairs)


def _update_factor(table: dict[Key, float], key: Key, cost: float, error: float) -> None:
    """Updates one factor, with hysteresis.

    It must move by the whole threshold to become slow. It recovers when it is clearly below half of the smallest fault.
    In between it is refined more readily, since its first value came from few pushes, and the other factors would
    take up its error.
    """
    threshold, held = max(SMALLEST_FAULT, SURE * error), table.get(key, 0)
    if abs(cost - held) > threshold:
        table.pop(key, None)  # it has really changed, so it is judged afresh
        if cost > SMALLEST_FAULT:
            table[key] = round(cost, 3)
    elif held and cost > SMALLEST_FAULT and abs(cost - held) > max(SMALLEST_FAULT / 4, 2 * error):
        table[key] = round(cost, 3)
    elif cost + error < SMALLEST_FAULT / 2:
        table.pop(key, None)

"""Decides which differences between pairs are real.

A pair's cost is how many times as long its pushes take as a usual push. It is the product of three factors: one for its
network layer, one for each of its endpoints, and one for the link between just those two. A factor stays at 1, or at
its last value, until the measurements differ from that by far more than their noise. So equal pairs tie exactly, and
the plan holds still. All values here are logarithms, so the factors add.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import TypeVar

from kvpush_operator.pairing.decompose import Parts, decompose
from kvpush_operator.pairing.estimates import EVIDENCE, SMALLEST_FAULT, Estimate
from kvpush_operator.pairing.pool import Pair, Pool

Key = TypeVar("Key", Pair, str)

PRIOR_STEP = 0.1  # what one more layer of distance is taken to cost, until it is measured
SMALLEST_STEP = 0.05
SURE = 5  # standard errors. So many are needed because thousands of pairs are judged every second.
MEDIAN_ERROR = 1.25  # a median's standard error, over a mean's


@dataclass
class Costs:
    steps: dict[int, float] = field(default_factory=dict)  # what each further layer adds, where it is measured
    endpoints: dict[str, float] = field(default_factory=dict)
    links: dict[Pair, float] = field(default_factory=dict)
    usual: float | None = None  # the seconds that a typical push takes on a pair whose factors are all 1

    def layer(self, distance: int) -> float:
        return sum(self.steps.get(step, PRIOR_STEP) for step in range(1, distance + 1))

    def of(self, pair: Pair, distance: int) -> float:
        return self.layer(distance) + sum(self.endpoints.get(name, 0) for name in pair) + self.links.get(pair, 0)

    def revise(self, pool: Pool, estimates: Mapping[Pair, Estimate], pairs: int, tokens: float, noise: float) -> None:
        """Updates the factors. The pool has `pairs` pairs, and `estimates` covers those that have been measured."""
        if not estimates:
            return
        errors = {pair: MEDIAN_ERROR * noise / math.sqrt(estimate.samples) for pair, estimate in estimates.items()}
        measured = {pair: math.log(estimate.seconds(tokens)) for pair, estimate in estimates.items()}
        parts = decompose(measured, {pair: pool.distance(pair) for pair in estimates}, self.layer)
        self.usual = parts.usual
        if 2 * len(estimates) >= pairs:
            self._revise_layers(parts, errors)
        for name, its_pairs in parts.pairs_by_endpoint.items():
            if sum(estimates[pair].samples for pair in its_pairs) >= 2 * EVIDENCE:
                error = MEDIAN_ERROR * median(errors[pair] for pair in its_pairs) / math.sqrt(min(len(its_pairs), 6))
                _update_factor(self.endpoints, name, parts.endpoints[name], error)
        for pair, cost in parts.links.items():
            estimate = estimates[pair]
            # A run of outliers can carry a median, so even the fastest of the newest pushes must bear it out.
            is_borne_out = cost + estimate.lately > max(_threshold(errors[pair]) * 2 / 3, cost / 2)
            if estimate.samples >= EVIDENCE and (pair in self.links or is_borne_out):
                _update_factor(self.links, pair, cost, errors[pair])

    def _revise_layers(self, parts: Parts, errors: Mapping[Pair, float]) -> None:
        for step in range(min(parts.pairs_by_distance) + 1, max(parts.pairs_by_distance) + 1):
            self.steps.setdefault(step, 0.0)  # measurements have taken over from the guess
        doubts = {}
        for distance in sorted(parts.layers):
            pairs = parts.pairs_by_distance[distance]
            spread = max(1.4826 * median(abs(parts.links[pair]) for pair in pairs), median(errors[p] for p in pairs))
            doubts[distance] = MEDIAN_ERROR * spread / math.sqrt(len(pairs))
        for near, far in pairwise(doubts):
            gap = parts.layers[far] - parts.layers[near]
            doubt = max(SMALLEST_STEP, (SURE - 1) * math.hypot(doubts[far], doubts[near]))
            if abs(gap - (self.layer(far) - self.layer(near))) > doubt:
                self.steps |= dict.fromkeys(range(near + 1, far), 0.0)
                self.steps[far] = round(gap, 3) if abs(gap) > doubt / 2 else 0.0


def _threshold(error: float) -> float:
    return max(SMALLEST_FAULT, SURE * error)


def _update_factor(table: dict[Key, float], key: Key, cost: float, error: float) -> None:
    """Updates one factor, with hysteresis.

    It must move by the whole threshold to become slow, or to be slow by another amount. It recovers below half of that.
    """
    threshold, held = _threshold(error), table.get(key, 0)
    if abs(cost - held) > threshold:
        table.pop(key, None)  # it has really changed, so it is judged afresh
        if cost > threshold:
            table[key] = round(cost, 3)
    elif cost < min(threshold, held) / 2:
        table.pop(key, None)

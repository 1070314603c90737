"""Decides, push by push, whether a pair has become slower or faster than the plan expects. This is Page's CUSUM test.

Each push adds evidence for a change or takes some away, so a large change is found in three pushes and a small one in
a dozen. Evidence is the logarithm of a likelihood ratio.
"""

import math
from dataclasses import dataclass

CHANGE = math.log(2)  # that the test is tuned for
LEAST_NOISE = 0.25  # even on a quiet network, pushes that overlap slow each other
MOST_FROM_ONE_PUSH = math.log(100)  # about one push in a hundred is slow for no lasting reason
FALSE_ALARM_ODDS = 1e5  # against, for each pair in a pool. A larger pool has more chances, so it needs more evidence


@dataclass
class SequentialTest:
    evidence: float = 0.0
    direction: int = 1  # of the change that the evidence is for
    run: int = 0  # how many of the newest pushes it comes from

    def add(self, surprise: float, noise: float, pairs: int) -> int:
        """Takes a push's pace minus the expected one. Returns how many pushes have followed a change, or else 0."""
        if not self.run:
            self.direction = 1 if surprise > 0 else -1
        weight = CHANGE * (self.direction * surprise - CHANGE / 2) / max(noise, LEAST_NOISE) ** 2
        self.evidence += min(weight, MOST_FROM_ONE_PUSH)
        run = self.run = self.run + 1
        has_changed = self.evidence > math.log(FALSE_ALARM_ODDS * pairs)
        if has_changed or self.evidence <= 0:
            self.evidence, self.run = 0.0, 0
        return run if has_changed else 0

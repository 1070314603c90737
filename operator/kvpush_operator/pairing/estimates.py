"""Estimates one pair's push time, as a fixed cost plus a cost for each token. Medians keep outliers out of both."""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median, median_low

EVIDENCE = 5  # samples in a row, before a pair is believed to have changed
SMALLEST_FAULT = math.log(1.6)
FAILURES_IN_A_ROW = 2
FIRST_GUESS_AT_NOISE = 0.35
LEAST_NOISE = 0.1

Sample = tuple[float, float]  # tokens and seconds: the means over one scrape


@dataclass(frozen=True)
class Estimate:
    fixed: float
    per_token: float
    samples: int
    lately: float  # the fastest of the newest samples, divided by the fit, as a logarithm

    def seconds(self, tokens: float) -> float:
        return self.fixed + self.per_token * tokens


class Noise:
    """How far pushes fall from what was expected of their pair: the standard deviation of the logarithm."""

    def __init__(self) -> None:
        self._misses: deque[float] = deque(maxlen=1000)

    def add(self, sample: Sample, expected: Estimate | None) -> None:
        if expected and expected.samples >= EVIDENCE:
            self._misses.append(abs(math.log(sample[1] / expected.seconds(sample[0]))))

    def level(self) -> float:
        if len(self._misses) < 40:
            return FIRST_GUESS_AT_NOISE
        return max(LEAST_NOISE, 1.4826 * median(self._misses))


class PairHistory:
    def __init__(self, failures: int = 0) -> None:
        self.estimate: Estimate | None = None
        self.failures = failures
        self._was_cut = False
        self._small: deque[Sample] = deque(maxlen=8)
        self._large: deque[Sample] = deque(maxlen=16)

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES_IN_A_ROW

    @property
    def knows_its_fixed_cost(self) -> bool:
        return bool(self._small and self.estimate)

    def add_outcomes(self, succeeded: float, failed: float) -> None:
        self.failures = 0 if succeeded > failed / 2 else self.failures + int(failed)

    def add(self, sample: Sample, is_small: bool, usual_fixed: float, noise: float) -> None:
        (self._small if is_small else self._large).append(sample)
        if not is_small and self._has_shifted(usual_fixed, noise):
            self._small.clear()
            self._was_cut = True
            self._large = deque(list(self._large)[-EVIDENCE:], self._large.maxlen)
        if self._large:
            self.estimate = _fit(list(self._small), list(self._large), usual_fixed)
            # After a shift, the samples that remain were chosen for being extreme. Do not count them as more proof.
            if self._was_cut and len(self._large) <= 2 * EVIDENCE:
                self.estimate = replace(self.estimate, samples=EVIDENCE)

    def _has_shifted(self, usual_fixed: float, noise: float) -> bool:
        """Whether all the newest samples lie far to one side of the older ones, which are then out of date."""
        if self.estimate is None or len(self._large) <= EVIDENCE:
            return False
        samples = list(self._large)
        older = _fit(list(self._small), samples[:-EVIDENCE], usual_fixed)
        shifts = [math.log(seconds / older.seconds(tokens)) for tokens, seconds in samples[-EVIDENCE:]]
        limit = max(SMALLEST_FAULT, 2 * noise)
        return min(shifts) > limit or max(shifts) < -limit


def _fit(small: list[Sample], large: list[Sample], usual_fixed: float) -> Estimate:
    """Takes the fixed cost from small pushes and the bandwidth from large ones, and corrects each with the other."""
    ceiling = 0.9 * median_low(seconds for _, seconds in large)
    fixed = 0.0 if small else min(usual_fixed, ceiling)
    for _ in range(2 if small else 0):
        per_token = _per_token(large, fixed)
        fixed = min(max(0.0, median_low(seconds - per_token * tokens for tokens, seconds in small)), ceiling)
    per_token = _per_token(large, fixed)
    misses = [math.log(seconds / (fixed + per_token * tokens)) for tokens, seconds in large[-EVIDENCE:]]
    return Estimate(fixed, per_token, len(large), min(misses))


def _per_token(large: list[Sample], fixed: float) -> float:
    """Returns the median seconds for a token, weighted by size because a short push says little about bandwidth."""
    rates = sorted((max(seconds - fixed, 0.05 * seconds) / tokens, math.sqrt(tokens)) for tokens, seconds in large)
    weights = list(accumulate(weight for _, weight in rates))
    return rates[bisect_left(weights, weights[-1] / 2)][0]

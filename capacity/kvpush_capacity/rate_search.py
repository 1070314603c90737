"""Searches for the highest *good rate*: that at which 90% of the requests meet both objectives. It does no I/O."""

import math
from collections.abc import Callable
from typing import NamedTuple

GOOD_SHARE = 0.9


class Point(NamedTuple):
    rate: float
    met: float  # the share of requests


class RateSearch:
    """Steps by a factor until it has passed the rate, narrows that down, and draws a line between the last two."""

    def __init__(self, guess: float, step: float, precision: float, most_steps: int = 6) -> None:
        """It ends once a rate that failed is within `precision` times one that passed."""
        self._guess, self._step, self._precision, self._steps_left = guess, step, precision, most_steps
        self.passed: Point | None = None  # the highest so far
        self.failed: Point | None = None  # the lowest

    @property
    def next_rate(self) -> float | None:
        """Is None once the search has ended."""
        if self.passed and self.failed:
            is_precise = self.failed.rate <= self._precision * self.passed.rate
            return None if is_precise else math.sqrt(self.passed.rate * self.failed.rate)
        if self._steps_left < 0:
            return None
        if self.passed:
            return self.passed.rate * self._step
        return self.failed.rate / self._step if self.failed else self._guess

    def note(self, rate: float, met: float) -> None:
        self._steps_left -= 1
        if met >= GOOD_SHARE:
            self.passed = Point(rate, met)
        else:
            self.failed = Point(rate, met)

    @property
    def good_rate(self) -> float:
        """Is 0 if no rate passed, and the highest that was tried if none failed."""
        low, high = self.passed, self.failed
        if not (low and high):
            return low.rate if low else 0.0
        return low.rate * math.pow(high.rate / low.rate, (low.met - GOOD_SHARE) / (low.met - high.met))

    def run(self, met_at: Callable[[float], float]) -> float:
        while rate := self.next_rate:
            self.note(rate, met_at(rate))
        return self.good_rate

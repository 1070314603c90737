"""Sums up trials, and says which differences between systems are more than noise. It does no I/O."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean, median, stdev

import numpy as np
from scipy.stats import t as students_t

from kvpush_capacity.bench.protocol import Outcome, System
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.rate_search import GOOD_SHARE, RateSearch
from kvpush_capacity.trial import Trial

LEAST_DIFFERENCE = 0.05  # of two rates. A search is no more exact than that
SATURATED = 0.85  # of a core
LATE_SHARE = 0.1  # of the first token's objective, by which a tenth of the requests may be sent late


@dataclass(frozen=True)
class TrialResult:
    """Its times are of the requests that were counted and answered."""

    rate: float
    requests: int
    met: float
    split: float  # the share of those answered
    median_ttft_ms: float | None
    p90_ttft_ms: float | None
    median_tpot_ms: float | None
    p90_tpot_ms: float | None
    errors: dict[str, int]
    generator_was_the_limit: bool
    routers_were_the_limit: bool


def sum_up(trial: Trial, outcome: Outcome, objectives: Objectives) -> TrialResult:
    seen = [outcome.seen[place] for place in trial.counted]
    served = [each.served for each in seen if each.served]

    def percentiles(seconds: list[float]) -> tuple[float | None, float | None]:
        middle, high = np.percentile(seconds, (50, 90)).tolist() if seconds else (None, None)
        return middle and round(1e3 * middle, 1), high and round(1e3 * high, 1)

    late_seconds = np.percentile([each.late_seconds for each in seen], 90)
    return TrialResult(
        trial.rate,
        len(seen),
        sum(map(objectives.are_met, served)) / len(seen),
        sum(each.how.startswith("split") for each in served) / max(1, len(served)),
        *percentiles([each.ttft for each in served]),
        *percentiles([each.tpot for each in served]),
        dict(Counter(each.error for each in seen if each.error).most_common(3)),
        bool(outcome.busiest_client > SATURATED or late_seconds > LATE_SHARE * objectives.ttft_seconds),
        outcome.busiest_router > SATURATED,
    )


@dataclass
class Repeat:
    """One search for one system's highest good rate."""

    search: RateSearch
    trials: list[TrialResult] = field(default_factory=list)

    def note(self, result: TrialResult) -> None:
        self.trials.append(result)
        self.search.note(result.rate, result.met)

    @property
    def best(self) -> TrialResult | None:
        return max((each for each in self.trials if each.met >= GOOD_SHARE), key=lambda each: each.rate, default=None)

    @property
    def first_failed(self) -> TrialResult | None:
        return min((each for each in self.trials if each.met < GOOD_SHARE), key=lambda each: each.rate, default=None)


@dataclass(frozen=True)
class Spread:
    median: float
    least: float
    most: float

    @staticmethod
    def of(values: Sequence[float | None]) -> "Spread | None":
        known = [each for each in values if each is not None]
        return Spread(median(known), min(known), max(known)) if known else None

    def times(self, factor: float) -> "Spread":
        return Spread(factor * self.median, factor * self.least, factor * self.most)


@dataclass(frozen=True)
class Comparison:
    """A system's good rate over another's. Each repeat gave both the same requests, so it is taken repeat by repeat."""

    ratio: float
    low: float | None  # with 95% confidence, like the next. One repeat gives none
    high: float | None

    @staticmethod
    def of(rates: Sequence[float], others: Sequence[float]) -> "Comparison | None":
        """Returns None if either has a repeat with no good rate."""
        if not (rates and others and all(rates) and all(others)):
            return None
        ratios = [rate / other for rate, other in zip(rates, others, strict=True)]
        if len(ratios) == 1:
            return Comparison(ratios[0], None, None)
        logs = list(map(math.log, ratios))
        margin = float(students_t.ppf(0.975, len(logs) - 1)) * stdev(logs) / math.sqrt(len(logs))
        return Comparison(geometric_mean(ratios), math.exp(fmean(logs) - margin), math.exp(fmean(logs) + margin))

    @property
    def is_noise(self) -> bool:
        return (
            self.low is None
            or self.high is None
            or self.low <= 1 <= self.high
            or abs(self.ratio - 1) < LEAST_DIFFERENCE
        )


Repeats = dict[System, list[Repeat]]

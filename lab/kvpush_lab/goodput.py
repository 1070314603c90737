"""Sums up how a trace was served. Goodput is the requests a second that meet both objectives."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Objectives:
    ttft_seconds: float = 2.0
    tpot_seconds: float = 0.04

    def are_met(self, served: "Served") -> bool:
        return served.ttft <= self.ttft_seconds and served.tpot <= self.tpot_seconds

    @property
    def router_flags(self) -> list[str]:
        return [
            f"--ttft-objective-ms={1e3 * self.ttft_seconds:.0f}",
            f"--tpot-objective-ms={1e3 * self.tpot_seconds:.0f}",
        ]


@dataclass(frozen=True, slots=True)
class Served:
    """What one client saw. A request that failed has infinite times."""

    ttft: float = math.inf
    tpot: float = math.inf  # the mean, and 0 for an answer of one token
    how: str = "failed"  # as X-KVPush-Served says

    @property
    def has_answer(self) -> bool:
        return math.isfinite(self.ttft)


@dataclass(frozen=True)
class Summary:
    met: float  # the share of requests
    goodput: float
    median_ttft_ms: float
    p90_ttft_ms: float
    slowest_ttft_ms: float
    median_tpot_ms: float
    failed: int
    how: dict[str, int]


def summarise(served: Sequence[Served], seconds: float, objectives: Objectives) -> Summary:
    """`seconds` is the time over which the requests came."""
    met = sum(map(objectives.are_met, served))
    answered = [each for each in served if each.has_answer] or [Served(0, 0)]
    ttfts = np.percentile([1e3 * each.ttft for each in answered], (50, 90, 100)).round().tolist()
    tpot = round(float(np.median([1e3 * each.tpot for each in answered])), 1)
    how = dict(Counter(each.how for each in served).most_common())
    goodput = round(met / seconds, 3) if seconds else 0.0
    return Summary(
        round(met / len(served), 3), goodput, ttfts[0], ttfts[1], ttfts[2], tpot, how.get(Served().how, 0), how
    )

"""Sums up how a trace was served. Goodput is the requests a second that meet both objectives."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvpush_capacity.goodput import Objectives, Served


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

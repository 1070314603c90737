"""Forecasts how many engines a role needs, as a fraction, by the time that a new one could have started.

The need is the usual load, plus its bursts, plus its rise until then, plus enough to work off what is waiting. Bursts
are measured and not assumed. So a small or bursty fleet keeps a larger share spare than a large and steady one.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kvpush_connector.contract import Role
from kvpush_operator.autoscaling.capacity import Capacity
from kvpush_operator.autoscaling.samples import Sample

BURST_QUANTILE = 0.9
BUSIEST = 0.87  # however steady the load. Beyond it, no router spreads requests evenly enough
LATEST_SECONDS = 30  # the need is never below the mean load of these
MOST_UNSERVED = 3  # times what is served. Clients that retry make an overload look larger than it is
QUEUEING = 0.2  # of what is served
TREND_PARTS = 4
SHORTEST_CATCH_UP_SECONDS = 120


@dataclass(frozen=True)
class Need:
    engines: float
    reason: str  # for people
    is_only_a_floor: bool = False  # requests come and none is served, so the length of their answers is unknown


def need_of(role: Role, samples: Sequence[Sample], capacity: Capacity, start_seconds: float) -> Need:
    """`samples` has at least two, the oldest first. The trend comes from all, and the level from the later half."""
    loads, now = _prompt_loads(samples) if role is Role.PREFILL else _answer_loads(samples), samples[-1].at
    times, period = [each.at for each in samples], (now - samples[0].at) / (len(samples) - 1)
    slope = _steady_slope(times, loads) if now - times[0] >= start_seconds else 0.0
    as_if_now = sorted([load + slope * (now - at) for at, load in zip(times, loads, strict=True)][len(loads) // 2 :])
    usual, high = fmean(as_if_now), as_if_now[round(BURST_QUANTILE * (len(as_if_now) - 1))]
    with_bursts = usual + max(0.0, high - usual) * period / (period + capacity.wait_seconds)
    latest = fmean(load for at, load in zip(times, loads, strict=True) if now - at < LATEST_SECONDS)
    rise = max(0.0, slope) * start_seconds
    catch_up = _backlog(role, samples) / max(SHORTEST_CATCH_UP_SECONDS, start_seconds)
    load = max(0.0, usual / BUSIEST, with_bursts, latest) + rise + catch_up
    unit = "uncached prompt tokens" if role is Role.PREFILL else "tokens"
    rising = f", and is rising by {rise:,.0f} in the {start_seconds:.0f} s of a start" if rise >= 1 else ""
    reason = (
        f"the load is {max(0, latest):,.0f} {unit} a second, or {max(0, latest, with_bursts):,.0f} in bursts{rising}."
        f" {samples[-1].waiting_requests:.0f} requests wait, and one engine can do {capacity.per_second:,.0f}"
    )
    recent = [each for each in samples if now - each.at < LATEST_SECONDS]
    is_stalled = sum(each.begun for each in recent) <= 0 and (
        sum(e.not_begun for e in recent) > 0 or samples[-1].waiting_requests > 0
    )
    return Need(load / capacity.per_second, reason, role is Role.DECODE and is_stalled)


def _prompt_loads(samples: Sequence[Sample]) -> list[float]:
    return [each.prompt_tokens for each in samples]


def _answer_loads(samples: Sequence[Sample]) -> list[float]:
    """The answers of requests that wait are not known yet, so they are taken to be like those that are served."""
    loads, recent = [], deque[Sample]()
    for sample in samples:
        recent.append(sample)
        while sample.at - recent[0].at >= LATEST_SECONDS:
            recent.popleft()
        begun, not_begun = sum(each.begun for each in recent), sum(each.not_begun for each in recent)
        unserved = max(-1, min(MOST_UNSERVED, not_begun / begun)) if begun > 0 else MOST_UNSERVED * (not_begun > 0)
        served = sum(each.decode_tokens for each in recent) / len(recent)
        # While a queue grows or drains, the ups and downs of what is served are not those of the load.
        burst = (sample.decode_tokens - served) * max(0.0, 1 - abs(unserved) / QUEUEING)
        loads.append(served * (1 + unserved) + burst)
    return loads


def _backlog(role: Role, samples: Sequence[Sample]) -> float:
    if role is Role.PREFILL:
        return samples[-1].waiting_tokens
    begun = sum(each.begun for each in samples)
    return samples[-1].waiting_requests * sum(each.decode_tokens for each in samples) / begun if begun > 0 else 0.0


def _steady_slope(times: Sequence[float], loads: Sequence[float]) -> float:
    """The least slope between four parts of the samples, if all agree. One step in the load is then no trend."""
    if len(loads) < 2 * TREND_PARTS:
        return 0.0
    edges = itertools.pairwise(len(loads) * part // TREND_PARTS for part in range(TREND_PARTS + 1))
    means = [(fmean(times[start:end]), fmean(loads[start:end])) for start, end in edges]
    slopes = [(load - before) / (at - earlier) for (earlier, before), (at, load) in itertools.pairwise(means)]
    return min(slopes, key=abs) if min(slopes) * max(slopes) > 0 else 0.0

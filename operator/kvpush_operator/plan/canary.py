"""Compares a canary's requests with the old revision's, from what the routers have counted.

A canary fails when it is clearly worse than is tolerated, and passes when it is clearly not far beyond that. The two
overlap, so enough requests always decide. Requests that share an engine's steps are not independent, and the counts
are looked at again and again. So a failure takes many standard errors.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from scipy.special import bdtrc

from kvpush_common.router_contract import Moments, Sample
from kvpush_operator.plan.findings import PASSED, Verdict

TOLERATED = {"ttft": 1.5, "tpot": 1.25}  # times the old revision's
FAR_BEYOND = 1.3  # times that
SURE_TO_FAIL, SURE_TO_PASS = 4, 2  # standard errors
FEWEST_REQUESTS = 30  # on each side, or their equal in precision where one side has more
MORE_ERRORS, CHANCE = 2, 1e-4  # it fails if its errors would be so unlikely, even at that many times the old rate


class Difference(NamedTuple):
    logarithm: float  # of the ratio of the new time to the old
    error: float
    requests: float


def judge_canary(new: Iterable[Sample], old: Iterable[Sample], compares_speed: bool) -> Verdict:
    ours, theirs = _pooled(new), _pooled(old)
    if _has_more_errors(ours, theirs):
        counts = f"{ours.failed_sessions} sessions in {ours.requests} requests"
        message = f"It failed {counts}, and the old revision {theirs.failed_sessions} in {theirs.requests}."
        return Verdict(False, "MoreErrors", f"{message} The routers' logs have the errors.")
    is_clear = min(ours.requests, theirs.requests) >= FEWEST_REQUESTS
    for name, tolerated in TOLERATED.items() if compares_speed else ():
        found = _difference(getattr(ours, name), getattr(theirs, name))
        if found.requests < FEWEST_REQUESTS:
            is_clear &= min(ours.requests, theirs.requests) >= 10 * FEWEST_REQUESTS  # as when answers have one token
        elif found.logarithm - SURE_TO_FAIL * found.error > math.log(tolerated):
            how = f"{math.exp(found.logarithm):.2f} times the old revision's, over {ours.requests} requests"
            return Verdict(False, "Slower", f"Its {name.upper()} is {how}. Up to {tolerated} times is tolerated.")
        else:
            is_clear &= found.logarithm + SURE_TO_PASS * found.error < math.log(FAR_BEYOND * tolerated)
    return PASSED if is_clear else Verdict(None, message="There have not been enough requests to tell.")


def _has_more_errors(new: Sample, old: Sample) -> bool:
    if not (new.failed_sessions and new.requests and old.requests):
        return False
    expected_share = MORE_ERRORS * new.requests / (MORE_ERRORS * new.requests + old.requests)
    return bool(
        bdtrc(new.failed_sessions - 1, min(2**30, new.failed_sessions + old.failed_sessions), expected_share) < CHANCE
    )


def _difference(new: Mapping[int, Moments], old: Mapping[int, Moments]) -> Difference:
    """Compares like with like, since a canary's sessions are new, and so shorter and less cached."""
    pairs = [(new[size], old[size]) for size in new.keys() & old.keys() if new[size].count and old[size].count]
    weights = [a.count * b.count / (a.count + b.count) for a, b in pairs]
    if (freedom := sum(a.count + b.count - 2 for a, b in pairs)) <= 0:
        return Difference(0, math.inf, 0)
    gap = sum(weight * (a.total / a.count - b.total / b.count) for weight, (a, b) in zip(weights, pairs, strict=True))
    variance = max(0.0, sum(each.squares - each.total**2 / each.count for pair in pairs for each in pair)) / freedom
    return Difference(max(-50, min(50, gap / sum(weights))), math.sqrt(variance / sum(weights)), 2 * sum(weights))


def _pooled(samples: Iterable[Sample]) -> Sample:
    total = Sample(ttft=defaultdict(Moments), tpot=defaultdict(Moments))
    for each in samples:
        total.requests += each.requests
        total.failed_sessions += each.failed_sessions
        for ours, theirs in ((total.ttft, each.ttft), (total.tpot, each.tpot)):
            for size, moments in theirs.items():
                ours[size].add(moments)
    return total

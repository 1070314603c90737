"""The comparison, on what real meters count of made-up requests."""

import random

import pytest

from kvpush_operator.plan.canary import judge_canary
from kvpush_router.telemetry.canary import CanaryMeter
from kvpush_router.telemetry.record import CacheUse, Origin, Record, Side, Tokens
from kvpush_router.telemetry.timeline import Timeline

SIZES = (100, 1000, 10_000, 100_000)


def decide(seed, slowdown=1.0, error_rates=(0.01, 0.01), new_sizes=SIZES, one_bad_session=False, most=20_000):
    """A tenth of the requests are the canary's. It looks every 50 requests, and returns its first decision."""
    chance, meters = random.Random(seed), [CanaryMeter(), CanaryMeter()]
    for meter in meters:
        meter.follow("2-10")
    for number in range(most):
        is_new = chance.random() < 0.1
        tokens, factor = chance.choice(new_sizes if is_new else SIZES), slowdown if is_new else 1
        ttft, tpot = (
            factor * tokens * 1e-4 * chance.lognormvariate(0, 0.7),
            factor * 0.02 * chance.lognormvariate(0, 0.3),
        )
        is_looping = one_bad_session and is_new and chance.random() < 0.5
        record = Record("", "", Timeline(0, ended_at=ttft + 99 * tpot), None, tokens=Tokens(tokens, 100))
        record.origin = Origin(-1 if is_looping else number, None, 0)
        has_failed = is_looping or chance.random() < error_rates[not is_new]
        chance.choice(meters).count(record, Side("2-10", is_new), None if has_failed else ttft)
        if number % 50 == 49:
            verdict = judge_canary((each.report.new for each in meters), (each.report.old for each in meters), True)
            if verdict.has_passed is False or (verdict.has_passed and number >= 1000):  # its least time
                return verdict.reason or "Passed"
    return "Undecided"


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, "Passed"),
        ({"slowdown": 1.1}, "Passed"),
        ({"new_sizes": SIZES[-1:]}, "Passed"),
        ({"one_bad_session": True}, "Passed"),
        ({"slowdown": 2}, "Slower"),
        ({"slowdown": 2, "new_sizes": SIZES[:1]}, "Slower"),
        ({"error_rates": (0.3, 0.01)}, "MoreErrors"),
        ({"error_rates": (1, 0)}, "MoreErrors"),
        ({"most": 100}, "Undecided"),
    ],
    ids=str,
)
def test_it_tells_a_worse_revision_from_noise_and_from_other_traffic(how, expected):
    assert {decide(seed, **how) for seed in range(10)} == {expected}


@pytest.mark.parametrize(
    ("new_contexts", "slowdown", "reason"), [(SIZES[1:3], 2, "Slower"), (SIZES[-1:], 1, "")], ids=str
)
def test_a_turn_is_compared_with_turns_that_have_as_much_cached(new_contexts, slowdown, reason):
    """A short turn's first token takes several times as long after 100,000 tokens as after a few."""
    chance, meter = random.Random(0), CanaryMeter()
    meter.follow("2-10")
    for is_new in (False,) * 3000 + (True,) * 300:
        context = chance.choice(new_contexts if is_new else SIZES[1:])
        ttft = (slowdown if is_new else 1) * (0.02 + context * 8e-7) * chance.lognormvariate(0, 0.3)
        record = Record("", "", Timeline(0, ended_at=ttft + 2), None, tokens=Tokens(context + 100, 100))
        record.cache_use = CacheUse(reused=context, moved=0, recomputed=0)
        meter.count(record, Side("2-10", is_new), ttft)
    verdict = judge_canary([meter.report.new], [meter.report.old], True)
    assert (verdict.has_passed, verdict.reason) == (not reason, reason)

"""A hang is noticed within seconds, and a long step is not taken for one."""

import pytest

from kvpush_connector.engine.hang_detector import SHORTEST_HANG_SECONDS, HangDetector


def seconds_to_count_as_hung(earlier_steps, tokens):
    """`earlier_steps` lists the tokens and the seconds of each."""
    clock, now = HangDetector(SHORTEST_HANG_SECONDS, now=0), 0
    for size, seconds in earlier_steps:
        clock.step_scheduled(size, now)
        now += seconds
    clock.work_ended(now)
    clock.idle(now := now + 1000)
    clock.step_scheduled(tokens, now)
    return next(waited for waited in range(1000) if clock.hung_seconds(now + waited))


@pytest.mark.parametrize(
    ("earlier_steps", "tokens", "least", "most"),
    [
        ([(8, 0.03)] * 5, 8, 6, 7),
        ([(8, 0.03)] * 5 + [(8, 60)] + [(8, 0.03)] * 2, 8, 6, 7),  # an earlier hang does not become the usual
        ([(8192, 0.5)] * 5, 8192, 14, 15),
        ([(8, 12)] * 5, 8, 36, 37),  # a slow engine
        ([(512, 2.6)], 2048, 11, 31),  # larger than any step so far
        ([], 8, 30, 31),  # the first step
    ],
)
def test_the_allowance_follows_the_engines_own_steps(earlier_steps, tokens, least, most):
    assert least <= seconds_to_count_as_hung(earlier_steps, tokens) <= most


def test_with_async_scheduling_a_small_step_waits_for_the_large_one_before_it():
    clock = HangDetector(SHORTEST_HANG_SECONDS, now=0)
    for tokens in (1, 1, 1, 16384, 1):
        clock.step_scheduled(tokens, now=0)
    assert clock.hung_seconds(now=20) is None


def test_a_data_parallel_endpoint_allows_for_the_largest_step_of_a_sibling():
    clock = HangDetector(SHORTEST_HANG_SECONDS, now=0, sibling_tokens=8192)
    for _ in range(4):
        clock.step_scheduled(1, now=0)
    assert (clock.hung_seconds(now=14), bool(clock.hung_seconds(now=15))) == (None, True)


def compiling_clock(seconds):
    clock = HangDetector(SHORTEST_HANG_SECONDS, now=0)
    for now in range(-5, 1):
        clock.step_scheduled(8, now / 100)
    for now in range(1, seconds + 1):
        clock.compiled(now - 1)
        if clock.hung_seconds(now):
            return clock, now
    return clock, None


def test_a_compile_is_no_hang_but_a_step_that_sticks_after_one_is():
    clock, hung_at = compiling_clock(60)
    # vLLM may take five seconds to notice that the step has ended.
    assert (hung_at, clock.hung_seconds(70), bool(clock.hung_seconds(71))) == (None, None, True)


def test_a_compile_that_never_ends_is_a_hang_once_vllm_would_give_up():
    assert 300 < compiling_clock(1000)[1] <= 315


def test_a_compile_does_not_become_the_usual_step():
    clock = HangDetector(SHORTEST_HANG_SECONDS, now=0)
    clock.step_scheduled(8, now=0)
    clock.compiled(59)
    for now in (60, 60.1, 60.2, 60.3):
        clock.step_scheduled(8, now)
    assert clock.hung_seconds(68)

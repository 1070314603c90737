"""The simulated engine and its cache, the baselines, and the fit of a profile."""

import itertools
from dataclasses import replace

import pytest

from kvpush_capacity.balancer import Policy
from kvpush_capacity.simulator.fleet import System, Unsplit, simulate
from kvpush_capacity.simulator.prefix_cache import PrefixCache
from kvpush_capacity.traces.requests import Span, TracedRequest
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import synthetic_sessions
from kvpush_lab.hardware.fit import MeasuredRun, fit, simulated_tpot
from kvpush_lab.hardware.profiles import DEPLOYMENTS, FITTED, Profile
from kvpush_router.settings import Roles

HARDWARE, ONE_ENGINE = Profile.LARGE.hardware, Unsplit(1, Policy.ROUND_ROBIN)
SYSTEM, A, B = Span(0, 640), Span(1, 1280), Span(2, 1280)


def serve(cache, *spans):
    cache.pin(spans)
    cache.fill(spans)
    cache.release(spans)


def test_the_cache_gives_up_the_end_of_the_oldest_prompt_and_keeps_what_is_shared():
    cache = PrefixCache(64 + 640 + 1280 + 320)
    serve(cache, SYSTEM, A)
    assert [cache.hit([SYSTEM, each]) for each in (A, B)] == [1920, 640]
    serve(cache, SYSTEM, B)
    assert [cache.hit([SYSTEM, each]) for each in (A, B)] == [640 + 320, 1920]


def test_running_requests_need_room_only_for_what_they_do_not_share():
    cache = PrefixCache(64 + 640 + 2 * 1280)
    cache.pin([SYSTEM, A])
    assert cache.has_room([SYSTEM, B]) and not cache.has_room([Span(3, 640), B])


def test_context_slows_each_token_and_position_slows_each_chunk():
    short, long = (simulate(ONE_ENGINE, [TracedRequest(0, n, 50)], HARDWARE).served[0] for n in (10_000, 100_000))
    assert long.tpot - short.tpot == pytest.approx(90_000 * HARDWARE.step.per_context_token, rel=0.2)
    assert 15 < long.ttft / short.ttft < 20


def test_a_push_takes_the_links_time_for_what_decode_lacks():
    slow = replace(HARDWARE, push_seconds_per_token=1e-3)
    turns = [(SYSTEM, A), (SYSTEM, A, Span(3, 640, "user"))]
    trace = [TracedRequest(9 * n, sum(each.tokens for each in spans), 2, spans) for n, spans in enumerate(turns)]
    served = simulate(System(1, 1, roles=Roles.FIXED), trace, slow).served
    assert [each.tpot for each in served] == pytest.approx([1.92, 0.64], abs=0.05)


def test_streams_that_outgrow_the_cache_are_preempted_and_all_end():
    small = replace(HARDWARE, cache_tokens=4096, most_tokens=4000)
    trace = [*(TracedRequest(0, 500, 900) for _ in range(6)), TracedRequest(0, 5000, 1)]
    result = simulate(ONE_ENGINE, trace, small)
    assert [each.has_answer for each in result.served] == [True] * 6 + [
        False
    ] and result.computed_tokens > 1.5 * 6 * 500


def test_sessions_are_computed_once_if_they_stay_and_fit_and_again_if_they_move_or_are_evicted():
    sessions = [replace(each, turns=each.turns[:6]) for each in synthetic_sessions(8)]
    trace = [replace(each, answer_tokens=5) for each in trace_of(sessions, 1)]
    unique = sum(span.tokens for span in {span for each in trace for span in each.spans})
    small = replace(HARDWARE, cache_tokens=max(each.tokens for each in trace) + 1000)

    def computed(policy, hardware=HARDWARE):
        return simulate(Unsplit(2, policy), trace, hardware).computed_tokens / unique

    assert 1 <= computed(Policy.STICKY) < 1.1 and computed(Policy.CACHE_AWARE) < 1.1
    assert computed(Policy.ROUND_ROBIN) > 1.5 and computed(Policy.STICKY, small) > 1.5


def test_a_fit_to_simulated_runs_finds_the_costs_that_made_them():
    runs = [MeasuredRun(*each, 0) for each in itertools.product((1000, 8000), (100, 400), (4, 32))]
    runs = [replace(run, tpot_seconds=simulated_tpot(HARDWARE, run)) for run in runs]
    assert fit(DEPLOYMENTS[Profile.LARGE], runs)[:2] == pytest.approx(FITTED[Profile.LARGE][:2], rel=0.1)

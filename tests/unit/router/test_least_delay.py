"""The defaults, on real hardware's profiles: single choices, and whole simulated loads."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import msgspec
import pytest

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import Fleet, System, Unsplit, simulate
from kvpush_capacity.traces.requests import Span, TracedRequest, at_rate
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import Workload, synthetic_sessions, synthetic_trace
from kvpush_common.plan import PairState, PlannedPair
from kvpush_connector.contract import Role
from kvpush_connector.load_report import LoadReport, Totals
from kvpush_lab.hardware.profiles import PACED, Profile
from kvpush_router.scheduling.placement import Reason
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.settings import Roles
from tests.support.fleets import MadeUpFleet, endpoint

HARDWARE = Profile.LARGE.hardware
PACE = {"step_seconds": 0.01, "seconds_per_token": 4e-5}
IDLE, STREAMING = LoadReport(**PACE), LoadReport(**PACE, streams=100, held_tokens=100_000)
SWAMPED = LoadReport(**PACE, prompt_tokens=40_000)


def fleet_with(reports, flags=None, pairs=None, **settings):
    """Takes each endpoint's report by its name, whose first letter is its role's."""
    endpoints = [endpoint(name, Role.PREFILL if name[0] == "p" else Role.DECODE) for name in reports]
    for each in endpoints:
        sizes = {"kv_cache_tokens": 10**6, "max_requests": 1024, "answer_flags": (flags or {}).get(each.name, "same")}
        each.identity = msgspec.structs.replace(each.identity, **sizes)
    fleet = MadeUpFleet(endpoints, pairs, **{"min_remote_prefill_tokens": None} | settings)
    for each in endpoints:
        fleet.scheduler.learn_load(each, reports[each.name], 0, 0)
    return fleet


def names(placement):
    return [each.name for each in placement.endpoints]


def test_a_long_prompt_keeps_off_streams_and_nothing_is_split_for_no_gain():
    assert names(fleet_with({"p0": IDLE, "d0": STREAMING}).place(30_000))[0] == "p0"
    assert fleet_with({"p0": IDLE, "d0": IDLE}).place(2000).reason is Reason.NO_GAIN


@pytest.mark.parametrize("settings", [{"roles": Roles.FIXED}, {"min_remote_prefill_tokens": 256}], ids=str)
def test_fixed_roles_or_a_threshold_keep_the_split_whatever_the_load(settings):
    reports = {"p0": SWAMPED, "d0": IDLE}
    assert names(fleet_with(reports).place(2000)) == ["d0"]
    assert names(fleet_with(reports, **settings).place(2000)) == ["p0", "d0"]


@pytest.mark.parametrize(("cost", "decode"), [(1.8, "d0"), (1000, "d1")])
def test_a_slow_link_is_used_if_it_costs_less_than_the_other_engines_load(cost, decode):
    prefill = LoadReport(**PACE, push_seconds_per_token=1e-5)
    reports = {"p0": prefill, "d0": LoadReport(**PACE, streams=20, held_tokens=20_000), "d1": STREAMING}
    pairs = {("p0", "d0"): PlannedPair(0.5, PairState.SLOW, cost, cost), ("p0", "d1"): PlannedPair(0.5)}
    assert names(fleet_with(reports, {"p0": "other flags"}, pairs).place(8000)) == ["p0", decode]


def test_prefill_answers_no_request_if_it_lacks_decodes_flags():
    reports = {"p0": IDLE, "d0": STREAMING}
    assert names(fleet_with(reports).place(100)) == ["p0"]
    fleet = fleet_with(reports, flags={"d0": "with a tool parser"})
    assert [names(fleet.place(tokens)) for tokens in (100, 30_000)] == [["d0"], ["p0", "d0"]]


def test_asking_whether_the_router_is_ready_changes_no_placement():
    def placements(asks):
        fleet = fleet_with({f"{role}{n}": IDLE for role in "pd" for n in range(20)})
        return [(asks and fleet.placer.refusal(fleet.snapshot, 0), names(fleet.place(2000)))[1] for _ in range(20)]

    assert placements(asks=True) == placements(asks=False)


def test_long_answers_that_begin_together_do_not_make_an_engine_seem_full():
    fleet = fleet_with({"d0": IDLE})
    for second in range(1, 40):
        totals = Totals(answer_tokens=6400 * second, answer_steps=6400 * second)
        report = LoadReport(**PACE, streams=64, held_tokens=6400 * second, totals=totals)
        fleet.scheduler.learn_load(fleet.endpoints["d0"], report, second, second)
    assert names(fleet.placer.place(fleet.placer.begin(RequestFacts(2000), 39), fleet.snapshot, 39)) == ["d0"]


def test_a_tenants_many_sequences_keep_off_one_endpoint_from_every_router():
    def used(**more):
        fleet = fleet_with({"p0": STREAMING, "d0": STREAMING, "d1": IDLE}, tenant_keys_folder=Path("keys"))
        return names(fleet.place(RequestFacts(100, can_split=False, tenant="a", sequences=64, **more)))

    assert used(most_answer_tokens=2000) != ["d1"] == used(most_answer_tokens=10)


def mean_seconds(result, trace):
    return fmean(it.ttft + it.tpot * (each.answer_tokens - 1) for it, each in zip(result.served, trace, strict=True))


@pytest.mark.parametrize("has_tenants", [False, True])
@pytest.mark.long_simulation
def test_agents_sessions_are_computed_once_whichever_router_they_reach(has_tenants):
    trace = [replace(each, tenant="a") for each in trace_of(synthetic_sessions(12, 8), 0.1)]
    ours = simulate(System(2, 2, has_tenants=has_tenants), trace, HARDWARE)
    sticky = simulate(Unsplit(4, Policy.STICKY), trace, HARDWARE)
    assert ours.computed_tokens <= 1.02 * sticky.computed_tokens
    assert mean_seconds(ours, trace) <= 1.05 * mean_seconds(sticky, trace)


def test_code_uses_both_roles_and_is_no_slower_than_unsplit():
    trace = at_rate(synthetic_trace(Workload.CODE, 400), 5)
    ours, fixed, unsplit = (
        mean_seconds(simulate(each, trace, HARDWARE), trace)
        for each in (System(1, 1), System(1, 1, roles=Roles.FIXED), Unsplit(2, Policy.POWER_OF_TWO))
    )
    assert ours <= 1.05 * unsplit and ours < fixed


@pytest.mark.parametrize("roles", Roles)
def test_a_slow_engine_gets_few_streams(roles):
    fleet, served = Fleet(System(2, 2, roles=roles), HARDWARE), []
    fleet.engines[Role.DECODE][0].hardware = HARDWARE.slowed(5)
    fleet.replay([TracedRequest(n / 10, 1000, 200) for n in range(300)], lambda _, it: served.append(it))
    assert Counter(each.tpot > 0.03 for each in served)[True] < 0.1 * len(served)


@pytest.mark.long_simulation
def test_in_a_large_fleet_a_burst_is_no_worse_with_objectives():
    trace = [TracedRequest(0, 8000, 20) for _ in range(600)]
    without, with_them = (
        [each.ttft for each in simulate(System(32, 32, aims), trace, HARDWARE).served]
        for aims in (None, Objectives(1, 0.03))
    )
    assert median(with_them) < 1.25 * median(without) and max(with_them) < 1.5 * max(without)


def test_prompts_are_still_split_when_some_are_of_conversations():
    trace = []
    for n in range(150):
        trace.append(first := TracedRequest(0.3 * n, 1000, 40, (Span(3 * n + 1, 1000, "user"),), session=str(n)))
        spans = (*first.spans, Span(3 * n + 2, 20, "assistant"), Span(3 * n + 3, 20, "user"))
        trace += [replace(first, prompt_tokens=1040, spans=spans, pause=1)] * (n % 3 == 0)
    served = simulate(System(2, 2), trace, replace(PACED, cache_tokens=16_384)).served
    assert sum(each.how.startswith("split") for each in served[100:]) >= 8


def test_all_routers_keep_a_tenants_huge_prompts_off_the_same_engine():
    """Were it whichever is free, two routers could fill the last two at once."""
    small = replace(HARDWARE, cache_tokens=32_768, most_tokens=32_000)
    fleet = Fleet(System(2, 2, has_tenants=True), small)
    fleet.replay([TracedRequest(n / 2, 30_000, 100, tenant="big") for n in range(16)], lambda *_: None)
    engines = [each for role in fleet.engines.values() for each in role]
    assert [each.computed_tokens >= 30_000 for each in engines] == [True, True, True, False]


@pytest.mark.long_simulation
def test_one_tenants_huge_prompts_hardly_delay_another():
    quiet = [TracedRequest(2 + n, 1000, 50, tenant="quiet") for n in range(50)]
    small = replace(HARDWARE, cache_tokens=131_072, most_tokens=131_000)
    both = sorted(quiet + [TracedRequest(n, 120_000, 200, tenant="big") for n in range(30)], key=lambda each: each.at)
    system = System(2, 2, has_tenants=True)
    beside = [it.ttft for it, each in zip(simulate(system, both, small).served, both, strict=True) if each in quiet]
    assert sorted(beside)[44] < 2 * median(each.ttft for each in simulate(system, quiet, small).served)

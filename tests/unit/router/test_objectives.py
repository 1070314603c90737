"""Placing requests by the objectives: single choices, whole simulated traces, and the router's own wiring."""

import asyncio
import json
import statistics

import msgspec
import pytest

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import System, simulate
from kvpush_capacity.traces.requests import TracedRequest
from kvpush_capacity.traces.synthetic import Workload, synthetic_trace
from kvpush_connector.contract import Layout, Role
from kvpush_connector.load_report import LoadReport, Stream, Totals
from kvpush_lab.goodput import summarise
from kvpush_lab.hardware.profiles import PACED
from kvpush_lab.traces.cuts import fitted
from kvpush_router.errors import Unservable
from kvpush_router.fleet.intent import Intent
from kvpush_router.scheduling.placement import Busy, Late, Reason, Split
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.settings import FallbackPolicy, Roles
from tests.support.fleets import MadeUpFleet, endpoint, fleet_of

AIMS = {"ttft_seconds": 2, "tpot_seconds": 0.04}
PACE = {"step_seconds": 0.03, "seconds_per_token": 0.00015}
IDLE, SWAMPED = LoadReport(**PACE), LoadReport(**PACE, prompt_tokens=50_000)
NO_SLACK = LoadReport(**PACE, streams=10, some_streams=(Stream(10, 0.4),))
MUCH_SLACK = LoadReport(**PACE, streams=10, some_streams=(Stream(300, 9.6),))
CROWDED = LoadReport(**PACE, streams=60, some_streams=(Stream(10, 0.4),))


def fleet_with(prefills, decodes, **settings):
    fleet = fleet_of(len(prefills), len(decodes), **AIMS | settings)
    for each, report in zip(fleet.endpoints.values(), [*prefills, *decodes], strict=True):
        fleet.scheduler.learn_load(each, report, 0, 0)
    return fleet


def place(fleet, now=0, arrived_at=None, tokens=2000):
    request = fleet.placer.begin(RequestFacts(tokens), now if arrived_at is None else arrived_at)
    placement = fleet.placer.place(request, fleet.snapshot, now)
    fleet.placer.reserve(request, placement, now)
    return placement


def test_with_room_in_both_roles_a_request_is_split():
    assert isinstance(place(fleet_with([IDLE], [IDLE])), Split)


@pytest.mark.parametrize("policy", FallbackPolicy)
@pytest.mark.parametrize(
    ("prefills", "decodes", "name", "reason"),
    [
        ([SWAMPED], [NO_SLACK, IDLE], "d1", Reason.PREFILL_BUSY),
        ([SWAMPED], [NO_SLACK, MUCH_SLACK], "d1", Reason.PREFILL_BUSY),
        ([IDLE], [CROWDED], "p0", Reason.DECODE_BUSY),
    ],
)
def test_the_role_that_has_room_takes_the_whole_request(prefills, decodes, name, reason, policy):
    placement = place(fleet_with(prefills, decodes, fallback_policy=policy))
    assert (placement.endpoint.name, placement.reason, placement.is_late) == (name, reason, False)
    assert not reason.is_fallback


def test_the_policy_fail_still_refuses_a_request_that_has_no_pair():
    with pytest.raises(Unservable):
        place(fleet_with([], [IDLE], fallback_policy=FallbackPolicy.FAIL))


def test_under_the_policy_fail_a_fleet_that_wakes_does_not_serve_on_its_first_engine():
    fleet = fleet_with([], [IDLE], fallback_policy=FallbackPolicy.FAIL)
    fleet.snapshot.intent = Intent(is_asleep=True)
    with pytest.raises(Busy):
        place(fleet)


def test_a_request_with_no_pair_is_a_fallback_wherever_it_is_put():
    placement = place(fleet_with([], [SWAMPED, IDLE, SWAMPED, SWAMPED]), tokens=20_000)
    assert (placement.endpoint.name, placement.reason) == ("d1", Reason.NO_PAIR)


def test_no_stream_starts_on_the_only_prefill_endpoint_while_prompts_keep_coming():
    fleet = fleet_with([IDLE], [CROWDED])
    for second in range(1, 6):
        report = LoadReport(**PACE, totals=Totals(prompt_tokens=6000 * second, prompt_seconds=0.9 * second))
        fleet.scheduler.learn_load(fleet.endpoints["p0"], report, second, second)
    with pytest.raises(Busy):
        place(fleet, now=5)


def test_a_request_waits_rather_than_spoil_running_streams_is_then_late_and_does_not_starve():
    fleet = fleet_with([SWAMPED], [NO_SLACK])
    for waited, waits_as in ((0, Busy), (1.9, Late)):
        with pytest.raises(Busy) as raised:
            place(fleet, arrived_at=-waited)
        assert raised.type is waits_as
    assert place(fleet, arrived_at=-3).is_late


def test_engines_that_make_no_reports_are_routed_as_without_objectives():
    assert isinstance(place(fleet_of(1, 1, **AIMS)), Split)


def test_an_objective_that_no_engine_can_meet_stops_no_request():
    trace, impossible = fitted(synthetic_trace(Workload.CODE, 30), 1), Objectives(0.001, 0.001)
    fixed, ours = (
        summarise(simulate(System(1, 1, aims), trace, PACED).served, 1, impossible) for aims in (None, impossible)
    )
    assert not ours.failed and ours.slowest_ttft_ms < 2 * fixed.slowest_ttft_ms


def met(system, trace, seed=1):
    return summarise(simulate(system, trace, PACED, seed=seed).served, 1, Objectives()).met


@pytest.mark.parametrize(("workload", "prefills", "rate"), [(Workload.CODE, 1, 4), (Workload.CHAT, 3, 5)])
def test_a_split_that_is_wrong_for_the_load_is_made_good(workload, prefills, rate):
    trace, fixed = fitted(synthetic_trace(workload, 100), rate), System(prefills, 4 - prefills, roles=Roles.FIXED)
    assert met(System(prefills, 4 - prefills, Objectives()), trace) > 1.5 * met(fixed, trace)


@pytest.mark.long_simulation
def test_eight_routers_do_nearly_as_well_as_one():
    trace = fitted(synthetic_trace(Workload.CODE, 150), 5)
    eight, one = (
        sum(met(System(2, 2, Objectives(), routers), trace, seed) for seed in (1, 2, 3)) for routers in (8, 1)
    )
    assert eight > 0.85 * one


@pytest.mark.long_simulation
def test_under_lasting_overload_many_meet_the_objectives_and_a_long_prompt_does_not_starve():
    trace = [TracedRequest(n / 10, 3900 if n % 50 == 49 else 1000, 20) for n in range(600)]
    runs = [simulate(System(1, 1, Objectives()), trace, PACED, seed=seed).served for seed in (1, 2, 3)]
    for summary in (summarise(served, 60, Objectives()) for served in runs):
        assert summary.goodput > 2.5 and not summary.failed  # a fixed split meets them for the first few requests alone
    assert statistics.fmean(served[49].ttft for served in runs) < 30  # and so well before the load ends


async def test_a_late_request_waits_and_is_served_when_a_report_shows_room(rig):
    await rig.start(identity={"load": SWAMPED}, ttft_seconds=0.5)
    late = asyncio.create_task(rig.ask(prompt="long " * 4000))
    await rig.until(lambda: rig.router.scheduler.queue)
    rig.decode[0].report(load=LoadReport(**PACE, prompt_tokens=1))
    response = await late
    assert response.headers["X-KVPush-Served"] == "local; reason=prefill_busy"
    assert json.loads(response.content_bytes)["text"] == f"{Role.DECODE}-0"
    assert rig.metric("late_requests_total") == rig.metric("unsplit_requests_total", reason="prefill_busy") == 1
    await rig.until_idle()
    assert not any(each.late_requests for each in rig.router.fleet.usable)


def test_with_no_time_to_queue_and_no_objective_for_the_first_token_requests_are_placed():
    fleet = fleet_with([IDLE], [IDLE], ttft_seconds=None, queue_seconds=0)
    assert all(place(fleet, now, tokens=300) for now in (0, 0.2, 0.4))


@pytest.mark.parametrize(("prompts", "counted"), [(1, 4096), (100, 200_000)])
def test_a_request_counts_as_a_whole_context_at_most_for_each_of_its_prompts(prompts, counted):
    engine = endpoint("d0", Role.DECODE)
    engine.identity = msgspec.structs.replace(engine.identity, layout=Layout(16, 2048, 4096, "bfloat16"))
    fleet = MadeUpFleet([engine], **AIMS)
    fleet.scheduler.learn_load(engine, IDLE, 0, 0)
    request = fleet.submit(RequestFacts(200_000, prompts=prompts)).request
    assert fleet.scheduler.demand.report(0).queued_tokens == fleet.placer.estimates.tokens_of(request.facts) == counted


def test_the_longest_context_counts_whichever_endpoint_reports_last_until_it_has_gone():
    long, short = (endpoint(name, Role.DECODE) for name in ("d0", "d1"))
    for each, tokens in ((long, 8192), (short, 4096)):
        each.identity = msgspec.structs.replace(each.identity, layout=Layout(16, 2048, tokens, "bfloat16"))
    fleet, counted = MadeUpFleet([long, short], **AIMS), []
    for each, now in ((long, 0), (short, 1), (short, 60)):
        fleet.scheduler.learn_load(each, IDLE, now, now)
        counted.append(fleet.placer.estimates.tokens_of(RequestFacts(200_000)))
    assert counted == [8192, 8192, 4096]

"""The fair queue, and what it lets through to the engines."""

import asyncio
import itertools
import random
import statistics
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import msgspec
import pytest

from kvpush_capacity.simulator.fleet import System, simulate
from kvpush_capacity.traces.synthetic import Workload, synthetic_trace
from kvpush_connector.load_report import LoadReport, Stream
from kvpush_lab.hardware.profiles import PACED
from kvpush_lab.traces.cuts import fitted
from kvpush_router.budget import MOST_WAITING, Budget, Lease
from kvpush_router.errors import Overloaded
from kvpush_router.scheduling.fair_share import BURST_TOKENS, DEBT_TOKENS, FairShare
from kvpush_router.scheduling.filters import Filters
from kvpush_router.scheduling.latency_model import LatencyModel
from kvpush_router.scheduling.placement import Busy, Reason, Unsplit, WaitsApart
from kvpush_router.scheduling.queue import Line, Queue, Waiter
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.score import Choice
from kvpush_router.settings import Settings
from tests.support.fleets import fleet_of


class ServedQueue:
    """A queue, with a server that takes whichever request is woken."""

    def __init__(self, weights, max_requests=1000, max_bytes=10**9):
        self.shares, self.woken = FairShare(weights), None
        self.queue = Queue(max_requests, max_bytes, self.shares)

    def add(self, tenant, priority=0, size=1):
        waiter = Waiter(lambda: setattr(self, "woken", waiter), tenant, priority, size)
        self.queue.join(waiter)
        return waiter

    def serve(self, prompt_tokens, answer_tokens):
        self.queue.wake_first()
        waiter, tenant = self.woken, self.woken.tenant
        charged = self.shares.charge(tenant, prompt_tokens[tenant])
        self.queue.leave(waiter)
        self.shares.correct(tenant, charged, prompt_tokens[tenant], answer_tokens[tenant])
        return waiter


@pytest.mark.parametrize("seed", range(5))
def test_greedy_tenants_get_tokens_by_weight_whatever_their_sizes_and_priorities(seed):
    chance, weights = random.Random(seed), {"a": 3, "b": 1, "c": 2}
    line, served = ServedQueue(weights), Counter()
    prompts, answers = ({name: chance.randint(1, most) for name in weights} for most in (4000, 1000))
    priorities = {name: chance.randint(-99, 99) for name in weights}
    for name in [*weights] * 5:
        line.add(name, priorities[name])
    for _ in range(3000):
        name = line.serve(prompts, answers).tenant
        served[name] += prompts[name] + answers[name]
        line.add(name, priorities[name])
    assert {name: 6 * served[name] / served.total() for name in weights} == pytest.approx(weights, rel=0.03)


def test_a_tenant_that_was_idle_gets_a_short_burst_and_the_one_that_was_alone_owes_nothing():
    line, sizes = ServedQueue({}), ({"busy": 1000, "idle": 1000}, {"busy": 0, "idle": 0})
    line.add("idle")
    for _ in range(500):
        line.add("busy")
        line.serve(*sizes)
    assert line.shares.is_owed("idle") and not line.shares.is_owed("busy")
    for name in ["idle", "busy"] * 100:
        line.add(name)
    runs = [len(list(run)) for _, run in itertools.groupby(line.serve(*sizes).tenant for _ in range(150))]
    assert runs[0] == pytest.approx(BURST_TOKENS / 1000, abs=2) and max(runs[1:]) <= 2


@pytest.mark.parametrize("limit", ["max_requests", "max_bytes"])
def test_a_full_queue_sheds_the_least_urgent_requests_of_the_tenant_that_is_over_its_share(limit):
    line = ServedQueue({"heavy": 3}, **{limit: 8})
    urgent, *greedy = [line.add("greedy", priority) for priority in (-1, *[0] * 9)]
    assert [each.is_shed for each in greedy] == [False] * 7 + [True] * 2
    heavy = [line.add("heavy") for _ in range(20)]
    assert line.queue.counts() == {"greedy": 2, "heavy": 6}
    assert not any(each.is_shed for each in (urgent, greedy[0], *heavy[:6]))
    assert not line.add("quiet").is_shed and len(line.queue) == 8


PACE = {"step_seconds": 0.03, "seconds_per_token": 0.00015}
IDLE, BUSY, SWAMPED = (LoadReport(**PACE, prompt_tokens=tokens) for tokens in (0, 8000, 50_000))
OBJECTIVES = {"ttft_seconds": 2, "tpot_seconds": 0.04}


def fleet_with(*prefills, **settings):
    """Decode's streams have no slack, so with objectives it takes no prompt."""
    fleet = fleet_of(len(prefills), 1, tenant_keys_folder=Path("keys"), **settings)
    decode = LoadReport(**PACE, streams=10, some_streams=(Stream(10, 0.4),))
    for endpoint, report in zip(fleet.endpoints.values(), [*prefills, decode], strict=True):
        fleet.scheduler.learn_load(endpoint, report, 0, 0)
    for _ in range(BURST_TOKENS // 1000):
        fleet.scheduler.fair_share.charge("greedy", 2000)
    return fleet


def facts_of(tenant, tokens=2000):
    return RequestFacts(tokens, tenant=tenant)


def must_wait(fleet, facts):
    return fleet.submit(facts).next(fleet.snapshot, 0) is None


@pytest.mark.parametrize("aims", [{}, OBJECTIVES], ids=["no objectives", "objectives"])
def test_with_a_backlog_from_any_router_a_greedy_tenant_waits_and_a_quiet_one_goes_to_the_shortest(aims):
    fleet = fleet_with(SWAMPED, BUSY, **aims)
    with pytest.raises(Busy):
        fleet.place(facts_of("greedy"))
    assert {fleet.place(facts_of("quiet")).pair.prefill.name for _ in range(10)} == {"p1"}


def test_what_is_idle_is_lent_to_a_greedy_tenant():
    fleet = fleet_with(SWAMPED, IDLE)
    assert {fleet.place(facts_of("greedy")).pair.prefill.name for _ in range(10)} == {"p1"}


@pytest.mark.parametrize("aims", [{}, OBJECTIVES], ids=["no objectives", "objectives"])
def test_no_kind_of_request_overtakes_a_tenant_that_has_had_less(aims):
    fleet = fleet_with(IDLE, min_remote_prefill_tokens=256, **aims)
    fleet.scheduler.queue.join(Waiter(lambda: None, "quiet", 0, 1))
    assert all(must_wait(fleet, facts_of("greedy", tokens)) for tokens in (10, 2000))


@pytest.mark.parametrize("aims", [{}, OBJECTIVES], ids=["no objectives", "objectives"])
def test_no_kind_of_request_overtakes_a_more_urgent_one_of_its_own_tenant(aims):
    fleet = fleet_with(IDLE, min_remote_prefill_tokens=256, **aims)
    assert not must_wait(fleet, facts_of("greedy"))
    fleet.scheduler.queue.join(Waiter(lambda: None, "greedy", -5, 1))
    assert all(must_wait(fleet, facts_of("greedy", tokens)) for tokens in (10, 2000))


def test_a_request_that_is_pinned_to_a_full_engine_holds_up_nobody():
    fleet = fleet_with(IDLE)
    fleet.scheduler.queue.join(Waiter(lambda: None, "quiet", 0, 1, line=Line.APART))
    assert not any(must_wait(fleet, facts_of(tenant)) for tenant in ("greedy", "quiet"))


def test_a_charge_that_passes_the_turn_on_wakes_the_next_tenant():
    fleet, woken = fleet_with(IDLE, **OBJECTIVES), []
    for tenant in "ab":
        fleet.scheduler.queue.join(Waiter(lambda tenant=tenant: woken.append(tenant), tenant, 0, 1))
    assert not must_wait(fleet, facts_of("a")) and woken[-1] == "b"


def test_long_answers_on_idle_engines_leave_little_debt():
    shares = FairShare({})
    for charged in [shares.charge("alone", 10) for _ in range(64)]:
        shares.correct("alone", charged, 10, 8000)
    served = 0
    while shares.standing("newcomer") < shares.standing("alone"):
        served += shares.charge("newcomer", 1000)
    assert served < 2 * DEBT_TOKENS


async def test_one_tenants_large_bodies_leave_memory_for_anothers():
    budget = Budget(1000)
    greedy = [asyncio.create_task(Lease(budget, "greedy").reserve(100, 60)) for _ in range(MOST_WAITING + 6)]
    with pytest.raises(Overloaded):
        await greedy[-1]
    await Lease(budget, "quiet").reserve(200, 1)
    assert budget.used == 700 and not Lease(budget, "greedy").try_grow(200) and Lease(budget, "quiet").try_grow(200)
    for task in greedy:
        task.cancel()


@pytest.mark.parametrize("workload", Workload)
@pytest.mark.long_simulation
def test_in_simulation_a_flood_hardly_delays_a_quiet_tenant_and_the_engines_stay_busy(workload):
    def trace(tenant, per_second, seed):
        return [
            replace(each, tenant=tenant)
            for each in fitted(synthetic_trace(workload, int(25 * per_second), seed), per_second)
        ]

    quiet = trace("quiet", 0.6, 1)
    both = sorted(quiet + trace("greedy", 24, 2), key=lambda each: each.at)
    shared, unshared = (simulate(System(2, 2, has_tenants=each), both, PACED).served for each in (True, False))

    def quiet_median(served):
        return statistics.median(it.ttft for each, it in zip(both, served, strict=True) if each.tenant == "quiet")

    def last_start(served):
        return max(each.at + it.ttft for each, it in zip(both, served, strict=True))

    alone = statistics.median(each.ttft for each in simulate(System(2, 2, has_tenants=True), quiet, PACED).served)
    assert quiet_median(shared) < 3 * alone < quiet_median(unshared) / 3
    assert last_start(shared) < last_start(unshared) / 0.95


async def test_both_legs_of_a_tenant_that_is_owed_service_go_first(rig, tmp_path):
    (tmp_path / "a").write_text("a")
    await rig.start(tenant_keys_folder=tmp_path, identity={"load": LoadReport(), "keeps_journals": True})
    rig.decode[0].usage = {"prompt_tokens": BURST_TOKENS + 1}
    for _ in range(2):
        await rig.ask(headers={"X-Api-Key": "a"}, prompt="word " * BURST_TOKENS)
    for engine in (*rig.prefill, *rig.decode):
        assert [seen.transfer.get("goes_first") for seen in engine.seen] == [True, None]


def test_the_newest_request_goes_first_only_while_clients_are_leaving():
    line, sizes = ServedQueue({}), ({"": 1}, {"": 1})
    waiters, clock = [line.add("") for _ in range(5)], itertools.count()
    for has_left, expected in ((False, 0), (True, -1), (False, 1)):
        for _ in range(100):
            line.queue.note_wait_ended(has_left, next(clock))
        assert line.serve(*sizes) is waiters[expected]


@pytest.mark.parametrize("has_left", [False, True])
def test_clients_that_leave_just_after_their_wait_count_as_leaving(has_left):
    fleet, woken = fleet_of(1, 1), []
    with patch.object(fleet.placer, "place", side_effect=Busy):
        handles = [fleet.submit(RequestFacts(100), partial(woken.append, number)) for number in range(20)]
        assert not any(each.next(fleet.snapshot, 0) for each in handles)
    for handle in handles[:10]:
        assert handle.next(fleet.snapshot, 1)
        handle.close(1, has_left)
    assert woken[-1] == (19 if has_left else 10)


EMPTY_CACHE, NEARLY_FULL_CACHE = {}, {"streams": 50, "held_tokens": 150_000}


def fleet_holding(*loads):
    """One prefill and one decode endpoint, whose caches have room for 160,000 tokens."""
    fleet = fleet_of(1, 1)
    for each, load in zip(fleet.endpoints.values(), loads, strict=True):
        each.identity = msgspec.structs.replace(each.identity, kv_cache_tokens=160_000)
        fleet.placer.estimates.learn(each, LoadReport(step_seconds=0.02, seconds_per_token=1e-4, **load), 0, 0)
    return fleet


@pytest.mark.parametrize(("tenant", "is_owed", "waits"), [("", False, False), ("a", True, False), ("a", False, True)])
def test_the_last_of_a_cache_is_kept_for_tenants_that_are_owed_service(tenant, is_owed, waits):
    fleet = fleet_holding(NEARLY_FULL_CACHE, NEARLY_FULL_CACHE)
    request = replace(fleet.placer.begin(RequestFacts(2000, tenant=tenant)), is_owed=is_owed)
    with pytest.raises(Busy) if waits else nullcontext():
        fleet.placer.place(request, fleet.snapshot, 0)


@pytest.mark.parametrize(("tokens", "keeps_turn"), [(2000, True), (140_000, False)])
def test_a_tenant_keeps_its_turn_while_its_room_is_about_to_come(tokens, keeps_turn):
    """Otherwise all of an overload's requests would wait apart, where weights count for nothing."""
    fleet = fleet_holding(EMPTY_CACHE, NEARLY_FULL_CACHE)
    request = fleet.placer.begin(RequestFacts(tokens, tenant="a"))
    choice = Choice(
        request, None, fleet.snapshot, LatencyModel(fleet.placer.estimates, request, fleet.snapshot, 0, True)
    )
    choice.seen.extend(choice.model.predict(Unsplit(each, Reason.NO_GAIN)) for each in fleet.endpoints.values())
    with pytest.raises(Busy) as raised:
        Filters(Settings()).check_room(choice, choice.seen[1])
    assert isinstance(raised.value, WaitsApart) != keeps_turn

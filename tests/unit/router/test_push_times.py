"""What a router does about the push times in prefill's answers, before any new plan."""

import itertools
from collections import Counter

import pytest
from aiohttp import web

from kvpush_common.plan import PairState, PlannedPair, plan_of
from kvpush_connector.transfer_params import PushTime
from kvpush_router.fleet.probe_schedule import SURPRISING_SECONDS, Urgency, next_probe
from kvpush_router.fleet.push_times import ASIDE_SECONDS, MOST_PROBES_IN_A_ROW, PushTimes
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.load import Load
from kvpush_router.scheduling.prefixes import hash_prefix
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import fleet_of

PAIRS = list(itertools.product(["p0", "p1"], ["d0", "d1"]))


class Links:
    """Two engines of each role, whose pairs have each pushed 512 tokens, by default in 70 ms."""

    def __init__(self, policy="Latency", seconds=0.07, **planned):
        self.fleet, self.times, self.numbers = fleet_of(2, 2), PushTimes(), itertools.count(1)
        plan = plan_of({pair: planned.get("".join(pair), PlannedPair(0.5)) for pair in PAIRS}, policy=policy)
        self.fleet.snapshot = Snapshot(list(self.fleet.endpoints.values()), plan, settled=True, now=0)
        self.pairs = {pair.prefill.name + pair.decode.name: pair for pair in self.fleet.snapshot.pairs()}
        for name, pair in self.pairs.items():
            pair.health.record_passed_probe(0)
            self.push(name, seconds * pair.cost)

    def push(self, name, seconds, tokens=512, number=None, now=0):
        push = PushTime(name[2:], tokens, seconds, next(self.numbers) if number is None else number)
        return bool(self.times.learn(self.fleet.snapshot, self.fleet.endpoints[name[:2]], [push], now))

    def used(self):
        """By prompts that are placed by load, and by those that are placed by their hash."""
        facts = [RequestFacts(512, hash_prefix(b"%04d" % n * 500 * (n % 2))) for n in range(200)]
        return set(Counter(each.pair.prefill.name + each.pair.decode.name for each in map(self.fleet.place, facts)))

    def is_probed_at_once(self, name):
        return next_probe(self.pairs[name])[0] is Urgency.SURPRISING


@pytest.mark.parametrize("number", [None, 0], ids=["ended", "still running"])
def test_one_very_slow_push_makes_it_step_aside_and_probe_and_one_good_push_brings_it_back(number):
    links = Links()
    assert links.push("p0d0", 0.7, number=number)
    assert (links.used(), links.is_probed_at_once("p0d0")) == ({"p0d1", "p1d0", "p1d1"}, True)
    links.push("p0d0", 0.1)
    assert (len(links.used()), links.is_probed_at_once("p0d0")) == (4, False)


def test_a_push_that_is_listed_again_or_has_just_begun_changes_nothing():
    links = Links()
    links.push("p0d0", 0.7)
    links.push("p0d0", 0.07, number=1)
    links.push("p0d0", 0.001, number=0)
    assert "p0d0" not in links.used()


def test_with_no_more_evidence_it_goes_back_by_itself():
    links = Links()
    links.push("p0d0", 0.7, now=-ASIDE_SECONDS)
    assert "p0d0" in links.used()


def test_long_prompts_and_planned_costs_are_no_surprise():
    links = Links(p0d0=PlannedPair(0.5, cost=4))
    assert not links.push("p0d0", 0.3)
    assert not links.push("p0d1", 4, tokens=30_000)


@pytest.mark.parametrize("usual", [0.00015, 0.001, 0.07])
def test_a_link_is_judged_by_its_ratio_to_the_others_at_any_speed(usual):
    links = Links(seconds=usual)
    assert not any(links.push("p0d1", 1.9 * usual) for _ in range(10))
    assert not links.push("p0d1", usual)
    assert links.push("p0d0", 3.1 * usual)
    links.push("p0d0", 2.5 * usual)
    assert "p0d0" not in links.used()


def test_a_running_push_is_allowed_the_time_that_prefill_takes_to_hear_of_its_end():
    links = Links(seconds=0.001)
    assert not links.push("p0d0", 0.01, number=0)
    assert links.push("p0d0", 0.05, number=0)


def test_among_many_pushes_an_outlier_costs_no_probe_and_a_slow_link_is_still_found():
    links = Links(seconds=0.001)
    for name in [*links.pairs] * 100:
        links.push(name, 0.001)
    assert not links.push("p0d1", 0.1) and not links.is_probed_at_once("p0d1")
    links.push("p0d1", 0.001)
    assert [links.push("p0d0", 0.0031) for _ in range(2)] == [False, True]


def test_probes_in_a_row_are_spread_over_the_operators_scrapes():
    links, due = Links(seconds=0.001), []
    for _ in range(2):
        links.push("p0d0", 0.01)
        due.append(next_probe(links.pairs["p0d0"]))
    assert due == [(Urgency.SURPRISING, 0), (Urgency.SURPRISING, SURPRISING_SECONDS)]


@pytest.mark.parametrize(
    ("planned_streams", "other_streams", "other_cost", "chosen"),
    [
        (4, 0, 1, "d0"),
        (5, 0, 1, "d1"),
        (220, 200, 1, "d0"),
        (270, 200, 1, "d1"),
        (270, 200, 3, "d0"),
        (270, 20, 3, "d1"),
    ],
)
def test_the_plan_is_left_by_the_ratio_of_the_loads(planned_streams, other_streams, other_cost, chosen):
    fleet = fleet_of(1, 2, {("p0", "d0"): PlannedPair(1), ("p0", "d1"): PlannedPair(0, cost=other_cost)})
    for name in ["d0"] * planned_streams + ["d1"] * other_streams:
        Load(fleet.endpoints[name], 0)
    assert fleet.place(2000).pair.decode.name == chosen


def test_when_every_push_slows_it_soon_blames_none():
    links = Links()
    for name in [*links.pairs] * 2:
        links.push(name, 0.6)
    assert len(links.used()) == 4


def test_new_pods_are_not_held_to_the_pushes_of_those_they_replaced():
    old, new = Links(), Links()
    new.times = old.times
    for name in [*new.pairs] * 2:
        new.push(name, 0.6)
    assert not any(pair.health.slow_until for pair in new.pairs.values())


def test_a_slow_pair_is_still_used_when_it_is_the_only_way():
    links = Links(p0d1=PlannedPair(0, PairState.QUARANTINED), p1d1=PlannedPair(0, PairState.QUARANTINED))
    assert links.push("p0d0", 0.7)
    assert links.used() == {"p0d0", "p1d0"}


@pytest.mark.parametrize("policy", ["Uniform", "Topology"])
def test_other_policies_ignore_push_times(policy):
    assert not Links(policy).push("p0d0", 0.7)


def test_a_good_probe_of_a_slow_link_brings_the_next_at_once_but_not_for_ever():
    links, at_once = Links(p0d0=PlannedPair(0, PairState.SLOW, cost=10)), []
    assert not links.is_probed_at_once("p0d0")
    for _ in range(MOST_PROBES_IN_A_ROW + 1):
        links.push("p0d0", 0.11)
        at_once.append(links.is_probed_at_once("p0d0"))
    assert at_once == [True] * MOST_PROBES_IN_A_ROW + [False]


async def test_the_times_come_with_prefills_answer(rig):
    await rig.start(decode=2)
    prefill = rig.prefill[0]

    async def with_times(request, seen):
        await prefill.answer(request, seen)
        pushes = [["decode-1", 512, 0.07, 1], ["decode-0", 512, 0.7, 2], ["unknown", 512, 9, 3]]
        return web.json_response({"kv_transfer_params": {"do_remote_prefill": True, "pushes": pushes}})

    prefill.script = with_times
    await rig.ask()
    await rig.until(lambda: rig.metric("slow_pushes_total", decode="decode-0") == 1)
    assert {(await rig.ask()).headers["X-KVPush-Engine"] for _ in range(10)} == {"decode-1"}

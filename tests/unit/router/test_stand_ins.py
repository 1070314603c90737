"""Decode endpoints that do prefill's job: who pushes to whom, when they are used, and how their pairs are probed."""

import math
import random

import msgspec
import pytest

from kvpush_connector.contract import Connector, Identity, Role, Topology
from kvpush_connector.load_report import LoadReport
from kvpush_connector.transfer_params import PushTime
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.probe_schedule import IDLE_SECONDS, Urgency, next_probe
from kvpush_router.fleet.push_times import PushTimes
from kvpush_router.fleet.stand_ins import RECEIVERS, build_stand_in_pairs
from kvpush_router.scheduling.demand import MeteredDemand
from kvpush_router.scheduling.outcome import EndpointFailed, Trouble
from kvpush_router.scheduling.placement import Split
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import MadeUpFleet, endpoint
from tests.unit.router.test_objectives import AIMS, IDLE, NO_SLACK, PACE, SWAMPED, place


def decode(name, key="", zone=None, can_stand_in=True, group=None):
    more = {"topology": Topology(zone=zone), "can_stand_in": can_stand_in, "group": group, "answer_flags": "same"}
    identity = Identity(f"{name}.1", Role.DECODE, Connector.KV_PUSH, "", 1, 1, key, 32_768, **more)
    return Endpoint(f"http://{name}", Role.DECODE, Connector.KV_PUSH, identity)


def links(endpoints):
    return [
        (pair.prefill.name, pair.decode.name) for row in build_stand_in_pairs(endpoints, 0).values() for pair in row
    ]


def fleet_with(*reports):
    fleet = MadeUpFleet([endpoint("p0", Role.PREFILL), decode("d0"), decode("d1")], **AIMS)
    report(fleet, *reports, now=0)
    return fleet


def report(fleet, *reports, now):
    for each, load in zip(fleet.endpoints.values(), reports, strict=True):
        fleet.scheduler.learn_load(each, load, now, now)


def names(placement):
    return [each.name for each in placement.endpoints]


def test_no_two_push_to_each_other_whatever_each_router_sees_and_the_peers_stay_few():
    chance, everyone = random.Random(1), [decode(f"d{n}") for n in range(40)]
    seen = {link for _ in range(100) for link in links(chance.sample(everyone, 38))}
    assert all(int(source[1:]) > int(target[1:]) for source, target in seen)
    assert max(sum(each.name in link for link in seen) for each in everyone) <= 5 * RECEIVERS


def test_scaling_up_changes_no_pair():
    everyone = [decode(f"d{n}") for n in range(14)]
    assert set(links(everyone[:9])) < set(links(everyone))


def test_an_engine_that_drops_out_changes_only_its_own_pairs():
    everyone = [decode(f"d{n}") for n in range(14)]
    assert links(everyone[1:]) == [link for link in links(everyone) if "d0" not in link]


def test_engines_of_two_pods_and_engines_with_no_ordinals_take_turns_too():
    assert links([decode(f"d-{n}") for n in (0, 2, 4)]) == [("d-2", "d-0")]
    assert links([decode(name) for name in "abc"]) == [("b", "a")]


def test_a_stand_in_stays_within_its_revision_and_zone_and_an_earlier_release_only_receives():
    assert not links([decode("d0", key="old"), decode("d1", key="new")])
    assert not links([decode("d0", zone="a"), decode("d1", zone="b")])
    assert not links([decode("d0"), decode("d1", can_stand_in=False)])
    assert links([decode("d0", can_stand_in=False), decode("d1")]) == [("d1", "d0")]


def test_a_data_parallel_engine_pushes_evenly_to_another_and_never_to_itself():
    first, second = ([decode(f"d{n}-dp{rank}", group=f"d{n}") for rank in range(8)] for n in range(2))
    assert not links(first)
    assert sorted(target for _, target in links(first + second)) == sorted([each.name for each in first] * RECEIVERS)


def test_it_computes_the_prompt_only_while_prefill_is_swamped():
    assert {names(place(fleet_with(IDLE, IDLE, IDLE), tokens=500 + n))[0] for n in range(20)} == {"p0"}
    assert names(place(fleet_with(SWAMPED, NO_SLACK, IDLE))) == ["d1", "d0"]


def test_it_is_not_given_a_prompt_that_its_cache_has_no_room_for():
    nearly_full = LoadReport(**PACE, coming_streams=1, held_tokens=31_000)
    assert names(place(fleet_with(SWAMPED, IDLE, nearly_full))) == ["d0"]


@pytest.mark.parametrize(
    ("push_seconds", "engines"), [(None, 1), (3.0, 1), (0.04, 2)], ids=["failed", "slow", "outlier"]
)
def test_with_a_bad_link_it_gets_no_prompt_to_push_unless_that_costs_little(push_seconds, engines):
    fleet = fleet_with(SWAMPED, NO_SLACK, msgspec.structs.replace(IDLE, push_seconds_per_token=0.01 / 2000))
    prefill, _, stand_in = fleet.endpoints.values()
    if push_seconds is None:
        fleet.snapshot.stand_ins[stand_in][0].health.backoff_until = 9
    else:
        times = PushTimes()
        times.learn(fleet.snapshot, prefill, [PushTime("d0", 2000, 0.01, 1)], 0)
        assert times.learn(fleet.snapshot, stand_in, [PushTime("d0", 2000, push_seconds, 1)], 0)
    assert len(names(place(fleet))) == engines


def test_a_receiver_does_not_seem_full_because_the_router_overestimates_prompts():
    fleet = fleet_with(SWAMPED, NO_SLACK, IDLE)
    fleet.placer.estimates.learn_tokens(50_000, 100_000, 0)
    fleet.endpoints["d0"].handoff_tokens = 16_000  # which would be half of its cache
    assert names(place(fleet)) == ["d1", "d0"]


def test_its_prompts_count_as_a_need_for_prefill():
    fleet = fleet_with(IDLE, IDLE, IDLE)
    demand = MeteredDemand(fleet.scheduler.demand, fleet.placer.begin(RequestFacts(700)), fleet.snapshot)
    demand.note_placed(Split(fleet.snapshot.stand_ins[fleet.endpoints["d1"]][0]))
    counted = fleet.scheduler.demand.report(0)
    assert (counted.moved_tokens, counted.decodes_own_tokens, counted.on_stand_ins) == (700, 0, 1)


def test_its_pair_is_probed_when_new_never_while_it_works_and_seldom_while_it_fails():
    ((pair,),) = build_stand_in_pairs([decode("d0"), decode("d1")], 0).values()
    assert next_probe(pair)[0] is Urgency.NEW
    pair.health.record_passed_probe(0)
    assert next_probe(pair)[1] == math.inf
    now, probes = 1, 0
    while now < 3600:
        pair.health.record_failure(now)
        now, probes = next_probe(pair)[1], probes + 1
    assert 30 < probes < 3600 / IDLE_SECONDS + 10


def test_its_loss_is_reported_as_prefills_and_its_receivers_as_decodes():
    fleet = fleet_with(IDLE, IDLE, IDLE)
    split = Split(fleet.snapshot.stand_ins[fleet.endpoints["d1"]][0])

    def reason(lost):
        request = fleet.placer.begin(RequestFacts(700))
        return fleet.placer.report(request, split, EndpointFailed(lost, Trouble.LOST, ""), 0)[0].reason

    assert [reason(split.pair.prefill), reason(split.pair.decode)] == ["prefill_unreachable", "decode_unreachable"]

"""The endpoints of one data-parallel engine: they are found at their own ports, loaded evenly, and lost together."""

import random
from collections import Counter

from kvpush_common.plan import PlannedPair, plan_of
from kvpush_connector.contract import Connector, Identity, Role
from kvpush_router.fleet.discovery import Membership
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling import blame
from kvpush_router.scheduling.load import is_ahead_of_siblings
from kvpush_router.scheduling.outcome import EndpointFailed, Trouble
from kvpush_router.scheduling.prefixes import Prefix
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import MadeUpFleet


def engine(name, role, size, **more):
    identities = (
        Identity(f"{name}-dp{n}.1", role, Connector.KV_PUSH, "", 1, 1, group=name, **more) for n in range(size)
    )
    return [Endpoint(f"http://{each.name}", role, Connector.KV_PUSH, each) for each in identities]


def test_each_port_of_a_pod_is_a_member():
    ports = [{"name": name, "port": 8000 + n} for n, name in enumerate(["http", "http-1", "metrics"])]
    pods = [{"addresses": ["10.0.0.1"], "conditions": {"ready": True}}]
    members = Membership().update(
        [{"metadata": {"labels": {"kvpush.io/role": "decode"}}, "ports": ports, "endpoints": pods}]
    )
    assert list(members) == ["http://10.0.0.1:8000", "http://10.0.0.1:8001"]


def test_popular_conversations_do_not_make_an_engine_uneven():
    decodes = engine("d", Role.DECODE, 16)
    fleet, chance, running, busiest = MadeUpFleet([*engine("p", Role.PREFILL, 8), *decodes]), random.Random(1), [], []
    for _ in range(3000):
        key = chance.choice([1, 1, 1, 2, 3, chance.randrange(10**6)])
        request = fleet.placer.begin(RequestFacts(1000, conversation(key)))
        running.append(fleet.placer.reserve(request, fleet.placer.place(request, fleet.snapshot, 0), 0))
        running[-1].end_prefill()
        if len(running) > 16 * 20:
            running.pop(chance.randrange(len(running))).release()
            busiest.append(max(each.requests for each in decodes))
    assert sum(busiest) / len(busiest) <= 1.15 * 20


def conversation(key):
    return Prefix(4000, (), key, key, 0)


def test_a_conversation_keeps_its_endpoint_while_the_engine_is_even():
    fleet = MadeUpFleet([*engine("p", Role.PREFILL, 2), *engine("d", Role.DECODE, 8)])
    assert len(Counter(fleet.place(RequestFacts(1000, conversation(7))).endpoint for _ in range(20))) == 1


def test_a_request_that_lost_an_endpoint_tries_none_of_its_siblings():
    fleet = MadeUpFleet([*engine("p", Role.PREFILL, 1), *engine("d", Role.DECODE, 8), *engine("e", Role.DECODE, 8)])
    for _ in range(20):
        request = fleet.placer.begin(RequestFacts(1000))
        first = fleet.placer.place(request, fleet.snapshot, 0)
        fleet.placer.report(request, first, EndpointFailed(first.endpoint, Trouble.LOST, ""), 0)
        assert fleet.placer.place(request, fleet.snapshot, 0).endpoint.engine != first.endpoint.engine


def test_unless_it_would_be_refused_and_then_the_engines_loss_counts_once():
    fleet = MadeUpFleet(engine("d", Role.DECODE, 8))
    request = fleet.placer.begin(RequestFacts(1000))
    for _ in range(3):
        placement = fleet.placer.place(request, fleet.snapshot, 0)
        fleet.placer.report(request, placement, EndpointFailed(placement.endpoint, Trouble.CRASHED, ""), 0)
    assert len(set(request.avoided)) == 3 and not blame.is_harmful(request)


def test_a_sibling_with_no_pair_does_not_make_all_the_others_look_busy():
    (prefill,), decodes = engine("p", Role.PREFILL, 1), engine("d", Role.DECODE, 8)
    weights = {(prefill.name, each.name): PlannedPair(float(each is not decodes[0])) for each in decodes}
    Snapshot([prefill, *decodes], plan_of(weights, version=1, policy="Latency"), True, 0)
    for each in decodes[1:]:
        each.requests = 20
    assert not any(map(is_ahead_of_siblings, decodes))


def test_with_no_plan_a_pipeline_still_gets_few_enough_peers():
    prefills = engine("p", Role.PREFILL, 16, pipeline_parallel_size=16)
    fleet = MadeUpFleet([*prefills, *engine("d", Role.DECODE, 16)])
    assert max(map(len, fleet.snapshot.pairs_to.values())) * 16 < 255 / 2

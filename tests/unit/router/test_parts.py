"""Which engines a request may reach during a rollout, and with an adapter."""

import msgspec
import pytest

from kvpush_common import labels
from kvpush_connector.adapter_report import Adapter
from kvpush_connector.contract import Role
from kvpush_router.fleet.discovery import intent_in
from kvpush_router.fleet.intent import Intent
from kvpush_router.fleet.snapshot import Snapshot
from kvpush_router.scheduling.placement import Split, WaitsApart
from kvpush_router.scheduling.prefixes import hash_prefix
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import MadeUpFleet, endpoint

NEW = ("http://p-new", "http://d-new")


def fleet_with(names=("p-old", "d-old", "p-new", "d-new"), adapters=None, **intent):
    """They all have one pairing key, so only the intent keeps them apart."""
    endpoints = [endpoint(name, Role.PREFILL if name[0] == "p" else Role.DECODE) for name in names]
    for each in endpoints:
        own = tuple((adapters or {}).get(each.name, ()))
        each.identity = msgspec.structs.replace(each.identity, adapters=own, moves_prefixes=True, can_stand_in=True)
    fleet = MadeUpFleet(endpoints)
    fleet.snapshot = Snapshot(endpoints, None, True, 0, Intent(**intent))
    return fleet


def canary(percent):
    return {"shares": dict.fromkeys(NEW, percent), "canary": "2-25", "canary_roles": frozenset(Role)}


def session(number):
    return RequestFacts(2000, hash_prefix(b"%d " % number * 2000, session=b"%d" % number))


def reached(fleet, facts):
    return {each.name for each in fleet.place(facts).endpoints}


def test_a_canary_gets_its_share_of_the_sessions_whole_and_every_router_chooses_alike():
    one, other = (
        [reached(fleet, session(n)) for n in range(2000)] for fleet in (fleet_with(**canary(25)) for _ in "ab")
    )
    assert one == other and {*map(frozenset, one)} == {frozenset({"p-old", "d-old"}), frozenset({"p-new", "d-new"})}
    assert sum("d-new" in each for each in one) == pytest.approx(500, abs=60)


def test_a_session_that_began_before_the_canary_stays_where_it_is_cached():
    fleet = fleet_with(**canary(99))
    for facts in map(session, range(20)):
        fleet.placer.caches.note_sent(fleet.endpoints["d-old"], facts.prefix.anchors().hashes, 0)
        assert reached(fleet, facts) == {"p-old", "d-old"}


def test_a_revision_with_no_share_serves_only_when_nothing_else_can():
    assert {name for n in range(50) for name in reached(fleet_with(**canary(0)), session(n))} == {"p-old", "d-old"}
    assert reached(fleet_with(("p-new", "d-new"), **canary(0)), session(1)) == {"p-new", "d-new"}


def test_no_kv_reaches_or_leaves_an_unverified_engine():
    fleet = fleet_with(("p-old", "d-old-0", "d-old-1", "p-new", "d-new"), unverified=frozenset(NEW))
    snapshot = fleet.snapshot
    pairs = [(each.prefill, each.decode) for each in (*snapshot.pairs(), *snapshot.stand_in_pairs())]
    moves = [(each, other) for each in snapshot.endpoints for other in snapshot.neighbours.borrowers_of(each)]
    assert pairs and moves and not any(each.url in NEW for both in pairs + moves for each in both)
    assert not isinstance(fleet_with(("p-new", "d-new"), unverified=frozenset(NEW)).place(2000), Split)


def test_the_labels_of_a_slice_mark_the_pods_of_their_revision_even_as_they_terminate():
    marks = {labels.ROLE: "decode", labels.SHARE_PREFIX + "bbb": "10", labels.UNVERIFIED_PREFIX + "bbb": "true"}
    pods = [
        {"addresses": [f"10.0.0.{n}"], "conditions": {"terminating": True}, "targetRef": {"name": f"a-b-decode-{it}-0"}}
        for n, it in enumerate(("aaa", "bbb"))
    ]
    intent = intent_in([{"metadata": {"labels": marks}, "ports": [{"name": "http", "port": 1}], "endpoints": pods}])
    assert (intent.shares, intent.unverified) == ({"http://10.0.0.1:1": 10}, {"http://10.0.0.1:1"})


OLD, REPLACED = [Adapter("sql", "a", "v1")], [Adapter("sql", "b", "v2"), Adapter("sql", "a", "v1", is_retired=True)]


@pytest.mark.parametrize(
    ("adapters", "version", "engines"),
    [
        ({"p0": OLD, "d1": OLD}, "v1", {"p0", "d1"}),
        ({"p0": REPLACED, "d0": REPLACED, "d1": OLD}, "v1", {"p0", "d0", "d1"}),
        ({"p0": REPLACED, "d0": REPLACED, "d1": REPLACED}, "v2", {"p0", "d0", "d1"}),
        ({"p0": REPLACED[1:], "d0": REPLACED[1:]}, "", {"p0", "d0", "d1"}),  # removed, so any engine says 404
    ],
)
def test_a_request_has_one_version_of_its_adapter_and_goes_only_where_that_is(adapters, version, engines):
    fleet = fleet_with(("p0", "d0", "d1"), adapters)
    requests = [fleet.submit(RequestFacts(2000, model="sql")).request for _ in range(30)]
    assert {each.name for it in requests for each in fleet.placer.place(it, fleet.snapshot, 0).endpoints} == engines
    assert {each.adapter_version for each in requests} == {version}


def test_a_resumed_stream_keeps_its_version_after_that_has_been_replaced():
    fleet = fleet_with(("d0", "d1", "d2"), {"d0": OLD, "d1": REPLACED, "d2": REPLACED[:1]})
    request = fleet.submit(RequestFacts(2000, model="sql")).request
    for each in fleet.snapshot.endpoints:
        each.identity = msgspec.structs.replace(each.identity, keeps_journals=True)
    request.adapter_version = "v1"
    fleet.placer.begin_resume(request, lost := fleet.endpoints["d0"], [lost])
    assert fleet.placer.place(request, fleet.snapshot, 0).endpoint.name == "d1" and request.adapter_version == "v1"


def test_a_request_waits_for_an_adapter_that_is_loading_and_others_pass_it():
    fleet = fleet_with(("p0", "d0"), {"d0": [Adapter("sql", "a")]})
    with pytest.raises(WaitsApart):
        fleet.place(RequestFacts(2000, model="sql"))
    assert reached(fleet, 2000) == {"p0", "d0"}

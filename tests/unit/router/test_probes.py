import asyncio
from collections import Counter

import pytest

from kvpush_common.plan import PairState, PlannedPair, plan_of
from kvpush_connector.contract import Connector
from kvpush_router.fleet import probe_schedule
from kvpush_router.scheduling.load import Load
from tests.support.fleets import fleet_of
from tests.support.scripted_engines import status


def sizes(engine):
    """Of each prompt that it was sent. A user's is the word Hello."""
    return [len(seen.body["prompt"]) for seen in engine.seen]


async def test_a_new_pair_gets_a_tiny_and_a_large_push_before_any_user(rig):
    await rig.start(probes_per_minute=60)
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"
    assert sizes(rig.prefill[0]) == sizes(rig.decode[0]) == [8, 512, len("Hello")]
    assert (rig.metric("probes_total", outcome="ok"), rig.metric("handoffs_total")) == (2, 1)


async def test_a_failed_pair_is_tried_again_only_by_probes(rig):
    await rig.start(decode=2, probes_per_minute=6000)
    broken = rig.decode[0]
    await rig.until(lambda: rig.metric("probes_total") == 4)
    broken.script = status(500)
    while not rig.metric("probes_total", outcome="decode_error"):
        assert (await rig.ask()).headers["X-KVPush-Engine"] == "decode-1"
    assert sizes(broken).count(len("Hello")) == 1
    broken.script = broken.answer
    async with asyncio.timeout(10):
        while (await rig.ask()).headers["X-KVPush-Engine"] != "decode-0":
            pass
    assert sizes(broken)[-3:] == [8, 512, len("Hello")]


async def test_an_engine_that_refuses_probes_is_used_all_the_same(rig):
    await rig.start(probes_per_minute=60)
    prefill = rig.prefill[0]

    async def only_text(request, seen):
        return await (prefill.answer if isinstance(seen.body["prompt"], str) else status(400))(request, seen)

    prefill.script = only_text
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"


async def test_suspect_pairs_are_measured_again_within_the_budget(rig, monkeypatch):
    monkeypatch.setattr(probe_schedule, "SUSPECT_SECONDS", 0)
    await rig.start(decode=2, probes_per_minute=0.001)
    pairs = {("prefill-0", "decode-0"): PlannedPair(0, PairState.SLOW), ("prefill-0", "decode-1"): PlannedPair(1)}
    rig.router.fleet.set_plan(plan_of(pairs))
    await rig.until(lambda: len(rig.decode[0].seen) == 2 * (1 + probe_schedule.BURST))
    for _ in range(20):
        await rig.ask()
    assert len(rig.decode[0].seen) == 2 * (1 + probe_schedule.BURST)
    assert sizes(rig.decode[1]).count(512) == 1


async def test_with_a_stock_connector_the_router_times_the_transfer(rig):
    await rig.start(connector=Connector.NIXL_PULL, probes_per_minute=60)
    await rig.until(lambda: rig.metric("transfer_tokens_total", kind="large") == 512)
    assert rig.metric("transfer_seconds_count", kind="first") == 1


@pytest.mark.parametrize(("queued_tokens", "chosen"), [(0, "d0"), (1000, "d0"), (10_000, "d1")])
def test_a_slower_link_is_taken_when_the_fast_peers_queue_costs_more(queued_tokens, chosen):
    fleet = fleet_of(1, 2, {("p0", "d0"): PlannedPair(1), ("p0", "d1"): PlannedPair(0, PairState.SLOW, 4)})
    Load(fleet.endpoints["d0"], queued_tokens)
    assert fleet.place(1000).pair.decode.name == chosen


@pytest.mark.parametrize(
    "stale",
    [
        {("gone", "d0"): PlannedPair(1)},
        {("p0", "gone"): PlannedPair(1), ("p0", "d0"): PlannedPair(0, PairState.QUARANTINED)},
    ],
)
def test_a_stale_plan_leaves_the_router_serving(stale):
    assert fleet_of(1, 1, stale).place(100).pair.decode.name == "d0"


def test_with_no_plan_a_large_fleets_fan_out_is_still_bounded():
    fleet = fleet_of(100, 100)
    peers = Counter(endpoint for pair in fleet.snapshot.pairs() for endpoint in (pair.prefill, pair.decode))
    assert len(peers) == len(fleet.endpoints)
    assert max(peers.values()) <= 20

"""Quotas, on one router's ledger and over real routers."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack

import pytest

from kvpush_connector.internal_key import InternalKey
from kvpush_router.fleet.discovery import routers_in
from kvpush_router.request import peer_routers
from kvpush_router.scheduling.fair_share import FairShare
from kvpush_router.scheduling.quota import Amount, Claim, QuotaLedger
from kvpush_router.settings import Quota
from tests.support.scripted_engines import hang, status
from tests.unit.router.conftest import Rig

KEY = {"X-Api-Key": "a"}


def take(ledger, tokens, now):
    if ledger.try_claim(claim := Claim("a", Amount(tokens, 1)), now):
        ledger.confirm(claim)
        return claim
    return None


@pytest.mark.parametrize(("guess", "used"), [(100, 100), (100, 20), (100, 9000)], ids=["right", "high", "far too low"])
def test_a_flood_gets_its_quota_however_wrong_the_guess_at_each_answer(guess, used):
    ledger, chance, total = QuotaLedger({"a": Quota(20_000)}), random.Random(1), 0
    for now in (tick / 5 + chance.random() / 9 for tick in range(5 * 595)):
        if claim := take(ledger, guess, now):
            ledger.close(claim)
            ledger.settle(claim, used, now)
            total += used
    assert total == pytest.approx(min(10 * 20_000, 5 * 595 * used), rel=0.05)


@pytest.mark.parametrize(("sequences", "mean"), [(1, 500), (8, 500), (1, 4000)])
def test_a_flood_gets_its_quota_with_answers_of_any_length_that_take_their_time(sequences, mean):
    ledger, share, chance = QuotaLedger({"a": Quota(500_000)}), FairShare({}), random.Random(1)
    ends, total = defaultdict(list), 0
    for now in range(1200):
        for claim, answer in ends.pop(now, ()):
            share.correct("a", 0, 100, answer, sequences)
            ledger.close(claim)
            ledger.settle(claim, 100 + answer, now)
        while claim := take(ledger, round(100 + sequences * (share.usual_answer_tokens("a") or mean)), now):
            answers = [round(chance.expovariate(1 / mean)) for _ in range(sequences)]
            ends[now + 1 + max(answers) // 50].append((claim, sum(answers)))
            total += 100 + sum(answers)
    assert total == pytest.approx(20 * 500_000, rel=0.1)


def test_a_burst_that_overran_is_paid_back_and_the_wait_is_told():
    ledger = QuotaLedger({"a": Quota(1000)})
    for claim in [take(ledger, 100, 0) for _ in range(10)]:
        ledger.settle(claim, 300, 10)
    refusal = ledger.refusal(Claim("a", Amount(100, 1)), 20, is_final=False)
    assert (refusal.headers["Retry-After"], refusal.headers["x-ratelimit-remaining-tokens"]) == ("160", "0")
    assert not take(ledger, 100, 179) and take(ledger, 100, 180)


def test_a_lost_routers_tokens_still_count_and_its_requests_do_not():
    ours, lost = (QuotaLedger({"a": Quota(1000, 1)}) for _ in range(2))
    take(lost, 800, 500)
    ours.hear("lost", 2, lost.tell(["a", "unknown"], 500), 0)  # by another clock
    ours.hear("lost", 1, ours.tell(["a"], 0), 0)  # an older message, which says that nothing is used
    assert [bool(take(ours, tokens, now)) for tokens, now in ((100, 1), (300, 10), (100, 10))] == [False, False, True]


@pytest.fixture
async def routers(tmp_path):
    """Starts two. Those that are `listing` know each other and themselves."""
    for tenant in "ab":
        (tmp_path / tenant).write_text(tenant)

    async def start(quota, listing=2, **settings):
        settings |= {
            "tenant_keys_folder": tmp_path,
            "tenant_quotas": {"a": quota},
            "internal_key": InternalKey("k" * 32),
        }
        rigs = [await Rig(stack).start(prefill=0, **settings) for _ in range(2)]
        for each in rigs:
            each.decode[0].usage = {"prompt_tokens": 80, "completion_tokens": 20}
        for each in rigs[:listing]:
            each.router.peers.set_peers(as_peers(rigs))
        return rigs

    async with AsyncExitStack() as stack:
        yield start


def as_peers(rigs):
    return {f"http://127.0.0.1:{each.router.settings.port}": True for each in rigs}


async def ask(rig, headers=KEY, **body):
    return await rig.ask(headers=headers, prompt="word " * 63, max_tokens=20, **body)


@pytest.mark.parametrize("used", [(0,), (0, 1)], ids=["one router", "both"])
async def test_a_burst_gets_the_quota_once_over_both_routers(routers, used):
    rigs = await routers(Quota(4000))
    answers = await asyncio.gather(*(ask(rigs[used[n % len(used)]]) for n in range(120)))
    assert Counter(each.status for each in answers).keys() == {200, 429}
    assert 36 <= sum(each.status == 200 for each in answers) <= 41
    while (refused := await ask(rigs[1])).status == 200:
        answers.append(refused)
    assert sum(each.status == 200 for each in answers) in (39, 40)
    assert 55 <= int(refused.headers["Retry-After"]) <= 61 and refused.headers["x-ratelimit-limit-tokens"] == "4000"
    assert b"rate_limit_error" in refused.content_bytes and (await ask(rigs[1], {"X-Api-Key": "b"})).status == 200


async def test_the_excess_is_no_demand_and_no_shed_request(routers):
    rig, _ = await routers(Quota(150), keep_alive_seconds=0.001)
    served, refused = await ask(rig), await ask(rig, stream=True)
    assert (served.status, refused.status) == (200, 429) and int(served.headers["x-ratelimit-remaining-tokens"]) < 60
    too_long = await rig.ask(headers=KEY, prompt="word " * 999)
    assert (too_long.status, too_long.headers["X-Should-Retry"]) == (429, "false")
    assert "Retry-After" not in too_long.headers
    demand = rig.router.scheduler.demand.report(time.monotonic())
    assert (demand.placed_requests, demand.unplaced_requests, demand.shed_requests) == (1, 0, 0)
    assert (rig.metric("results_total", result="over_quota"), rig.metric("results_total", result="shed")) == (2, 0)


async def test_a_request_that_an_engine_refuses_costs_nothing(routers):
    rig, _ = await routers(Quota(150, 1))
    rig.decode[0].alone = status(400)
    assert [(await ask(rig)).status for _ in range(3)] == [400] * 3


async def test_the_last_places_go_to_one_request_each_and_come_free_when_clients_leave(routers):
    rigs = await routers(Quota(None, 5))
    for each in rigs:
        each.decode[0].alone = hang
    asking = [asyncio.create_task(ask(rigs[n % 2])) for n in range(16)]
    await rigs[0].until(lambda: sum(each.done() for each in asking) + sum(len(it.decode[0].seen) for it in rigs) == 16)
    assert [each.result().status for each in asking if each.done()] == [429] * 11
    for each in asking:
        each.cancel()
    for each in rigs:
        each.decode[0].alone = each.decode[0].answer
        await each.until(lambda each=each: not each.metric("active_requests"))
    assert [each.status for each in await asyncio.gather(*(ask(rigs[0]) for _ in range(5)))] == [200] * 5


async def test_one_request_at_a_time_is_never_refused_whichever_router_it_takes(routers):
    rigs = await routers(Quota(None, 1))
    assert [(await ask(rigs[n % 2])).status for n in range(12)] == [200] * 12


@pytest.mark.parametrize(("is_down", "served"), [(True, 10), (False, 5)])
async def test_a_router_that_is_down_has_no_share_and_one_that_has_never_answered_keeps_its_own(
    routers, is_down, served
):
    rig, other = await routers(Quota(1040))
    if is_down:
        await other.stop_router()
    else:
        other.router.peers.set_peers({})
        rig.router.peers.set_peers({other.decode[0].url: True})
        other.decode[0].answers_polls = False
    assert sum([(await ask(rig)).status == 200 for _ in range(12)]) == served


@pytest.mark.parametrize(("patience_seconds", "served"), [(60, 10), (-1, 5)], ids=["for a moment", "for long"])
async def test_a_router_that_stops_answering_keeps_its_share_only_if_that_lasts(
    routers, monkeypatch, patience_seconds, served
):
    monkeypatch.setattr(peer_routers, "OPEN_SECONDS", patience_seconds)
    rig, other = await routers(Quota(1040))
    await rig.router.peers.exchange("a")
    other.router.peers.set_peers({})
    monkeypatch.setattr(other.router.peers, "answer", lambda body: b"no message")
    await rig.router.peers.exchange("a")
    assert sum([(await ask(rig)).status == 200 for _ in range(12)]) == served


async def test_a_router_that_has_just_started_admits_nothing_until_it_knows_the_others(routers):
    old, new = rigs = await routers(Quota(None, 1), listing=1)
    old.router.peers.set_peers({})  # so that it tells the new one nothing
    old.decode[0].alone = hang
    holding = asyncio.create_task(ask(old))
    await old.until(lambda: old.decode[0].seen)
    asking = asyncio.create_task(ask(new))
    await new.until(lambda: asking.done() or new.metric("active_requests"))
    new.router.peers.set_peers(as_peers(rigs))
    assert (await asking).status == 429
    holding.cancel()


async def test_a_router_that_cannot_list_the_others_says_so_and_still_serves_tenants_with_no_quota(
    routers, monkeypatch
):
    monkeypatch.setattr(peer_routers, "LISTING_SECONDS", 0)
    rig, _ = await routers(Quota(1000), listing=0)
    refused = await ask(rig)
    assert (refused.status, b"other routers" in refused.content_bytes) == (503, True)
    assert (await ask(rig, {"X-Api-Key": "b"})).status == 200


async def test_a_router_that_stops_tells_its_last_counts(routers):
    rig, other = await routers(Quota(1000, 1))
    await ask(other)
    await other.stop_router()
    headers = rig.router.peers._ledger.headers("a", time.monotonic())
    assert (headers["x-ratelimit-remaining-tokens"], headers["x-ratelimit-remaining-requests"]) == ("900", "1")


async def test_a_background_response_cannot_escape_a_quota(routers):
    rig, _ = await routers(Quota(None, 1))
    async with rig.http.post("/v1/responses", json={"input": "Hi", "background": True}, headers=KEY) as response:
        assert response.status == 400 and "cannot be counted" in await response.text()


async def test_a_client_cannot_report_usage(routers):
    rig, _ = await routers(Quota(100))
    async with rig.http.post("/kvpush/usage", json={}, headers=KEY | {"X-Forwarded-For": "10.0.0.1"}) as response:
        assert response.status == 403


def test_routers_are_found_at_their_plain_port_even_while_they_drain():
    endpoints = [
        {"addresses": [at], "conditions": {"ready": is_ready}} for at, is_ready in (("::1", True), ("10.0.0.2", False))
    ]
    slices = [{"endpoints": endpoints, "ports": [{"name": "https", "port": 8000}]}, {"endpoints": None, "ports": None}]
    assert routers_in(slices) == {"http://[::1]:8001": True, "http://10.0.0.2:8001": False}


def test_a_successor_learns_what_a_router_had_used_from_the_one_that_is_left():
    gone, left, successor = (QuotaLedger({"a": Quota(1000, None)}) for _ in range(3))
    assert gone.try_claim(Claim("a", Amount(600, 1)), 0)
    left.hear("gone", 1, gone.tell(["a"], 0), 0)
    assert not left.tell_of_silent(["a"], 1)
    for now in (2, 30):  # it is heard again and again, and passed back
        successor.hear_of_silent(*left.tell_of_silent(["a"], now), now)
        left.hear_of_silent(*successor.tell_of_silent(["a"], now), now)
    assert [successor.try_claim(Claim("a", Amount(600, 1)), now) for now in (59, 61)] == [False, True]

"""A router whose model is asleep, and the demand that it reports to the operator."""

import asyncio

import pytest
from aiohttp import web

from kvpush_common.router_contract import REPORT_ROUTE
from kvpush_connector.contract import Layout, Role
from kvpush_connector.journal import FAULT_HEADER, Fault
from kvpush_router.fleet.intent import Intent
from kvpush_router.settings import FallbackPolicy
from tests.support.scripted_engines import hang, status


async def report(rig):
    await rig.http.get("/health")
    return await (await rig.http.get(REPORT_ROUTE)).json()


@pytest.mark.parametrize("policy", FallbackPolicy)
async def test_a_request_waits_for_the_engines_and_shows_in_the_report(rig, policy):
    await rig.start(0, 0, fallback_policy=policy)
    rig.router.fleet.set_members({}, Intent(is_asleep=True))
    assert (await report(rig))["demand"]["idle_seconds"] is None and (await rig.http.get("/ready")).status == 200
    asking = asyncio.create_task(rig.ask())
    await rig.until(lambda: rig.router.scheduler.queue)
    assert {"idle_seconds": 0, "queued_requests": 1}.items() <= (await report(rig))["demand"].items()
    engines = [await rig.add(role) for role in Role]
    rig.router.fleet.set_members({engine.url: engine.role for engine in engines}, Intent(is_asleep=True))
    assert (await asking).status == 200
    demand = (await report(rig))["demand"]
    assert demand["idle_seconds"] > 0 and (demand["unplaced_requests"], demand["placed_requests"]) == (0, 1)


async def test_one_that_waits_too_long_is_told_why_and_still_counts_as_demand(rig):
    await rig.start(0, 0, queue_seconds=0.05)
    rig.router.fleet.set_members({}, Intent(is_asleep=True))
    response = await rig.ask()
    assert response.status == 503 and b"was asleep" in response.content_bytes
    assert {"queued_requests": 0, "unplaced_requests": 1}.items() <= (await report(rig))["demand"].items()


async def test_a_prompt_counts_for_no_more_than_an_engine_would_take(rig):
    await rig.start(0, 1, identity={"layout": Layout(64, 512, 4096, "bfloat16")})
    await rig.ask(prompt="long " * 100_000)
    assert (await report(rig))["demand"]["moved_tokens"] == 4096


async def test_a_request_whose_engine_is_stopped_for_sleep_just_then_waits_for_the_next(rig):
    await rig.start(0, 1)

    async def falls_asleep(request, seen):
        rig.router.fleet.set_members({}, Intent(is_asleep=True))
        return web.json_response({}, status=503, headers={FAULT_HEADER: Fault.DRAINING})

    rig.decode[0].alone = falls_asleep
    asking = asyncio.create_task(rig.ask())
    await rig.until(lambda: rig.router.scheduler.queue or asking.done())
    await rig.announce(await rig.add(Role.PREFILL), await rig.add(Role.DECODE))
    assert ((await asking).status, (await asking).headers["X-KVPush-Served"]) == (200, "split")


async def test_a_resource_with_one_role_counts_no_fallback(rig):
    await rig.start(0, 1)
    rig.router.fleet.set_members({rig.decode[0].url: Role.DECODE}, Intent(has_one_role=True))
    assert (await rig.ask()).headers["X-KVPush-Served"] == "local; reason=one_role"
    assert not rig.metric("fallbacks_total")


async def test_the_report_counts_how_requests_really_ended(rig):
    await rig.start(0, 1, ttft_seconds=1e-6)
    await rig.ask()
    rig.decode[0].alone = status(400)
    await rig.ask()
    rig.decode[0].alone = hang
    leaving = asyncio.create_task(rig.ask(stream=True))
    await rig.until(lambda: len(rig.decode[0].seen) == 3)
    leaving.cancel()
    await rig.until(lambda: rig.metric("results_total") == 3)
    assert {"good_requests": 0, "late_requests": 2, "failed_requests": 0}.items() <= (await report(rig))[
        "demand"
    ].items()

"""A router whose model is asleep, and the demand that it reports to the operator."""

import asyncio

import pytest

from kvpush_common.router_contract import ACCOUNT_ROUTE
from kvpush_connector.contract import Layout, Role
from kvpush_router.settings import FallbackPolicy


async def account(rig):
    await rig.http.get("/health")
    return await (await rig.http.get(ACCOUNT_ROUTE)).json()


@pytest.mark.parametrize("policy", FallbackPolicy)
async def test_a_request_waits_for_the_engines_and_shows_in_the_account(rig, policy):
    await rig.start(0, 0, fallback_policy=policy)
    rig.router.fleet.set_members({}, is_asleep=True)
    assert (await account(rig))["demand"]["idle_seconds"] is None and (await rig.http.get("/ready")).status == 200
    asking = asyncio.create_task(rig.ask())
    await rig.until(lambda: rig.router.scheduler.queue)
    assert {"idle_seconds": 0, "queued_requests": 1}.items() <= (await account(rig))["demand"].items()
    engines = [await rig.add(role) for role in Role]
    rig.router.fleet.set_members({engine.url: engine.role for engine in engines}, is_asleep=True)
    assert (await asking).status == 200
    demand = (await account(rig))["demand"]
    assert demand["idle_seconds"] > 0 and (demand["unplaced_requests"], demand["placed_requests"]) == (0, 1)


async def test_one_that_waits_too_long_is_told_why_and_still_counts_as_demand(rig):
    await rig.start(0, 0, queue_seconds=0.05)
    rig.router.fleet.set_members({}, is_asleep=True)
    response = await rig.ask()
    assert response.status == 503 and b"was asleep" in response.content_bytes
    assert {"queued_requests": 0, "unplaced_requests": 1}.items() <= (await account(rig))["demand"].items()


async def test_a_prompt_counts_for_no_more_than_an_engine_would_take(rig):
    await rig.start(0, 1, identity={"layout": Layout(64, 512, 4096, "bfloat16")})
    await rig.ask(prompt="long " * 100_000)
    assert (await account(rig))["demand"]["moved_tokens"] == 4096

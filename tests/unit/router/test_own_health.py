"""A router that is itself in trouble does not blame its engines, and does not hide it."""

import asyncio
import errno
import time

from kvpush_connector.contract import Connector, Role
from kvpush_router import supervisor
from kvpush_router.fleet import monitor
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Liveness
from kvpush_router.fleet.member import POLLS_PER_SECOND, Member


async def test_a_stalled_router_does_not_conclude_that_its_engines_have_died(rig, monkeypatch, caplog):
    """Each turn of the event loop takes so long that a poll, which needs several, would run out of time."""
    monkeypatch.setattr(monitor, "POLL_TIMEOUT_SECONDS", 1.5)
    await rig.start(handoff_seconds=1, engine_silence_seconds=0)
    asking = asyncio.create_task(rig.ask(stream=True))
    rig.router.fleet._start_poll(rig.router.fleet._members[rig.decode[0].url])
    for _ in range(2):
        await asyncio.sleep(0)
        time.sleep(0.9)  # noqa: ASYNC251
    assert (await asking).headers["X-KVPush-Served"] == "split"
    assert not [record.message for record in caplog.records if record.name.startswith("kvpush")]


async def test_a_router_with_no_files_left_answers_429_and_keeps_its_engines(rig, monkeypatch):
    await rig.start()

    async def no_files(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    async with rig.http.get("/health") as response:  # so that the client has its connection already
        await response.read()
    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", no_files)
    assert (await rig.ask()).status == 429
    assert (len(rig.router.fleet.usable), rig.metric("handoffs_total")) == (2, 0)


async def test_a_prober_that_fails_is_restarted_and_fails_health_if_that_does_not_help(rig, monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_SECONDS", 0.01)
    await rig.start(0, 0, probes_per_minute=60)
    send_probe, is_broken = rig.router.prober._send_probe, True

    async def sometimes_broken(pair):
        assert not is_broken
        return await send_probe(pair)

    rig.router.prober._send_probe = sometimes_broken
    await rig.announce(await rig.add(Role.PREFILL), await rig.add(Role.DECODE))
    await rig.until(lambda: rig.metric("task_failures_total", task="prober") >= supervisor.FAILURES_IN_A_ROW)
    assert "prober keeps failing" in await (await rig.http.get("/health")).text()
    is_broken = False
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"


def test_idle_members_share_a_budget_of_polls_and_one_that_keeps_a_request_waiting_does_not():
    idle, awaited = (Member("", Liveness(heard_at=0), polled_at=0, has_answered=True) for _ in range(2))
    awaited.endpoint = Endpoint("", Role.DECODE, Connector.KV_PUSH, requests=1)
    members = 10 * POLLS_PER_SECOND
    assert [idle.is_due(members, now) for now in (1, 9, 10)] == [False, False, True]
    assert awaited.is_due(members, now=1)

"""A draining engine's stream goes on elsewhere, or stays where it is. Each scripted stream counts from 0 to 5."""

import asyncio

import msgspec
import pytest

from kvpush_connector import journal
from kvpush_connector.cache_report import CacheReport
from kvpush_connector.contract import Role
from kvpush_connector.journal import Fault, mark
from kvpush_connector.load_report import LoadReport
from kvpush_router.errors import Harmful
from kvpush_router.scheduling.outcome import EndpointFailed, Trouble
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import MadeUpFleet, endpoint
from tests.support.scripted_engines import drop_the_connection, event, hang, open_stream, status

MOVES = {
    "keeps_journals": True,
    "moves_prefixes": True,
    "cache": CacheReport(),
    "load": LoadReport(step_seconds=0.01, seconds_per_token=4e-5),
}
WHOLE = b"".join(event(n=n) for n in range(6))


def counting(stop=None):
    """It waits for `stop` in the middle of its third step."""

    async def script(request, seen):
        response = await open_stream(request)
        await response.write(mark(journal.OPEN))
        for n in range(len(seen.transfer.get("journal", ())), 6):
            await response.write(event(n=n))
            if n == 2 and stop:
                await stop(request)
            await response.write(mark(journal.STEP, b"[[%d],1]" % n) if n < 5 else mark(journal.END))
        return response

    return script


async def drain(rig, heirs_script, stop, **heirs_identity):
    """Starts a stream on one engine, and then has that drain beside another. Returns both, and the client's task."""
    await rig.start(0, 1, identity=MOVES, min_remote_prefill_tokens=None, resume_seconds=0.5)
    leaving = rig.decode[0]
    leaving.script = leaving.alone = counting(stop)
    asking = asyncio.create_task(rig.ask(stream=True))
    await rig.until(lambda: rig.metric("first_byte_seconds_count"))
    heir = await rig.add(Role.DECODE, **MOVES | heirs_identity)
    heir.script = heir.alone = heirs_script
    await rig.announce(leaving, heir)
    leaving.report(is_draining=True, problem="draining")
    return leaving, heir, asking


async def test_it_goes_on_with_its_kv_however_short_its_prompt(rig):
    leaving, heir, asking = await drain(rig, counting(), lambda _: asyncio.Event().wait())
    assert (await asking).content_bytes == WHOLE
    assert heir.seen[0].transfer["prefix_from"]["engine_id"] == leaving.identity.engine_id
    assert rig.metric("resumed_streams_total", cause="drained") == 1
    await rig.until(lambda: leaving.seen[0].left and not rig.router.budget.used)


@pytest.mark.parametrize(
    "failure", [status(400), status(500), status(503, fault=Fault.DRAINING), drop_the_connection, hang]
)
async def test_it_stays_if_its_heir_does_not_take_it(rig, failure):
    was_asked = asyncio.Event()

    async def fails(request, seen):
        was_asked.set()
        return await failure(request, seen)

    *_, asking = await drain(rig, fails, lambda _: was_asked.wait())
    assert (await asking).content_bytes == WHOLE
    assert rig.metric("resumed_streams_total", cause="drained") == rig.metric("broken_streams_total") == 0
    await rig.until(lambda: not rig.router.budget.used and not any(each.requests for each in rig.router.fleet.usable))


async def test_one_that_has_stayed_is_still_resumed_if_its_engine_then_dies(rig):
    has_declined = asyncio.Event()

    async def declines_once(request, seen):
        script = counting() if has_declined.is_set() else status(400)
        has_declined.set()
        return await script(request, seen)

    async def dies(request):
        await has_declined.wait()
        request.transport.close()

    _, heir, asking = await drain(rig, declines_once, dies)
    assert (await asking).content_bytes == WHOLE
    assert [seen.transfer["journal"] for seen in heir.seen] == [[[[0], 1], [[1], 1]]] * 2


async def test_an_engine_with_other_flags_is_not_given_it(rig):
    async def polled_thrice(_):
        await rig.until(lambda: rig.decode[0].released.count("hand-over") >= 3)

    _, heir, asking = await drain(rig, counting(), polled_thrice, answer_flags="with no tool parser")
    assert (await asking).content_bytes == WHOLE
    assert not heir.seen


def test_a_request_that_crashes_its_heirs_is_given_to_only_two():
    leaving, *others = endpoints = [endpoint(f"d{n}", Role.DECODE) for n in range(9)]
    for each in endpoints:
        each.identity, each.lends = msgspec.structs.replace(each.identity, **MOVES), True
    fleet = MadeUpFleet(others, min_remote_prefill_tokens=None)
    for each in others:
        fleet.scheduler.learn_load(each, MOVES["load"], 0, 0)
    request = fleet.placer.begin(RequestFacts(100, can_resume=True))
    fleet.placer.begin_resume(request, leaving, [leaving])
    for _ in range(2):
        placement = fleet.placer.place(request, fleet.snapshot, 0)
        assert placement.lender is leaving
        fleet.placer.report(request, placement, EndpointFailed(placement.endpoint, Trouble.CRASHED, ""), 0)
    with pytest.raises(Harmful):
        fleet.placer.place(request, fleet.snapshot, 0)

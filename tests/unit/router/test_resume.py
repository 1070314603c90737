"""When the router resumes a stream, where, and when it does not. Each scripted stream counts from 0 to 5."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from kvpush_connector import journal
from kvpush_connector.contract import Role
from kvpush_connector.journal import Fault, mark
from kvpush_router.budget import Lease
from kvpush_router.settings import FallbackPolicy
from tests.support.scripted_engines import drop_the_connection, event, open_stream, status

JOURNALS = {"keeps_journals": True}
WHOLE = b"".join(event(n=n) for n in range(6))


def counting(rig, *mishaps):
    """Each attempt meets one mishap, after two steps and half of a third. Returns the engines that were asked."""
    mishaps, asked = list(mishaps), []

    def script_for(engine):
        async def script(request, seen):
            if seen.transfer.get("do_remote_decode"):
                return await engine.answer(request, seen)
            asked.append(engine)
            mishap = mishaps.pop(0) if mishaps else None
            is_journalled = seen.headers[journal.WATCH_HEADER] == "journal"
            start, response = len(seen.transfer.get("journal", ())), await open_stream(request)
            await response.write(mark(journal.OPEN) * is_journalled)
            for n in range(start, 6):
                await response.write(event(n=n))
                if mishap and n == min(start + 2, 5):
                    await rig.until(lambda: rig.metric("first_byte_seconds_count"))
                    await mishap(engine, request, response)
                    return response
                await response.write(
                    (mark(journal.STEP, b"[[%d],1]" % n) if n < 5 else mark(journal.END)) * is_journalled
                )
                await asyncio.sleep(0.005)  # the pace of a model, so that the steps arrive apart
            return response

        return script

    for engine in rig.prefill + rig.decode:
        engine.script = engine.alone = script_for(engine)
    return asked


async def killed(engine, request, response):
    request.transport.close()


async def ends_early(engine, request, response):
    return


async def hung(engine, request, response):
    engine.report(is_hung=True, problem="hung")
    await asyncio.Event().wait()


async def silent(engine, request, response):
    engine.answers_polls = False
    await asyncio.Event().wait()


def reports(fault):
    async def mishap(engine, request, response):
        await response.write(mark(journal.FAULT, fault.encode()) + event(error={"code": 500, "message": "vLLM's"}))

    return mishap


def error_in(response):
    return json.loads(response.content_bytes.rpartition(b"data: ")[2])["error"]["message"]


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (killed, "lost"),
        (ends_early, "lost"),
        (hung, "lost"),
        (silent, "lost"),
        (reports(Fault.DRAINING), "drained"),
        (reports(Fault.CRASHED), "crashed"),
    ],
)
async def test_a_stream_goes_on_elsewhere_by_a_handoff_from_the_same_prefill(rig, mishap, cause, caplog):
    await rig.start(3, 2, identity=JOURNALS, engine_silence_seconds=1)
    asked = counting(rig, mishap)
    with caplog.at_level("INFO"):
        assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert len(set(asked)) == 2
    assert asked[1].seen[0].transfer["journal"] == [[[0], 1], [[1], 1]]
    (prefill,) = (engine for engine in rig.prefill if engine.seen)
    assert ["journal" in seen.transfer for seen in prefill.seen] == [False, False]
    assert (rig.metric("resumed_streams_total", cause=cause), rig.metric("broken_streams_total")) == (1, 0)
    assert "stream resumed" in caplog.messages
    await rig.until(lambda: not rig.router.budget.used)


async def test_an_engine_with_other_weights_gets_no_handoff_and_resumes_no_stream(rig):
    await rig.start(1, 1, identity=JOURNALS | {"weights": "old"})
    other = await rig.add(Role.DECODE, **JOURNALS, weights="new")
    await rig.announce(*rig.prefill, *rig.decode)
    asked = counting(rig, hung)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert (asked, other.seen) == ([rig.decode[0], rig.prefill[0]], [])


async def test_a_stream_survives_a_second_loss_and_then_goes_on_with_prefill_alone(rig):
    await rig.start(1, 2, identity=JOURNALS)
    asked = counting(rig, hung, hung)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert asked[2:] == rig.prefill


@pytest.mark.parametrize(("mishap", "engines"), [(reports(Fault.CRASHED), 2), (killed, 3)])
async def test_a_stream_that_kills_engines_is_not_passed_round_the_fleet(rig, mishap, engines):
    await rig.start(1, 6, identity=JOURNALS)
    asked = counting(rig, *[mishap] * 6)
    assert "not given to another" in error_in(await rig.ask(stream=True))
    assert (len(asked), rig.metric("broken_streams_total")) == (engines, 1)


async def test_drains_cast_no_suspicion(rig):
    await rig.start(1, 6, identity=JOURNALS)
    counting(rig, *[reports(Fault.DRAINING)] * 5)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE


async def test_an_error_that_is_the_requests_own_reaches_the_client(rig):
    await rig.start(1, 2, identity=JOURNALS)
    asked = counting(rig, reports(Fault.REQUEST))
    assert (error_in(await rig.ask(stream=True)), len(asked)) == ("vLLM's", 1)


@pytest.mark.parametrize(
    ("path", "fields", "identity", "settings"),
    [
        ("/v1/completions", {"n": 2}, {}, {}),
        ("/v1/completions", {"prompt": ["a", "b"]}, {}, {}),
        ("/v1/completions", {}, {}, {"resume_streams": False}),
        ("/v1/responses", {}, {"stores_responses": True}, {}),
    ],
)
async def test_what_cannot_be_resumed_ends_with_the_error_event(rig, path, fields, identity, settings):
    await rig.start(1, 2, identity=JOURNALS | identity, **settings)
    asked = counting(rig, killed)
    assert "cannot be resumed" in error_in(await rig.ask(path, stream=True, **fields))
    assert len(asked) == 1


@pytest.mark.parametrize("other", [{"keeps_journals": False}, {"keeps_journals": True, "pairing_key": "new"}])
async def test_an_old_engine_or_another_model_never_gets_a_journal(rig, other):
    await rig.start(0, 1, identity=JOURNALS, resume_seconds=0)
    counting(rig, gate := Gate(killed))
    asking = asyncio.create_task(rig.ask(stream=True))
    await rig.until(lambda: rig.decode[0].seen)
    stranger = await rig.add(Role.DECODE, **other)
    await rig.announce(*rig.decode)
    gate.open.set()
    assert "No engine is ready" in error_in(await asking)
    assert not stranger.seen


class Gate:
    def __init__(self, mishap):
        self.open, self._mishap = asyncio.Event(), mishap

    async def __call__(self, *arguments):
        await self.open.wait()
        await self._mishap(*arguments)


@pytest.mark.parametrize("refusal", [status(400), status(500), drop_the_connection, "from the start"])
async def test_an_engine_that_does_not_resume_is_not_shown_to_the_client(rig, refusal):
    await rig.start(0, 3, identity=JOURNALS)
    counting(rig, killed)
    refused = []

    def refusing_once(engine, script):
        async def answer(request, seen):
            if refused:
                return await script(request, seen)
            refused.append(engine)
            seen.raw = b'{"stream": true}'
            return await (engine.answer if refusal == "from the start" else refusal)(request, seen)

        return answer

    for engine in rig.decode:
        engine.script = refusing_once(engine, engine.script)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert refused


async def test_with_no_other_pair_it_waits_and_tries_the_same_one_again(rig):
    await rig.start(identity=JOURNALS, fallback_policy=FallbackPolicy.FAIL)
    asked = counting(rig, killed)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert asked == rig.decode * 2


async def test_when_the_other_engines_fail_too_it_waits_for_a_new_one(rig):
    await rig.start(identity=JOURNALS)

    async def everything_drains(engine, request, response):
        for each in rig.prefill + rig.decode:
            each.script = each.alone = status(503, fault=Fault.DRAINING)
        await reports(Fault.DRAINING)(engine, request, response)

    counting(rig, everything_drains)
    asking = asyncio.create_task(rig.ask(stream=True))
    await rig.until(lambda: len(rig.prefill[0].seen) > 1)
    successor = await rig.add(Role.DECODE, **JOURNALS)
    counting(SimpleNamespace(prefill=[], decode=[successor]))
    await rig.announce(successor)
    assert (await asking).content_bytes == WHOLE


async def test_a_client_can_neither_supply_a_journal_nor_ask_for_marks(rig):
    await rig.start(identity=JOURNALS)
    counting(rig)
    theirs = {"kv_transfer_params": {"journal": [[[0], 1]], "resumed_tokens": [1]}}
    response = await rig.ask(stream=True, headers={journal.WATCH_HEADER: "theirs"}, vllm_xargs=theirs, **theirs)
    assert response.content_bytes == WHOLE
    assert b"journal" not in rig.decode[0].seen[0].raw


async def test_a_stream_gives_its_memory_up_when_others_need_it(rig):
    await rig.start(1, 2, identity=JOURNALS)
    counting(rig, gate := Gate(killed))
    asking = asyncio.create_task(rig.ask(stream=True))
    await rig.until(lambda: rig.metric("first_byte_seconds_count"))
    assert Lease(rig.router.budget).try_grow(rig.router.settings.body_memory_mib * 2**20)
    gate.open.set()
    assert "short of memory" in error_in(await asking)

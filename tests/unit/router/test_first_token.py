"""A stream that starts from prefill's token: when the router allows that, and what it does if the KV then fails."""

import asyncio

import pytest
from aiohttp import web

from kvpush_connector import journal
from kvpush_connector.contract import Progress
from kvpush_connector.journal import Fault, mark
from kvpush_router.settings import FallbackPolicy
from tests.support.scripted_engines import event, open_stream
from tests.unit.router.test_resume import JOURNALS, killed, reports

WHOLE = b"".join(event(n=n) for n in range(3))


def starting_early(rig, *mishaps):
    """Each handoff meets one mishap, between its first token and its KV."""
    mishaps = list(mishaps)

    def script_for(engine):
        async def script(request, seen):
            start, response = len(seen.transfer.get("journal", ())), await open_stream(request)
            mishap = mishaps.pop(0) if mishaps and seen.transfer.get("do_remote_prefill") else None
            await response.write(mark(journal.OPEN))
            if seen.transfer.get("first_token"):
                await response.write(event(n=0) + mark(journal.STEP, b"[[0],1]"))
                await rig.until(lambda: rig.metric("first_byte_seconds_count"))
                start = 1
            if mishap:
                await mishap(engine, request, response)
            else:
                await response.write(b"".join(event(n=n) for n in range(start, 3)) + mark(journal.END))
            return response

        return script

    for engine in rig.decode:
        engine.script = engine.alone = script_for(engine)


async def never_lands(engine, request, response):
    await asyncio.Event().wait()


async def test_the_client_has_the_token_while_the_handoff_still_counts_as_running(rig):
    await rig.start(identity=JOURNALS)
    starting_early(rig, never_lands)
    async with rig.http.post("/v1/completions", json={"prompt": "Hello", "stream": True}) as response:
        assert await response.content.readuntil(b"\n\n") == event(n=0)
        assert any(endpoint.handoff_tokens for endpoint in rig.router.fleet.usable)
        assert not rig.metric("handoffs_total")
        response.close()
    await rig.until(lambda: rig.prefill[0].released and rig.decode[0].seen[0].left)
    await rig.until_idle()


async def test_the_second_token_completes_the_handoff(rig):
    await rig.start(identity=JOURNALS)
    starting_early(rig)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert (rig.metric("handoffs_total", outcome="ok"), rig.prefill[0].released) == (1, [])


@pytest.mark.parametrize("stream", [True, False])
async def test_an_answer_that_ends_at_its_first_token_says_nothing_of_the_link(rig, stream):
    async def one_token(request, seen):
        if not stream:
            return web.json_response({"choices": []}, headers={journal.EARLY_END_HEADER: "1"})
        response = await open_stream(request)
        await response.write(mark(journal.OPEN) + event(n=0) + mark(journal.END))
        return response

    await rig.start(identity=JOURNALS)
    rig.decode[0].script = one_token
    answer = await rig.ask(stream=stream)
    assert (answer.status, answer.headers["X-KVPush-Served"]) == (200, "split")
    assert not rig.metric("handoffs_total")


@pytest.mark.parametrize(
    ("mishap", "reason", "cause"),
    [
        (reports(Fault.HANDOFF), "decode_error", "handoff"),
        (never_lands, "transfer_timeout", "handoff"),
        (killed, "decode_unreachable", "lost"),
    ],
)
async def test_a_handoff_that_fails_after_the_token_is_counted_and_goes_on_elsewhere(rig, mishap, reason, cause):
    await rig.start(1, 2, identity=JOURNALS, handoff_seconds=0.05)
    starting_early(rig, mishap)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    first, second = sorted((engine.seen[0].transfer for engine in rig.decode), key=lambda each: "journal" in each)
    assert (first["first_token"], second["journal"], "first_token" in second) == (True, [[[0], 1]], False)
    assert [rig.metric("handoffs_total", outcome=outcome) for outcome in (reason, "ok")] == [1, 1]
    assert rig.metric("resumed_streams_total", cause=cause) == 1
    await rig.until_idle()


async def test_when_the_second_pair_fails_too_one_engine_goes_on_alone(rig):
    await rig.start(1, 2, identity=JOURNALS)
    starting_early(rig, *[reports(Fault.HANDOFF)] * 2)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert (rig.metric("handoffs_total", outcome="decode_error"), rig.metric("fallbacks_total")) == (2, 1)


async def test_a_slow_write_that_advances_is_waited_for(rig):
    await rig.start(identity=JOURNALS, handoff_seconds=0.01)
    rig.decode[0].progress = Progress.RECEIVING

    async def lands_late(engine, request, response):
        await rig.until(lambda: engine.asked > 3)
        await response.write(event(n=1) + event(n=2) + mark(journal.END))

    starting_early(rig, lands_late)
    assert (await rig.ask(stream=True)).content_bytes == WHOLE
    assert len(rig.decode[0].seen) == 1


@pytest.mark.parametrize(
    ("stream", "identity", "settings", "is_allowed"),
    [
        (True, JOURNALS, {}, True),
        (False, JOURNALS, {"fallback_policy": FallbackPolicy.FAIL, "resume_streams": False}, True),
        (True, JOURNALS, {"fallback_policy": FallbackPolicy.FAIL}, False),
        (True, JOURNALS, {"resume_streams": False}, False),
        (True, {}, {}, False),
    ],
)
async def test_it_is_allowed_only_if_a_failed_handoff_could_still_be_served(
    rig, stream, identity, settings, is_allowed
):
    await rig.start(identity=identity, probes_per_minute=60, **settings)
    await rig.ask(stream=stream)
    assert ["first_token" in seen.transfer for seen in rig.decode[0].seen] == [False, False, is_allowed]  # two probes

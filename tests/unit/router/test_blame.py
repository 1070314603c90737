"""A request's own fault, an engine's and a link's are told apart, whether or not the engines can say which it is."""

import asyncio

import pytest
from aiohttp import web

from kvpush_connector.contract import Progress
from kvpush_connector.journal import Fault
from kvpush_router.settings import FallbackPolicy
from tests.support.scripted_engines import drop_the_connection, event, hang, open_stream, status

CHAT_OPENING = event(choices=[{"delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
MESSAGES_OPENING = b"event: message_start\n" + event(type="message_start", message={})


def streams(*events):
    async def script(request, seen):
        response = await open_stream(request)
        await response.write(b"".join(events))
        return response

    return script


def answers(**fields):
    async def script(request, seen):
        return web.Response(body=event(**fields)[6:].replace(b": ", b":"), content_type="application/json")

    return script


def everywhere(rig, script):
    for engine in rig.prefill + rig.decode:
        engine.script = engine.alone = script


def engines_asked(rig):
    return sum(bool(engine.seen) for engine in rig.prefill + rig.decode)


def assert_nothing_is_blamed(rig):
    assert rig.metric("handoffs_total") == rig.metric("handoffs_total", outcome="ok")
    assert not any(pair.health.failures for pair in rig.router.fleet.snapshot(0).pairs())
    assert len(rig.router.fleet.usable) == len(rig.prefill + rig.decode)


@pytest.mark.parametrize(
    ("path", "script"),
    [
        ("/v1/chat/completions", streams(CHAT_OPENING, event(error={"code": 500}))),
        ("/v1/chat/completions", streams(CHAT_OPENING, b'data: {"choices":[{"finish_reason":"abort"}]}\n\n')),
        ("/v1/messages", streams(MESSAGES_OPENING, b"event: error\n" + event(type="error", error={}))),
        ("/v1/messages", streams(MESSAGES_OPENING, event(type="message_delta", delta={"stop_reason": None}))),
        ("/v1/completions", answers(choices=[{"finish_reason": "abort"}])),
        ("/v1/messages", answers(type="message", content=[])),
        ("/v1/responses", answers(status="cancelled")),
        ("/v1/completions", status(500)),
        ("/v1/completions", status(503, fault=Fault.DRAINING)),
        ("/v1/completions", status(500, fault=Fault.CRASHED)),
    ],
)
@pytest.mark.parametrize("prefills", [0, 1])
async def test_an_engines_fault_is_retried_elsewhere_split_or_not(rig, path, script, prefills):
    await rig.start(prefills, 2)
    failed = []

    def failing_first(engine):
        async def answer(request, seen):
            failed.append(engine)
            return await (script if len(failed) == 1 else engine.answer)(request, seen)

        return answer

    for engine in rig.decode:
        engine.script = engine.alone = failing_first(engine)
    response = await rig.ask(path, stream=True)
    assert response.content_bytes.startswith(event(text=failed[1].name))
    assert failed[0] is not failed[1]
    assert rig.metric("handoffs_total", outcome="ok") == prefills


@pytest.mark.parametrize("policy", FallbackPolicy)
@pytest.mark.parametrize("fault", [Fault.REQUEST, None])
@pytest.mark.parametrize("fields", [{}, {"n": 2}], ids=["split", "unsplit"])
async def test_a_requests_own_fault_gets_the_engines_answer_and_blames_nothing(rig, policy, fault, fields):
    await rig.start(3, 3, fallback_policy=policy)
    everywhere(rig, status(500, "poison", fault))
    response = await rig.ask(**fields)
    assert (response.status, b"poison" in response.content_bytes) == (500, True)
    assert engines_asked(rig) <= 2
    assert_nothing_is_blamed(rig)


async def test_an_old_engines_error_that_only_decode_gives_blames_no_pair_if_it_comes_unsplit_too(rig):
    await rig.start(1, 4)
    for engine in rig.decode:
        engine.script = engine.alone = streams(event(error={"code": 500, "message": "poison"}))
    assert b"poison" in (await rig.ask(stream=True)).content_bytes
    assert_nothing_is_blamed(rig)


async def test_a_handoff_that_the_engine_says_has_failed_counts_against_the_pair(rig):
    await rig.start()
    rig.decode[0].script = status(500, fault=Fault.HANDOFF)
    assert (await rig.ask()).headers["X-KVPush-Served"] == "fallback; reason=decode_error"
    assert rig.metric("handoffs_total", outcome="decode_error") == 1


async def test_prompts_that_differ_are_served_unsplit_and_blame_nothing(rig):
    await rig.start(2, 2, identity={"keeps_journals": True})
    for engine in rig.decode:
        engine.script, engine.progress = status(500, fault=Fault.HANDOFF), Progress.MISMATCHED
    assert (await rig.ask()).headers["X-KVPush-Served"] == "fallback; reason=prompt_mismatch"
    assert_nothing_is_blamed(rig)


@pytest.mark.parametrize(("script", "engines"), [(status(500, fault=Fault.CRASHED), 2), (drop_the_connection, 3)])
async def test_a_request_that_kills_engines_is_stopped_and_clients_are_told_not_to_retry(rig, script, engines):
    await rig.start(0, 6)
    everywhere(rig, script)
    response = await rig.ask()
    assert (response.status, response.headers["X-Should-Retry"], engines_asked(rig)) == (502, "false", engines)


@pytest.mark.parametrize(
    "progress",
    [
        {"prefill": Progress.QUEUED},
        {"decode": Progress.QUEUED},
        {"prefill": Progress.HELD_BACK, "decode": Progress.QUEUED},
    ],
)
async def test_a_long_wait_for_room_on_an_engine_is_a_429_and_no_fault_of_the_link(rig, progress):
    await rig.start(handoff_seconds=0.02, queue_seconds=0.2)
    for role, state in progress.items():
        (engine,) = getattr(rig, role)
        engine.script, engine.progress = hang, state
    assert (await rig.ask()).status == 429
    assert_nothing_is_blamed(rig)
    await rig.until_idle()


async def test_a_prompt_that_is_held_back_although_decode_has_room_shows_a_cut_link(rig):
    await rig.start(handoff_seconds=0.02)
    rig.prefill[0].script, rig.prefill[0].progress = hang, Progress.HELD_BACK
    assert (await rig.ask()).headers["X-KVPush-Served"] == "fallback; reason=transfer_timeout"


async def test_a_hung_engine_loses_the_requests_that_it_has_and_gets_no_more(rig):
    await rig.start(0, 2)
    everywhere(rig, hang)
    asking = asyncio.create_task(rig.ask())
    await rig.until(lambda: engines_asked(rig))
    well, hung = sorted(rig.decode, key=lambda engine: len(engine.seen))
    well.alone = well.answer
    hung.report(is_hung=True, problem="hung")
    assert [(await each).headers["X-KVPush-Engine"] for each in (asking, rig.ask(), rig.ask())] == [well.name] * 3


@pytest.mark.parametrize(
    ("settings", "fields"), [({"fallback_policy": FallbackPolicy.FAIL}, {}), ({}, {"previous_response_id": "resp_0"})]
)
async def test_a_request_with_nowhere_else_to_go_waits_for_an_engine_that_seems_hung(rig, settings, fields):
    await rig.start(**settings)
    (decode,) = rig.decode

    async def after_a_very_long_step(request, seen):
        decode.report(is_hung=True, problem="hung")
        await rig.until(lambda: len(rig.router.fleet.usable) == 1)
        return await decode.answer(request, seen)

    decode.script = decode.alone = after_a_very_long_step
    assert (await rig.ask("/v1/responses", **fields)).headers["X-KVPush-Engine"] == decode.name


async def test_engines_that_were_silent_before_a_request_came_cast_no_suspicion_on_it(rig):
    await rig.start(0, 3, engine_silence_seconds=0)

    def gone(engine):
        async def script(request, seen):
            engine.answers_polls = False
            return await hang(request, seen)

        return script

    for engine in rig.decode:
        engine.alone = gone(engine)
    assert (await rig.ask()).status == 503  # which clients retry

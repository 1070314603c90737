import asyncio
import json

import msgspec
import pytest
from aiohttp import web

from kvpush_connector.contract import Connector, Layout, Progress, Role
from kvpush_connector.internal_key import InternalKey
from kvpush_router.settings import FallbackPolicy
from tests.support.scripted_engines import drop_the_connection, event, hang, open_stream, status

QUICK = {"handoff_seconds": 0.05}


async def answer_without_a_transfer(request, seen):
    return web.json_response({"kv_transfer_params": None})


async def fail_in_the_stream(request, seen):
    response = await open_stream(request)
    await response.write(event(error={"code": 500}) + b"data: [DONE]\n\n")
    return response


FAULTS = [
    ("prefill", status(500), "prefill_error"),
    ("prefill", answer_without_a_transfer, "prefill_error"),
    ("prefill", drop_the_connection, "prefill_unreachable"),
    ("prefill", hang, "prefill_timeout"),
    ("decode", status(500), "decode_error"),
    ("decode", fail_in_the_stream, "decode_error"),
    ("decode", drop_the_connection, "decode_unreachable"),
    ("decode", hang, "transfer_timeout"),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("role", "script", "reason"), FAULTS)
async def test_a_failed_handoff_falls_back_unseen_and_is_counted(rig, role, script, reason, stream):
    await rig.start(**QUICK)
    getattr(rig, role)[0].script = script
    response = await rig.ask(stream=stream)
    assert (response.status, response.headers["X-KVPush-Served"]) == (200, f"fallback; reason={reason}")
    assert b"error" not in response.content_bytes
    assert rig.metric("fallbacks_total", reason=reason) == rig.metric("handoffs_total", outcome=reason) == 1
    await rig.until(lambda: rig.prefill[0].released == [rig.prefill[0].seen[0].headers["X-Request-Id"]])
    await rig.until_idle()


async def test_a_retry_takes_another_pair_and_a_new_id(rig):
    await rig.start(2, 2)
    failed = []

    def fail_once(engine):
        async def script(request, seen):
            failed.append(engine)
            return await (status(500) if len(failed) == 1 else engine.answer)(request, seen)

        return script

    for engine in rig.decode:
        engine.script = fail_once(engine)
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"
    assert len(set(failed)) == 2
    assert len({engine.seen[0].headers["X-Request-Id"] for engine in rig.decode}) == 2


async def test_a_failing_pair_rests(rig):
    await rig.start(decode=2)
    rig.decode[0].script = status(500)
    for _ in range(30):
        assert (await rig.ask()).headers["X-KVPush-Engine"] == "decode-1"
    assert len(rig.decode[0].seen) <= 3


async def test_with_policy_fail_there_is_no_fallback(rig):
    await rig.start(fallback_policy=FallbackPolicy.FAIL)
    rig.prefill[0].script = status(500)
    response = await rig.ask()
    assert (response.status, b"prefill_error" in response.content_bytes) == (503, True)
    assert all(seen.transfer for seen in rig.decode[0].seen)
    assert (await rig.ask(n=2)).status == 200  # what can never be split is no fallback


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_4xx_is_passed_on_and_counts_against_nothing(rig, role):
    await rig.start()
    engine = getattr(rig, role)[0]
    engine.script = rig.decode[0].alone = status(422, "too long")
    for _ in range(3):
        response = await rig.ask()
        assert (response.status, json.loads(response.content_bytes)["error"]["message"]) == (422, "too long")
    engine.script = engine.answer
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"


@pytest.mark.parametrize("policy", FallbackPolicy)
async def test_what_only_prefills_flags_refuse_is_served_by_decode(rig, policy):
    await rig.start(fallback_policy=policy)
    rig.prefill[0].script = status(400, "more logprobs than --max-logprobs")
    response = await rig.ask()
    assert (response.status, response.headers["X-KVPush-Served"]) == (200, "local; reason=unsplittable")
    assert (response.headers["X-KVPush-Engine"], rig.metric("handoffs_total")) == ("decode-0", 0)


@pytest.mark.parametrize("progress", [Progress.GENERATING, Progress.QUEUED])
async def test_a_long_answer_or_a_full_decode_is_not_a_failed_handoff(rig, progress):
    await rig.start(**QUICK)
    decode = rig.decode[0]
    decode.progress = progress

    async def once_asked(request, seen):
        await rig.until(lambda: decode.asked > (progress is Progress.QUEUED))
        return await decode.answer(request, seen)

    decode.script = once_asked
    assert (await rig.ask()).headers["X-KVPush-Served"] == "split"


@pytest.mark.parametrize(("role", "progress"), [("prefill", Progress.PREFILLING), ("decode", Progress.RECEIVING)])
async def test_a_slow_step_or_a_slow_link_is_waited_for_while_it_makes_progress(rig, role, progress):
    await rig.start(**QUICK)
    (engine,) = getattr(rig, role)
    engine.progress = progress

    async def after_three_deadlines(request, seen):
        await rig.until(lambda: engine.asked >= 3)
        return await engine.answer(request, seen)

    engine.script = after_three_deadlines
    assert (await rig.ask(stream=True)).headers["X-KVPush-Served"] == "split"


async def test_engines_whose_caches_do_not_fit_each_other_are_never_paired(rig):
    await rig.start(prefill=0, decode=0)
    for role, block_tokens in ((Role.PREFILL, 16), (Role.DECODE, 32)):
        await rig.add(role, layout=Layout(block_tokens, 2048, 4096, "bfloat16"))
    await rig.announce(*rig.prefill, *rig.decode)
    assert (await rig.ask()).headers["X-KVPush-Served"] == "fallback; reason=no_pair"
    assert not any(seen.transfer for engine in rig.prefill + rig.decode for seen in engine.seen)


@pytest.mark.parametrize(("path", "name"), [("/v1/completions", b""), ("/v1/messages", b"event: error\n")])
@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_a_broken_stream_ends_with_an_error_event(rig, path, name, fault):
    await rig.start(engine_silence_seconds=0)
    decode, go_on = rig.decode[0], asyncio.Event()

    async def break_off(request, seen):
        response = await open_stream(request)
        await response.write(event(text="first") + b'data: {"half')
        await go_on.wait()
        if fault == "killed":
            return await drop_the_connection(request, seen)
        decode.answers_polls = False
        return await asyncio.Event().wait()

    decode.script = break_off
    async with rig.http.post(path, json={"prompt": "Hello", "stream": True}) as response:
        go_on.set()
        first, last, end = (await response.read()).split(b"\n\n")
    assert (first + b"\n\n", end) == (event(text="first"), b"")
    assert json.loads(last.removeprefix(name + b"data: "))["error"]["code"] == 502
    assert rig.metric("broken_streams_total") == 1


async def test_a_responses_stream_is_held_until_the_engine_has_really_begun(rig):
    await rig.start()

    async def announce_then_fail(request, seen):
        response = await open_stream(request)
        await response.write(b"event: response.created\ndata: {}\n\nevent: response.in_progress\ndata: {}\n\n")
        return await drop_the_connection(request, seen)

    rig.decode[0].script = announce_then_fail
    response = await rig.ask("/v1/responses", input="Hello", stream=True)
    assert response.headers["X-KVPush-Served"].startswith("fallback")
    assert b"response.created" not in response.content_bytes


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["prefill", "transfer", "generation"])
async def test_a_client_that_leaves_releases_both_engines(rig, phase, stream):
    await rig.start()
    (prefill,), (decode,) = rig.prefill, rig.decode

    async def generate_for_ever(request, seen):
        if stream:
            await (await open_stream(request)).write(event(text="first"))
        await asyncio.Event().wait()

    prefill.script = hang if phase == "prefill" else prefill.answer
    decode.script = generate_for_ever if phase == "generation" else hang
    asking = asyncio.create_task(rig.ask(stream=stream))
    await rig.until(lambda: prefill.seen and decode.seen)
    await rig.until(lambda: not (stream and phase == "generation") or rig.metric("first_byte_seconds_count"))
    asking.cancel()
    await rig.until(lambda: decode.seen[0].left and (phase != "prefill" or prefill.seen[0].left))
    await rig.until(lambda: prefill.released or (stream and phase == "generation"))
    await rig.until_idle()
    assert rig.metric("requests_total", status="499") == 1


async def test_with_stock_push_a_client_that_leaves_lets_the_write_happen(rig):
    await rig.start(connector=Connector.NIXL_PUSH)
    (prefill,), (decode,) = rig.prefill, rig.decode

    async def after_the_client_has_left(request, seen):
        await rig.until(lambda: rig.metric("requests_total", status="499"))
        return await prefill.answer(request, seen)

    prefill.script = after_the_client_has_left
    asking = asyncio.create_task(rig.ask(stream=True))
    await rig.until(lambda: prefill.seen and decode.seen)
    asking.cancel()
    await rig.until_idle()
    assert not prefill.seen[0].left
    assert not decode.seen[0].left


async def test_an_engine_that_restarts_or_reports_a_problem_is_noticed(rig):
    await rig.start()
    prefill = rig.prefill[0]
    prefill.identity = msgspec.structs.replace(prefill.identity, problem="quarantine is full")
    await rig.until(lambda: len(rig.router.fleet.usable) == 1)
    prefill.identity = msgspec.structs.replace(prefill.identity, problem=None, engine_id="prefill-0.2")
    await rig.until(lambda: len(rig.router.fleet.usable) == 2)
    await rig.ask()
    assert rig.decode[0].seen[0].transfer["remote_engine_id"] == "prefill-0.2"


async def test_the_log_says_why_an_engine_that_joins_unwell_is_not_used(rig, caplog):
    await rig.start()
    await rig.add(Role.PREFILL, problem="quarantine is full")
    await rig.announce(*rig.prefill, *rig.decode)
    said = [each.error for each in caplog.records if each.message == "engine reports a problem"]
    assert said == ["quarantine is full"]


@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"kv_cache_tokens": 10}])
async def test_overload_waits_in_order_and_then_gets_429(rig, limit):
    await rig.start(identity=limit, max_queued_requests=2)
    prefill, go_on = rig.prefill[0], asyncio.Event()

    async def held(request, seen):
        await go_on.wait()
        return await prefill.answer(request, seen)

    prefill.script, asking = held, []
    for number in range(3):
        asking.append(asyncio.create_task(rig.ask(prompt=[number] * 4)))
        await rig.until(lambda: rig.metric("active_requests") == len(asking))
    refused = await rig.ask()
    assert (refused.status, refused.headers["Retry-After"], len(prefill.seen)) == (429, "1", 1)
    go_on.set()
    assert [response.status for response in await asyncio.gather(*asking)] == [200] * 3
    assert [seen.body["prompt"][0] for seen in prefill.seen] == [0, 1, 2]


async def test_a_request_that_waits_too_long_gets_429(rig):
    await rig.start(identity={"max_requests": 1}, queue_seconds=0.05)
    rig.prefill[0].script = hang
    first = asyncio.create_task(rig.ask())
    await rig.until(lambda: rig.prefill[0].seen)
    assert (await rig.ask()).status == 429
    first.cancel()


async def test_a_slow_reader_holds_the_engine_back(rig):
    await rig.start()
    sent, blocked = 0, asyncio.Event()

    async def flood(request, seen):
        nonlocal sent
        response, chunk = await open_stream(request), event(text="x" * 2**16)
        try:
            while sent < 2**28:
                await asyncio.wait_for(response.write(chunk), 0.3)
                sent += len(chunk)
        finally:
            blocked.set()
        return response

    rig.decode[0].script = flood
    async with rig.http.post("/v1/completions", json={"prompt": "Hello", "stream": True}):
        await blocked.wait()
    assert sent < 2**26  # the sockets' own buffers


async def test_the_log_says_once_why_an_engine_does_not_answer_and_holds_no_token(rig, caplog):
    def errors():
        return [each.error for each in caplog.records if each.message == "engine does not answer"]

    await rig.start(0, 1, internal_key=(key := InternalKey("k" * 64)))
    never_answers = await rig.add(Role.PREFILL)
    never_answers.answers_polls = rig.decode[0].answers_polls = False
    await rig.announce(never_answers, *rig.decode)
    await rig.until(lambda: not rig.router.fleet.usable)
    assert not any(token in error for token in key.headers_for("127.0.0.1").values() for error in errors())
    assert ["503" in error for error in errors()] == [True, True]

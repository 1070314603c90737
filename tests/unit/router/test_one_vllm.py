"""What one vLLM does for a client beyond the four APIs, the router does too."""

import asyncio
import json

import pytest
from aiohttp import web

from kvpush_connector.contract import HttpOptions
from kvpush_router.codecs import routes
from kvpush_router.codecs.api_request import ApiRequest
from tests.support.scripted_engines import drop_the_connection, event, hang, status

PAGE = "https://chat.example"
PREFLIGHT = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
KEEP_ALIVE = b": keep-alive\n\n"


def engines_with(**options):
    return {"http": HttpOptions(**options)}


async def test_the_queue_follows_priority_in_the_body_and_the_header(rig):
    await rig.start(identity={"max_requests": 1}, min_remote_prefill_tokens=256)
    go, decode = asyncio.Event(), rig.decode[0]

    async def held(request, seen):
        await go.wait()
        return await decode.answer(request, seen)

    decode.alone, asks = held, []
    for name, priority, header in (("first", 10, None), ("low", 10, None), ("urgent", -5, None), ("high", 99, "0")):
        headers = {"X-Vllm-Priority": header} if header else {}
        asks.append(asyncio.create_task(rig.ask(headers=headers, prompt=name, priority=priority)))
        await rig.until(lambda: len(decode.seen) + len(rig.router.scheduler.queue) == len(asks))
    go.set()
    await asyncio.gather(*asks)
    served = [(seen.body["prompt"], seen.body["priority"]) for seen in decode.seen]
    assert served == [("first", 10), ("urgent", -5), ("high", 99), ("low", 10)]


async def test_keep_alives_come_before_the_first_token_and_the_request_is_still_retried(rig):
    await rig.start(decode=2, identity=engines_with(keep_alive_seconds=0.02))
    has_heard, failed = asyncio.Event(), []

    def first_fails(engine):
        async def script(request, seen):
            if failed:
                return await engine.answer(request, seen)
            failed.append(engine)
            await has_heard.wait()
            return await drop_the_connection(request, seen)

        return script

    for engine in rig.decode:
        engine.script = first_fails(engine)
    async with rig.http.post("/v1/completions", json={"prompt": "Hello", "stream": True}) as response:
        assert (response.status, response.content_type) == (200, "text/event-stream")
        assert await response.content.readexactly(2 * len(KEEP_ALIVE)) == 2 * KEEP_ALIVE
        has_heard.set()
        rest = (await response.read()).replace(KEEP_ALIVE, b"")
    (other,) = set(rig.decode) - set(failed)
    assert rest.startswith(event(text=other.name)) and rest.endswith(b"[DONE]\n\n")


@pytest.mark.parametrize("code", [400, 429])
async def test_an_error_after_a_keep_alive_is_an_event_and_is_counted_by_its_own_status(rig, code):
    await rig.start(identity={"max_requests": 1}, keep_alive_seconds=0.01, queue_seconds=0.2)
    has_heard = asyncio.Event()

    async def refuse_late(request, seen):
        await has_heard.wait()
        return await status(400)(request, seen)

    rig.decode[0].script = refuse_late if code == 400 else hang
    if code == 429:
        rig.at_end(asyncio.create_task(rig.ask()).cancel)
        await rig.until(lambda: rig.decode[0].seen)
    async with rig.http.post("/v1/completions", json={"prompt": "Hello", "stream": True}) as response:
        has_heard.set()
        last = (await response.read()).replace(KEEP_ALIVE, b"")
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == code
    await rig.until(lambda: rig.metric("requests_total", status=str(code)) == 1)
    assert rig.metric("broken_streams_total") == 0


def test_stream_is_read_as_vllm_reads_it():
    values = (True, "true", 1, False, "false", "no", 0, None)
    requests = [ApiRequest.of(routes.CHAT, json.dumps({"stream": value}).encode()) for value in values]
    assert [request.is_streamed for request in requests] == [True] * 3 + [False] * 5


async def test_a_quick_error_keeps_its_status_though_keep_alives_are_on(rig):
    await rig.start(keep_alive_seconds=30)
    rig.prefill[0].script = rig.decode[0].script = rig.decode[0].alone = status(400)
    assert (await rig.ask(stream=True)).status == 400


async def test_cors_is_as_the_engines_flags_say_on_every_kind_of_response_and_outlasts_them(rig):
    await rig.start(identity=engines_with(allowed_origins=(PAGE,), allow_credentials=True), api_key="key")
    preflight = await rig.http.options("/v1/chat/completions", headers=PREFLIGHT)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    own = {"Origin": PAGE, "X-Api-Key": "key"}
    responses = [preflight, await rig.ask(headers=own), await rig.ask(headers=own, stream=True)]
    await rig.announce()
    responses += [await rig.ask(headers={"Origin": PAGE}), await rig.ask(headers=own)]
    assert [each.status for each in responses] == [200, 200, 200, 401, 503]
    for each in responses:
        assert each.headers["Access-Control-Allow-Origin"] == PAGE
        assert each.headers["Access-Control-Allow-Credentials"] == "true"


@pytest.mark.parametrize(
    ("flags", "own", "allowed"),
    [
        ({}, None, False),
        ({"allowed_origins": ("*",)}, None, True),
        ({"allowed_origins": ("https://other.example",)}, None, False),
        ({"allowed_origins": ("*",), "allowed_methods": ("GET",)}, None, False),
        ({"allowed_origins": ("*",), "allowed_headers": ("X-Other",)}, None, False),
        ({"allowed_origins": ("*",)}, (), False),
        ({}, (PAGE,), True),
    ],
)
async def test_a_preflight_passes_only_if_it_is_allowed_and_the_routers_origins_go_first(rig, flags, own, allowed):
    await rig.start(identity=engines_with(**flags), allowed_origins=own)
    assert (await rig.http.options("/v1/messages", headers=PREFLIGHT)).status == (200 if allowed else 400)


async def test_a_trailing_slash_is_redirected_but_only_to_a_route_that_is_served(rig):
    await rig.start()
    response = await rig.http.post("/v1/completions/?a=1", allow_redirects=False)
    assert (response.status, response.headers["Location"]) == (307, "../../v1/completions?a=1")
    assert (await rig.ask("/v1/completions/")).status == 200
    assert (await rig.ask("/sleep/")).status == 404


async def test_a_withheld_route_says_why(rig):
    await rig.start()
    response = await rig.ask("/v1/embeddings")
    assert response.status == 404 and b"pooling model" in response.content_bytes


async def test_one_model_is_picked_from_the_list(rig):
    await rig.start()

    async def models(request, seen):
        assert seen.path == "/v1/models"
        return web.json_response({"data": [{"id": "org/base"}, {"id": "tuned"}]})

    rig.decode[0].alone = models
    for path in ("org/base", "org%2Fbase"):
        assert await (await rig.http.get(f"/v1/models/{path}")).json() == {"id": "org/base"}
    assert (await rig.http.get("/v1/models/other")).status == 404


async def test_ping_needs_no_key_and_fails_when_a_request_would(rig):
    await rig.start(api_key="key")
    assert [(await rig.http.request(method, "/ping")).status for method in ("GET", "POST")] == [200, 200]
    await rig.announce()
    assert (await rig.http.get("/ping")).status == 503


@pytest.mark.parametrize(
    "value", [rb'"id \ud83d"', rb'"\udc00 \ud83d\ude00 \\ud83d"', b'{"5": -Infinity, "6":NaN }', b'[Infinity, "NaN,"]']
)
def test_json_that_only_python_accepts_reaches_the_engines_byte_for_byte(value):
    extra = b'{"kv_transfer_params": {"remote_host": "evil"}, "x": %s}' % value
    raw = b'{"a": 111, "user": %s, "max_tokens": %s, "vllm_xargs": %s, "messages": []}' % (value, value, extra)
    sent = b"".join(ApiRequest.of(routes.CHAT, raw).answer_body("id"))
    assert sent.count(value) == 3 and b'"a":111' in sent and b"evil" not in sent


def test_such_json_hides_no_remote_media():
    raw = rb'{"messages": [{"role": "user", "content": [{"text": "\ud83d"}, {"image_url": "https://a.example/b"}]}]}'
    assert not ApiRequest.of(routes.CHAT, raw).facts.can_split


async def test_inline_images_count_as_tokens_so_a_short_caption_is_split(rig):
    await rig.start(min_remote_prefill_tokens=256)
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}] * 8 + [{"text": "Which?"}]
    response = await rig.ask("/v1/chat/completions", messages=[{"role": "user", "content": content}])
    assert response.headers["X-KVPush-Served"] == "split"

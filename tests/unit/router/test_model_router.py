"""The model router, in front of two real routers that have a key each."""

import asyncio
import gzip
import json
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest

from kvpush_lab.processes import free_port
from kvpush_router.fleet.intent import Intent
from kvpush_router.model_router.backends import Backends
from kvpush_router.model_router.server import serving_models
from kvpush_router.settings import Settings
from tests.support.scripted_engines import event, hang, open_stream, status
from tests.unit.router.conftest import Rig


@pytest.fixture
async def front(tmp_path, request):
    async with AsyncExitStack() as stack:
        rigs, port = {}, free_port()
        for name in ("org/qwen", "oss"):
            (keys := tmp_path / name[-3:]).write_text(f"both\n{name}")
            rigs[name] = await Rig(stack).start(prefill=0, api_key_file=keys)
        models = {name: [f"http://127.0.0.1:{rig.router.settings.port}"] for name, rig in rigs.items()}
        models["zoned"] = [url for urls in models.values() for url in urls]
        serving = await stack.enter_async_context(AsyncExitStack())
        await serving.enter_async_context(
            serving_models(Settings(port=port, drain_seconds=5, **getattr(request, "param", {})), models)
        )
        http = await stack.enter_async_context(aiohttp.ClientSession(f"http://127.0.0.1:{port}"))

        async def call(path="/v1/completions", key="both", headers=(), **how):
            headers = {"Authorization": f"Bearer {key}", **dict(headers)}
            async with http.request("POST" if how else "GET", path, headers=headers, **how) as response:
                return response.status, await response.json()

        yield SimpleNamespace(call=call, http=http, rigs=rigs, stop=serving.aclose, oss=rigs["oss"].decode[0])


@pytest.mark.parametrize("size", [9, 2**21])
async def test_a_request_reaches_the_model_that_it_names_with_its_body_and_its_session(front, size):
    body = {"prompt": '"model": "org/qwen" ' + "x" * size, "metadata": {"model": "org/qwen"}, "model": "oss"}
    headers = {"Content-Encoding": "gzip", "X-Session-ID": "mine"}
    assert (await front.call(data=gzip.compress(json.dumps(body).encode("utf-8-sig")), headers=headers))[0] == 200
    (seen,) = front.oss.seen
    assert body.items() <= seen.body.items() and seen.headers["X-Session-ID"] == "mine"
    assert not front.rigs["org/qwen"].decode[0].seen


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [
        ({"json": {"model": "other"}}, 404, "'other' does not exist"),
        ({"json": {"model": "other"}, "key": "none"}, 401, "API key"),
        ({"json": {"model": 5}}, 400, "names no model"),
        ({"data": b"{"}, 400, "not a JSON object"),
        ({"json": {"model": "oss"}, "key": "org/qwen"}, 401, "API key"),
        ({"path": "/metrics"}, 404, "does not serve"),
        ({"path": "/kvpush/account"}, 404, "does not serve"),
        ({"path": "/v1/models", "key": "none"}, 401, "API key"),
        ({"path": "/v1/models/oss", "key": "org/qwen"}, 404, "does not exist"),
    ],
)
async def test_what_no_model_can_serve_gets_an_error_that_says_why(front, how, code, words):
    answered, body = await front.call(**how)
    assert answered == code and words in body["error"]["message"]


async def test_a_client_is_shown_the_models_that_take_its_key_and_no_engine_is_woken(front):
    lists = [(await front.call("/v1/models", key))[1]["data"] for key in ("both", "oss")]
    assert [[each["id"] for each in it] for it in lists] == [["org/qwen", "oss", "zoned"], ["oss", "zoned"]]
    assert (await front.call("/v1/models/org/qwen"))[1]["id"] == "org/qwen"
    assert all(rig.router.scheduler.demand.last_ended_at == {} for rig in front.rigs.values())


async def test_a_trailing_slash_gives_the_same_answer(front):
    assert await front.call("/v1/models/", "oss") == await front.call("/v1/models", "oss")
    assert (await front.call("/v1/chat/completions/", json={"model": "oss"}))[0] == 200


async def test_a_stored_response_is_found_with_no_model_and_a_model_that_is_down_harms_no_other(front):
    front.rigs["org/qwen"].decode[0].alone = status(404)
    assert (await front.call("/v1/responses/resp_0a"))[0] == 200 and front.oss.seen
    await front.rigs["org/qwen"].stop_router()
    assert [(await front.call(json={"model": name}))[0] for name in front.rigs] == [503, 200]
    assert (await front.call("/v1/models/org/qwen"))[0] == 503


async def test_looking_for_a_stored_response_wakes_no_model(front):
    (asleep := front.rigs["org/qwen"].router).fleet.set_members({}, Intent(is_asleep=True))
    assert (await front.call("/v1/responses/resp_0a"))[0] == 200 and not asleep.scheduler.demand.last_ended_at


@pytest.mark.parametrize("front", [{"body_memory_mib": 8}], indirect=True)
async def test_bodies_that_wait_for_their_answers_make_room_for_others(front):
    front.oss.alone, prompt = hang, "x" * 2**21
    slow = [asyncio.create_task(front.call(json={"model": "oss", "prompt": prompt})) for _ in range(6)]
    await front.rigs["oss"].until(lambda: len(front.oss.seen) == 6)
    assert (await front.call(json={"model": "org/qwen", "prompt": prompt}))[0] == 200
    for each in slow:
        each.cancel()


@pytest.mark.parametrize("lost", ["engines", "routers"])
async def test_sessions_stay_in_their_zones_until_one_cannot_serve(front, lost):
    async def ask_twice():
        asked = [{"json": {"model": "zoned"}, "headers": {"X-Session-ID": f"session {n}"}} for n in range(24)]
        assert {(await front.call(**how))[0] for how in 2 * asked} == {200}

    await ask_twice()
    here, there = ({seen.headers["X-Session-ID"] for seen in rig.decode[0].seen} for rig in front.rigs.values())
    assert here and there and here.isdisjoint(there)
    await (front.rigs["oss"].announce() if lost == "engines" else front.rigs["oss"].stop_router())
    await ask_twice()


def test_a_zone_that_has_failed_is_tried_by_one_request_at_a_time_until_it_answers():
    backends = Backends()
    home, other = backends.in_order(["a", "b"], 7, now=0)
    backends.note_failure(home, 0)
    assert [backends.in_order(["a", "b"], 7, now)[0] for now in (1, 6, 7)] == [other, home, other]
    backends.note_answer(home)
    assert backends.in_order(["b", "a"], 7, 8) == [home, other]


@pytest.mark.parametrize("ending", ["drain", "client leaves", "router dies"])
async def test_a_stream_is_passed_on_as_it_comes_and_its_end_shows_at_both_sides(front, ending):
    async def two_events(request, _):
        await (response := await open_stream(request)).write(event(text="first"))
        await go_on.wait()
        await response.write(event(text="last"))
        return response

    front.oss.alone, go_on = two_events, asyncio.Event()
    body = {"model": "oss", "prompt": "Hi", "stream": True}
    async with front.http.post("/v1/completions", json=body, headers={"X-Api-Key": "both"}) as response:
        assert b"first" in await response.content.readuntil(b"\n\n") and "X-KVPush-Served" in response.headers
        if ending == "drain":
            stopping = asyncio.create_task(front.stop())
            asyncio.get_running_loop().call_soon(go_on.set)
            assert b"last" in await response.read()
            await stopping
        elif ending == "client leaves":
            response.close()
            await front.rigs["oss"].until(lambda: front.oss.seen[0].left)
        else:
            await front.rigs["oss"].stop_router()
            assert b"shutting down" in await response.read()

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpush_common.logs import JsonFormatter
from kvpush_router.codecs import routes
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.errors import BadRequest
from kvpush_router.settings import MAX_BODY_BYTES, MAX_HEADER_BYTES, MAX_JSON_DEPTH
from tests.support.scripted_engines import status


def body(route=routes.COMPLETIONS, **fields):
    return ApiRequest.of(route, json.dumps(fields).encode())


def image(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "splits"),
    [
        (routes.COMPLETIONS, {"prompt": "a", "n": 1, "logprobs": 5}, True),
        (routes.COMPLETIONS, {"prompt": [1, 2, 3]}, True),
        (routes.COMPLETIONS, {"prompt": ["a"]}, True),
        (routes.COMPLETIONS, {"prompt": [[1, 2]], "echo": True}, True),
        (routes.COMPLETIONS, {"prompt": ["a", "b"]}, False),
        (routes.COMPLETIONS, {"prompt": [[1], [2]]}, False),
        (routes.COMPLETIONS, {"prompt": "a", "n": 4}, False),
        (routes.COMPLETIONS, {"prompt": "a", "n": "4"}, False),
        (routes.COMPLETIONS, {"prompt": "a", "use_beam_search": True}, False),
        (routes.COMPLETIONS, {"prompt": "a", "prompt_logprobs": 0}, False),
        (routes.COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 0}, False),
        (routes.COMPLETIONS, {"prompt_embeds": "AAAA"}, False),
        (routes.CHAT, {"messages": image("data:image/png;base64,AAAA")}, True),
        (routes.CHAT, {"messages": image("https://example.com/cat.png")}, False),
        (routes.CHAT, {"messages": [{"role": "user", "content": '{"url": "https://example.com"}'}]}, True),
        (routes.RESPONSES, {"input": "a", "tools": [{"type": "function"}]}, True),
        (routes.RESPONSES, {"input": "a", "tools": [{"type": "web_search_preview"}]}, False),
        (routes.RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, False),
        (routes.RESPONSES, {"input": "a", "background": True}, False),
    ],
)
def test_what_is_split(route, fields, splits):
    assert body(route, **fields).facts.can_split == splits


def test_the_prefill_leg_stops_after_one_token_whatever_limits_were_given():
    limits = {"max_tokens": 9, "max_completion_tokens": 9, "min_tokens": 5, "stream": True, "stream_options": {}}
    request = body(routes.CHAT, messages=[], **limits)
    assert json.loads(b"".join(request.prefill_body("id", {}))) == {"messages": [], "max_tokens": 1, "stream": False}
    assert json.loads(b"".join(request.answer_body("id"))) == {"messages": [], **limits}


def test_values_reach_both_legs_byte_for_byte():
    tools = b'[{"z": 1.10, "a": 1e400, "big": 123456789012345678901234567890, "text": "\\u00e9\\/"}]'
    request = ApiRequest.of(routes.CHAT, b'{"unknown": 1, "tools": ' + tools + b', "messages": []}')
    for leg in (request.prefill_body("id", {}), request.answer_body("id")):
        assert b"".join(leg).startswith(b'{"unknown":1,"tools":' + tools)


def test_a_clients_transfer_parameters_are_dropped_wherever_they_hide():
    raw = rb"""{"kv_transfer_params": {"a": "theirs"}, "kv_transfer\u005fparams": {"a": "theirs"},
        "request_id": "theirs", "ec_transfer_params": {"a": "theirs"},
        "vllm_xargs": {"kv_transfer_params": "theirs", "kept": 1}}"""
    assert json.loads(b"".join(ApiRequest.of(routes.COMPLETIONS, raw).answer_body("id"))) == {"vllm_xargs": {"kept": 1}}


@given(depth=st.integers(MAX_JSON_DEPTH - 3, MAX_JSON_DEPTH + 3), text=st.text('[]{}"\\a'))
def test_nesting_is_measured_exactly_whatever_the_strings_hold(depth, text):
    value = text
    for level in range(depth - 1):
        value = [text, [], value] if level % 2 and level else {text: value}
    try:
        body(prompt="a", nested=value)
        assert depth <= MAX_JSON_DEPTH
    except BadRequest:
        assert depth > MAX_JSON_DEPTH


@pytest.mark.parametrize(
    ("data", "status", "message"),
    [
        (b"", 400, "not a JSON object"),
        (b"[1]", 400, "not a JSON object"),
        (b'{"prompt": "a"', 400, "not a JSON object"),
        (b'{"\xff": 1}', 400, "not a JSON object"),
        (b'{"prompt": "a", "n": "\xff"}', 400, "not valid JSON"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "nested more than"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "larger than 64 MiB"),
    ],
    ids=range(7),
)
async def test_a_bad_body_is_refused_before_any_engine_sees_it(rig, data, status, message):
    await rig.start()
    response = await rig.http.post("/v1/completions", data=io.BytesIO(data))
    assert response.status == status
    assert message in (await response.json())["error"]["message"]
    assert not rig.decode[0].seen


async def test_an_oversized_header_is_refused(rig):
    await rig.start()
    assert (await rig.ask(headers={"X-Big": "a" * (MAX_HEADER_BYTES - 100)})).status == 200
    assert (await rig.ask(headers={"X-Big": "a" * (MAX_HEADER_BYTES + 1)})).status == 400


async def test_engines_get_fresh_ids_and_only_listed_headers(rig):
    await rig.start()
    headers = {"X-Request-Id": "same", "traceparent": "00-ab-cd-01", "X-data-parallel-rank": "3", "Cookie": "a=b"}
    assert [(await rig.ask(headers=headers)).headers["X-Request-Id"] for _ in range(2)] == ["same", "same"]
    for engine in (*rig.prefill, *rig.decode):
        assert len({"same", *(seen.headers["X-Request-Id"] for seen in engine.seen)}) == 3
        assert engine.seen[0].headers["traceparent"] == "00-ab-cd-01"
        assert not {"X-data-parallel-rank", "Cookie"} & set(engine.seen[0].headers)


@pytest.mark.parametrize(
    "path",
    [
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
        "/kvpush/gone",
        "/inference/v1/generate",
        "/v1/responses/..%2f..%2fsleep/cancel",
    ],
)
async def test_unlisted_routes_are_not_exposed(rig, path):
    await rig.start()
    assert (await rig.ask(path)).status == 404
    assert not rig.decode[0].seen


async def test_the_api_key_guards_all_but_health_and_metrics(rig):
    await rig.start(api_key="secret")
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "secret"}, {"X-Api-Key": "sécret"}):
        for path in ("/v1/completions", "/tokenize", "/unlisted"):
            assert (await rig.ask(path, headers)).status == 401
    assert (await rig.http.get("/v1/models")).status == 401
    for headers in ({"Authorization": "Bearer secret"}, {"X-Api-Key": "secret"}):
        assert (await rig.ask(headers=headers)).status == 200
    assert [(await rig.http.get(path)).status for path in ("/health", "/metrics")] == [200, 200]
    assert "secret" not in str([dict(seen.headers) for seen in rig.decode[0].seen])


async def test_a_stored_response_is_looked_for_on_the_engine_that_made_it(rig):
    await rig.start(decode=3)
    maker = (await rig.ask("/v1/responses", input="Hello")).headers["X-KVPush-Engine"]
    (stored,) = (seen.body["request_id"] for engine in rig.decode for seen in engine.seen)
    assert rig.prefill[0].seen[0].body["store"] is False
    for _ in range(5):
        assert (await rig.http.get(f"/v1/responses/{stored}")).headers["X-KVPush-Engine"] == maker
        assert (await rig.ask("/v1/responses", previous_response_id=stored)).headers["X-KVPush-Engine"] == maker


@pytest.mark.parametrize("stream", [False, True])
async def test_cached_tokens_are_prefills_figure(rig, stream):
    await rig.start()
    rig.prefill[0].usage = {"completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 64}}
    rig.decode[0].usage = {"completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 100}}
    expected = b'{"completion_tokens":9,"prompt_tokens_details":{"cached_tokens":64}}'
    assert expected in (await rig.ask(stream=stream)).content_bytes


async def test_logs_have_the_requests_ids_and_neither_its_prompt_nor_its_key(rig, caplog):
    await rig.start(api_key="sesame")
    rig.prefill[0].script = status(500, "cannot read: my diary")
    with caplog.at_level("DEBUG"):
        await rig.ask(prompt="my diary", headers={"X-Request-Id": "theirs", "Authorization": "Bearer sesame"})
    lines = [JsonFormatter().format(record) for record in caplog.records if record.name.startswith("kvpush")]
    about_it = [entry["message"] for entry in map(json.loads, lines) if entry.get("request_id") == "theirs"]
    assert about_it == ["handoff failed", "request"]
    assert not [line for line in lines if "diary" in line or "sesame" in line]

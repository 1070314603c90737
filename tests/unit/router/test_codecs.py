"""What each API's codec reads from a request, and from an answer."""

import base64
import json
import random
import tracemalloc

import pytest

from kvpush_connector.routes import GENERATING_ROUTES
from kvpush_router.codecs import routes
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.conversation import MEDIA_TOKENS
from kvpush_router.codecs.routes import ROUTES
from kvpush_router.codecs.sse import Event
from kvpush_router.settings import MAX_MESSAGE_VALUES

URL, INLINE = "https://example.com/cat.png", "A" * 40_000
DATA_URL = f"data:image/png;base64,{INLINE}"


def facts(route, **fields):
    return ApiRequest.of(route, json.dumps(fields).encode()).facts


def saying(route, *parts):
    return facts(route, **{"input" if route is routes.RESPONSES else "messages": [{"role": "user", "content": parts}]})


@pytest.mark.parametrize(
    ("route", "part", "splits"),
    [
        (routes.CHAT, {"image_url": URL}, False),
        (routes.CHAT, {"type": "video_url", "video_url": {"url": URL}}, False),
        (routes.CHAT, {"type": "image_url", "image_url": {"url": DATA_URL}}, True),
        (routes.CHAT, {"type": "input_audio", "input_audio": {"data": INLINE, "format": "wav"}}, True),
        (routes.CHAT, {"type": "image_embeds", "image_embeds": INLINE}, True),
        (routes.RESPONSES, {"type": "input_image", "image_url": URL}, False),
        (routes.RESPONSES, {"type": "input_image", "image_url": DATA_URL}, True),
        (routes.MESSAGES, {"type": "image", "source": {"type": "url", "url": URL}}, False),
        (routes.MESSAGES, {"type": "image", "source": {"type": "base64", "data": INLINE}}, True),
        (routes.MESSAGES, {"type": "tool_result", "content": [{"type": "image", "source": {"url": URL}}]}, False),
        (routes.MESSAGES, {"type": "tool_use", "name": "fetch", "input": {"url": URL}}, True),
    ],
    ids=range(11),
)
def test_remote_media_is_not_split_and_inline_media_is_not_counted_as_text(route, part, splits):
    read = saying(route, {"type": "text", "text": "Look."}, part)
    guessed = 0 if part.get("type") == "tool_use" else MEDIA_TOKENS
    assert (read.can_split, 0 < read.tokens - guessed < 100) == (splits, True)


@pytest.mark.parametrize(
    "escapes", [{}, {"/": r"\/"}, {"+": r"\u002B", "=": r"\u003d"}], ids=["plain", "php", "dotnet and gson"]
)
def test_a_conversation_that_grows_by_large_images_is_still_split_and_still_the_same(escapes):
    def showing(size):
        data = base64.b64encode(random.Random(size).randbytes(size)).decode()
        return {"role": "user", "content": [{"image_url": {"url": f"data:image/png;base64,{data}"}}]}

    def read(*messages):
        raw = json.dumps({"messages": messages}).translate(str.maketrans(escapes))
        return ApiRequest.of(routes.CHAT, raw.encode()).facts

    opening, answer = showing(100_000), {"role": "assistant", "content": f'A tool said "{INLINE}".'}
    first, later = read(opening), read(opening, answer, showing(5_000_000), answer, showing(5_000_002))
    assert later.can_split and 3 * MEDIA_TOKENS < later.tokens < 3 * MEDIA_TOKENS + len(INLINE)
    assert escapes or later.prefix.conversation == first.prefix.conversation


@pytest.mark.parametrize(
    ("kind", "splits"),
    [*((kind, True) for kind in ("function", "namespace", "custom", "local_shell", "web_search")), ("mcp", False)],
)
def test_only_a_tool_that_vllm_itself_runs_needs_one_engine(kind, splits):
    tools = [{"type": kind}]
    for fields in ({"input": "Hi", "tools": tools}, {"input": [{"type": "additional_tools", "tools": tools}]}):
        read = facts(routes.RESPONSES, stream=True, **fields)
        assert (read.can_split, read.can_resume) == (splits, splits)


def test_an_image_in_a_tools_output_is_found():
    output = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": URL}]}
    assert not facts(routes.RESPONSES, input=[output]).can_split


def test_a_field_name_counts_however_it_is_escaped():
    raw = rb'{"messages": [{"role": "user", "content": [{"image\u005furl": {"\u0075rl": "https://example.com"}}]}]}'
    assert not ApiRequest.of(routes.CHAT, raw).facts.can_split


def test_a_tool_that_looks_like_a_message_is_neither_a_turn_nor_media():
    tools = [{"type": "function", "examples": [{"role": "assistant", "url": URL}, {"role": "user"}]}]
    read = facts(routes.CHAT, tools=tools, messages=[{"role": "user", "content": "Hello"}])
    assert (read.can_split, read.prefix.history) == (True, 0)


@pytest.mark.parametrize(
    ("route", "preface", "field"),
    [
        (routes.CHAT, "documents", "messages"),
        (routes.RESPONSES, "instructions", "input"),
        (routes.MESSAGES, "system", "messages"),
    ],
)
def test_each_api_recognises_a_conversation_after_its_system_text(route, preface, field):
    def prefix(*texts):
        turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
        return facts(route, **{preface: "Be brief. " * 200, field: turns}).prefix

    assert prefix("One").conversation == prefix("One", "Yes", "Why?").conversation != prefix("Two").conversation
    assert prefix("One", "Yes", "Why?").history == prefix("One", "Yes").size


@pytest.mark.parametrize(
    "odd", [None, 1, "text", {}, [], [1, None, []], [{"role": 1, "content": [1, {"image_url": 1}]}]]
)
@pytest.mark.parametrize("route", [routes.COMPLETIONS, routes.CHAT, routes.RESPONSES, routes.MESSAGES])
def test_a_prompt_of_the_wrong_shape_is_left_for_the_engine_to_judge(route, odd):
    fields = dict.fromkeys(("prompt", "messages", "input", "tools"), odd)
    sent = json.loads(b"".join(ApiRequest.of(route, json.dumps(fields).encode()).answer_body("id")))
    assert fields.items() <= sent.items()


@pytest.mark.parametrize(
    ("prompt", "tokens"), [([7] * 300, 300), ([[7] * 300], 300), ("a," * 199, 101), (["a," * 198], 101)]
)
def test_token_ids_are_counted_and_text_is_estimated(prompt, tokens):
    assert facts(routes.COMPLETIONS, prompt=prompt).tokens == tokens


@pytest.mark.parametrize(
    ("route", "lines", "is_engine_error"),
    [
        (routes.CHAT, b'data: {"id": "a", "error": {"code": 500}}', True),
        (routes.CHAT, b'data:{ "error": {"code": 400}}', False),
        (routes.CHAT, b'data: {"choices": [{"delta": {"content": "error"}}], "error": null}', False),
        (routes.CHAT, b'data: {"error": "no code"}', True),
        (routes.CHAT, b'data: {"error": {"code": "400"}}', False),
        (routes.CHAT, b"data: [DONE]", False),
        (routes.RESPONSES, b'event: response.failed\ndata: {"response": {}}', True),
        (routes.RESPONSES, b'event: error\ndata: {"code": 400}', False),
        (routes.MESSAGES, b'event: error\ndata: {"type": "error", "error": {"type": "internal_error"}}', True),
        (routes.MESSAGES, b'event: message_start\ndata: {"message": {}}', False),
    ],
)
def test_an_engines_error_is_told_from_the_clients(route, lines, is_engine_error):
    assert route.codec.is_engine_error(Event.parse(lines)) == is_engine_error


@pytest.mark.parametrize(
    ("route", "wrapper", "usage"),
    [
        (routes.RESPONSES, "response", lambda cached: {"input_tokens_details": {"cached_tokens": cached}}),
        (routes.MESSAGES, "message", lambda cached: {"input_tokens": 99 - cached, "cache_read_input_tokens": cached}),
    ],
)
def test_cache_figures_are_prefills_in_whole_answers_and_in_events(route, wrapper, usage):
    whole, event = {"usage": usage(98)}, {wrapper: {"usage": usage(98)}}
    for answer in (whole, event):
        route.codec.correct_usage(answer, usage(16))
    assert whole == event[wrapper] == {"usage": usage(16)}


@pytest.mark.parametrize("item", [1, "", {"role": "user"}])
def test_very_many_tiny_messages_are_passed_on_unread_in_bounded_memory(item):
    raw = json.dumps({"messages": [item] * 4 * MAX_MESSAGE_VALUES}).encode()
    tracemalloc.start()
    try:
        assert not ApiRequest.of(routes.CHAT, raw).facts.can_split
        assert tracemalloc.get_traced_memory()[1] < 2 * len(raw) + 2**22
    finally:
        tracemalloc.stop()


def test_a_draining_engine_refuses_every_route_that_generates():
    generating = [each.path for each in ROUTES if each.codec.generates]
    assert len(generating) > 4 and all(each.endswith(GENERATING_ROUTES) for each in generating)

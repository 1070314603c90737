"""The engine's side of the journal and the router's, joined by a wire that is cut at every byte in turn.

The handler is a small stand-in with the traits of vLLM's that matter: it sends a preamble, holds text back, sends no
event or several for a step, and repeats random ids and the time.
"""

import asyncio
import itertools
import json
import re
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_connector.serving.request import WatchedRequest
from kvpush_connector.vllm_adapter.frontend import Submission
from kvpush_router.request.marked_stream import MarkedStream

WORDS = ["", "a", "é", "\n:kvpush S[[1],0]\n\n", '"id":"x"', "\n\n"]  # by token. The first opens a new item
MODEL = SimpleNamespace(max_model_len=100, get_vocab_size=lambda: len(WORDS))
engines_started = itertools.count(1_800_000_000)


def output(tokens, is_last=False, cached=0):
    completion = SimpleNamespace(token_ids=tokens, logprobs=None, finish_reason="length" if is_last else None)
    figures = {"num_cached_tokens": cached, "num_cache_creation_tokens": 0, "metrics": None}
    return SimpleNamespace(outputs=[completion], finished=is_last, kv_transfer_params=None, **figures)


async def handler(outputs, unique):
    def event(**fields):
        return b"data: " + json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode() + b"\n\n"

    items, text, sent = [f"item_{unique}_0"], "", 0
    yield event(id=f"resp_{unique}", created_at=unique)
    async for each in outputs:
        for token in each.outputs[0].token_ids:
            text += WORDS[token]
            if token == 0:
                items.append(f"item_{unique}_{len(items)}")
                yield event(id=items[-1])
        if len(text) - sent > 1:
            yield event(item_id=items[-1], delta=text[sent:-1])
            sent = len(text) - 1
            yield b": keep-alive\n\n"
    ending = {"rest": text[sent:], "items": [{"id": item} for item in items], "cached": each.num_cached_tokens}
    yield event(id=f"resp_{unique}", created_at=unique, **ending)


async def serve(steps, journal):
    """Returns the bytes that a fresh engine sends. One that resumes has more of the prompt cached."""
    wire = bytearray()

    async def send(message):
        wire.extend(message.get("body", b""))

    transfer = {"journal": json.loads(b"[" + journal[:-1] + b"]")} if journal else {}
    sampling = SimpleNamespace(max_tokens=99, prompt_logprobs=None, extra_args={"kv_transfer_params": transfer})
    prompt = {"prompt_token_ids": [1], "lora_request": None, "mm_features": None, "cache_salt": None}
    raw = SimpleNamespace(request_id="r", sampling_params=sampling, prompt_embeds=None, **prompt)
    state = SimpleNamespace(
        parent_req=None,
        request_index=0,
        prompt_len=1,
        detokenizer=SimpleNamespace(update=lambda *_: None, num_output_tokens=lambda: 1),
        logprobs_processor=SimpleNamespace(logprobs=None),
        make_request_output=lambda tokens, *_: output(tokens),
    )
    request = WatchedRequest(SimpleNamespace(fault=None), send, wants_journal=True, repeats_logprobs=False)

    async def generate():
        await request.submit(Submission(raw, state, MODEL))
        done = len(sampling.extra_args["kv_transfer_params"].get("resumed_tokens", ()))
        for number, (tokens, total) in enumerate(zip(steps, itertools.accumulate(map(len, steps)), strict=True), 1):
            if total > done:
                yield output(tokens, number == len(steps), cached=7 + done)

    headers = [(b"content-type", b"text/event-stream")]
    await request.send({"type": "http.response.start", "status": 200, "headers": headers})
    async for events in handler(request.follow(generate()), next(engines_started)):
        await request.send({"type": "http.response.body", "body": events, "more_body": True})
    await request.send({"type": "http.response.body"})
    return bytes(wire)


def read(wire, chunk_bytes):
    stream = MarkedStream()
    return b"".join(stream.feed(wire[at : at + chunk_bytes]) for at in range(0, len(wire), chunk_bytes)), stream


def comparable(events):
    """Numbers the ids and the time in order, so that one which changes at a resume still shows."""
    events = events.replace(b": keep-alive\n\n", b"")
    numbers = {}
    return re.sub(rb"18\d{8}(_\d+)?", lambda found: b"#%d" % numbers.setdefault(found[0], len(numbers)), events)


@settings(max_examples=8)
@given(
    steps=st.lists(st.lists(st.integers(0, len(WORDS) - 1), min_size=1, max_size=3), min_size=2, max_size=5),
    chunk_bytes=st.sampled_from([7, 64, 10_000]),
    second_cut=st.floats(0, 1),
)
def test_a_stream_cut_at_any_byte_and_then_once_more_equals_the_unbroken_one(steps, chunk_bytes, second_cut):
    async def check():
        wire = await serve(steps, b"")
        unbroken, stream = read(wire, 1)
        assert stream.is_complete
        assert b"\n:kvpush" not in unbroken
        for cut in range(len(wire)):
            seen, stream = read(wire[:cut], chunk_bytes)
            journal = stream.steps
            for share in (second_cut, 1):
                if not stream.is_complete:
                    more = await serve(steps, journal)
                    events, stream = read(more[: round(share * len(more))], chunk_bytes)
                    seen, journal = seen + events, journal + stream.steps
            assert comparable(seen) == comparable(unbroken), cut

    asyncio.run(check())


@given(st.lists(st.sampled_from([b"data: {}\n\n", b"event: a\ndata: 1\n\n", b": keep-alive\n\n"])), st.integers(1, 30))
def test_a_stream_with_no_journal_passes_in_whole_events_up_to_its_fault(events, chunk_bytes):
    before = b"".join(events)
    seen, stream = read(before + b"\n:kvpush Fcrashed\n\ndata: error\n\n", chunk_bytes)
    assert (seen, stream.fault, stream.unfinished()) == (before, "crashed", b"")


@given(
    steps=st.lists(st.lists(st.integers(0, len(WORDS) - 1), min_size=1, max_size=3), min_size=2, max_size=5),
    chance=st.randoms(use_true_random=False),
)
def test_the_shortcut_for_whole_steps_changes_nothing_whether_or_not_the_client_can_take_them(steps, chance):
    wire = asyncio.run(serve(steps, b""))
    ends = [found.end() for found in re.finditer(rb"\n:kvpush .*\n\n", wire)]
    cuts = sorted({0, len(wire), *chance.sample(ends, len(ends) - 1), chance.randrange(len(wire))})
    stream, seen = MarkedStream(), bytearray()

    def try_write(events):
        seen.extend(events if (can_take := chance.random() < 0.7) else b"")
        return can_take

    for chunk in (wire[start:end] for start, end in itertools.pairwise(cuts)):
        if not stream.pass_step(chunk, try_write):
            seen += stream.feed(chunk)
    expected, fed = read(wire, 1)
    assert (seen, stream.steps, stream.commits, stream.step_tokens) == (
        expected,
        fed.steps,
        fed.commits,
        fed.step_tokens,
    )

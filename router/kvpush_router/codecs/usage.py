"""Reads an answer's `usage`, and puts prefill's cache figures into it if decode did not know them."""

import msgspec

from kvpush_router.codecs.base import Codec, Json
from kvpush_router.codecs.raw_json import as_object
from kvpush_router.codecs.sse import EVENT_END

WRAPPERS = ("message", "response")  # in which some events hold the answer


class _Usage(msgspec.Struct):
    """The counts in an answer's `usage`. Each API has some of these names."""

    prompt_tokens: int | None = None
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    completion_tokens: int | None = None
    output_tokens: int | None = None


class _Answer(msgspec.Struct):
    usage: _Usage


_decode_answer = msgspec.json.Decoder(_Answer).decode


def tokens_in(answer: bytes) -> tuple[int, int] | None:
    """Returns the tokens of the prompt and of the answer, if a whole answer has them."""
    try:
        usage = _decode_answer(answer).usage
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    inputs = (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
    prompt = usage.prompt_tokens or sum(filter(None, inputs))
    return max(0, prompt), max(0, usage.completion_tokens or usage.output_tokens or 0)


def answer_with_usage(codec: Codec, answer: bytes, prefill_usage: Json) -> bytes:
    fields = _down_to_usage(answer)
    if fields is None:
        return answer
    codec.correct_usage(fields, prefill_usage)
    return msgspec.json.encode(fields)


def events_with_usage(codec: Codec, events: bytes, prefill_usage: Json) -> bytes:
    def correct(event: bytes) -> bytes:
        before, marker, data = event.partition(b"data: ")
        return before + marker + answer_with_usage(codec, data, prefill_usage) if codec.cache_field in data else event

    return EVENT_END.join(map(correct, events.split(EVENT_END)))


def _down_to_usage(answer: bytes | msgspec.Raw) -> Json | None:
    """Parses only the path to `usage`, since the rest may be megabytes of logprobs."""
    if (raw := as_object(answer)) is None:
        return None
    wrapped = {name: inner for name in WRAPPERS if name in raw and (inner := _down_to_usage(raw[name]))}
    return {**raw, **wrapped, **({"usage": msgspec.json.decode(raw["usage"])} if "usage" in raw else {})}

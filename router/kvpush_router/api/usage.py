"""Puts prefill's cache figures into an answer. Decode counts the KV that it was sent as cached."""

import msgspec

from kvpush_router.api.codecs.base import Codec, Json
from kvpush_router.api.raw_json import as_object
from kvpush_router.execution.sse import EVENT_END

WRAPPERS = ("message", "response")  # in which some events hold the answer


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

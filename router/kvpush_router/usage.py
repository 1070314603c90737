"""Puts prefill's cache figures into an answer. Decode cannot tell KV that it was sent from KV that was cached."""

from collections.abc import Iterable
from typing import Any

import msgspec

from kvpush_router.legs import EVENT_END

HINT = b'"cache'  # one search that rules out nearly every chunk
DETAILS = ("prompt_tokens_details", "input_tokens_details")
# Anthropic's three figures add up to the prompt, so they change together.
ANTHROPIC_FIGURES = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def mentions_cache(data: bytes) -> bool:
    """Generated text cannot match, since its quotation marks are escaped."""
    return b'"cached_tokens"' in data or b'"cache_read_input_tokens"' in data


def correct_json(data: bytes, prefill_usage: dict[str, Any]) -> bytes:
    try:
        answer = msgspec.json.decode(data, type=dict[str, Any])
    except msgspec.DecodeError:
        return data
    for holder in (answer, answer.get("response"), answer.get("message")):
        if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
            if "cache_read_input_tokens" in usage:
                _copy(ANTHROPIC_FIGURES, prefill_usage, usage)
            for name in DETAILS:
                if isinstance(usage.get(name), dict) and isinstance(prefill_usage.get(name), dict):
                    _copy(usage[name], prefill_usage[name], usage[name])
    return msgspec.json.encode(answer)


def _copy(names: Iterable[str], source: dict[str, Any], target: dict[str, Any]) -> None:
    target |= {name: source[name] for name in names if name in source and name in target}


def correct_events(events: bytes, prefill_usage: dict[str, Any]) -> bytes:
    def correct(event: bytes) -> bytes:
        name, marker, data = event.partition(b"data: ")
        return name + marker + correct_json(data, prefill_usage) if mentions_cache(data) else event

    return EVENT_END.join(map(correct, events.split(EVENT_END)))

"""The codec of Anthropic's /v1/messages."""

from collections.abc import Iterator
from typing import ClassVar

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import GeneratingCodec, Json, Prompt, copy_figures
from kvpush_router.api.codecs.conversation import Media, read_conversation
from kvpush_router.api.raw_json import NULL, Fields, as_object, as_word, objects_in
from kvpush_router.execution.sse import Event

# These three add up to the prompt's length, so they have to change together.
INPUT_FIGURES = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesCodec(GeneratingCodec):
    error_event_name: ClassVar = b"error"
    cache_field: ClassVar = b'"cache_read_input_tokens"'

    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body.parts("tools", "system"), body.fields.get("messages"), _media_in)

    def is_preamble(self, event: Event) -> bool:
        return event.name == b"message_start"

    def is_aborted(self, answer: bytes) -> bool:
        """vLLM has no stop reason for that, so the message, or its closing event, is left without one."""
        fields = as_object(answer) or {}
        kind = as_word(fields.get("type"))
        ending = as_object(fields.get("delta")) or {} if kind == "message_delta" else fields
        return kind in ("message", "message_delta") and ending.get("stop_reason", NULL) == NULL

    def correct_usage(self, answer: Json, prefill_usage: Json) -> None:
        message = answer.get("message", answer)  # the first event wraps the message
        usage = message.get("usage") if isinstance(message, dict) else None
        if isinstance(usage, dict) and "cache_read_input_tokens" in usage:
            copy_figures(prefill_usage, usage, INPUT_FIGURES)


def _media_in(message: Fields) -> Iterator[Media]:
    """Looks in a message's blocks, and in the blocks of each tool result among them."""
    for outer in objects_in(message.get("content")):
        for block in (outer, *objects_in(outer.get("content"))):
            source = as_object(block.get("source")) or {}
            if "url" in source:
                yield Media.at(source["url"])
            if "data" in source:
                yield Media(len(source["data"]))

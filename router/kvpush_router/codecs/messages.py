"""The codec of Anthropic's /v1/messages."""

from typing import ClassVar

from kvpush_router.codecs.base import GeneratingCodec, Json, Prompt, copy_figures
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.conversation import read_conversation
from kvpush_router.codecs.raw_json import NULL, as_object, as_word
from kvpush_router.codecs.sse import Event

# These three add up to the prompt's length, so they have to change together.
INPUT_FIGURES = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessagesCodec(GeneratingCodec):
    error_event_name: ClassVar = b"error"
    cache_field: ClassVar = b'"cache_read_input_tokens"'

    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body, ("tools", "system"), "messages")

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

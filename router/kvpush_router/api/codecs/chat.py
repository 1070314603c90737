"""The codec of OpenAI's /v1/chat/completions."""

from collections.abc import Iterator

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import GeneratingCodec, Prompt
from kvpush_router.api.codecs.conversation import Media, media_in_openai_parts, read_conversation
from kvpush_router.api.raw_json import Fields, as_object, as_string, objects_in
from kvpush_router.execution.sse import Event


class ChatCodec(GeneratingCodec):
    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body.parts("tools", "documents"), body.fields.get("messages"), _media_in)

    def is_preamble(self, event: Event) -> bool:
        """Each choice opens with its role, and no text."""
        choice = next(iter(objects_in((as_object(event.data) or {}).get("choices"))), {})
        delta = as_object(choice.get("delta")) or {}
        has_more = delta.keys() - {"role", "content"} or as_string(delta.get("content"))
        return "role" in delta and not has_more and not as_string(choice.get("finish_reason"))


def _media_in(message: Fields) -> Iterator[Media]:
    return media_in_openai_parts(objects_in(message.get("content")))

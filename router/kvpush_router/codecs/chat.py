"""The codec of OpenAI's /v1/chat/completions."""

from kvpush_router.codecs.base import GeneratingCodec, Prompt
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.conversation import read_conversation
from kvpush_router.codecs.raw_json import as_object, as_string, objects_in
from kvpush_router.codecs.sse import Event


class ChatCodec(GeneratingCodec):
    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body, ("tools", "documents"), "messages")

    def is_preamble(self, event: Event) -> bool:
        """Each choice opens with its role, and no text."""
        choice = next(iter(objects_in((as_object(event.data) or {}).get("choices"))), {})
        delta = as_object(choice.get("delta")) or {}
        has_more = delta.keys() - {"role", "content"} or as_string(delta.get("content"))
        return "role" in delta and not has_more and not as_string(choice.get("finish_reason"))

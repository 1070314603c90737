"""The codec of OpenAI's /v1/chat/completions."""

from collections.abc import Iterator

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import GeneratingCodec, Prompt
from kvpush_router.api.codecs.conversation import Media, media_in_openai_parts, read_conversation
from kvpush_router.api.raw_json import Fields, objects_in


class ChatCodec(GeneratingCodec):
    def read_prompt(self, body: Body) -> Prompt:
        return read_conversation(body.joined("tools", "documents"), body.fields.get("messages"), _media_in)


def _media_in(message: Fields) -> Iterator[Media]:
    return media_in_openai_parts(objects_in(message.get("content")))

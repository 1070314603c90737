"""The codec of the routes that generate several sequences from one request, and so are served by one engine."""

from typing import ClassVar

from kvpush_router.codecs.base import GeneratingCodec, Prompt, estimate_tokens, size_of
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.json_size import measure


class OneEngineCodec(GeneratingCodec):
    streams: ClassVar = False
    prompt_fields: ClassVar = ("messages", "questions", "items")  # each route has one list, with an entry a prompt

    def read_prompt(self, body: Body) -> Prompt:
        """Each route has fields of its own, so the whole body stands for the prompt."""
        parts = list(body.fields.values())
        count = max((measure(each).items for each in body.parts(*self.prompt_fields)), default=1)
        return Prompt(parts, estimate_tokens(size_of(parts)), count=count, is_one=False)

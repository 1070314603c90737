"""The codec of the routes that generate several sequences from one request, and so are served by one engine."""

from typing import ClassVar

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import GeneratingCodec, Prompt, estimate_tokens, size_of


class OneEngineCodec(GeneratingCodec):
    streams: ClassVar = False

    def read_prompt(self, body: Body) -> Prompt:
        """Each route has fields of its own, so the whole body stands for the prompt."""
        parts = list(body.fields.values())
        return Prompt(parts, estimate_tokens(size_of(parts)), is_one=False)

"""The codec of OpenAI's /v1/completions."""

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import GeneratingCodec, Prompt, estimate_tokens
from kvpush_router.api.raw_json import as_integer, first_two_items


class CompletionsCodec(GeneratingCodec):
    def read_prompt(self, body: Body) -> Prompt:
        """Reads `prompt`, which is a text, an array of token ids, or an array of several of either."""
        data = body.joined("prompt")
        items = first_two_items(data)
        if items is None:
            return Prompt(data, estimate_tokens(len(data)))
        one_per_number = data.count(b",") + 1
        if as_integer(items.first) is not None:
            return Prompt(data, one_per_number)
        inner = first_two_items(items.first)
        has_token_ids = inner is not None and as_integer(inner.first) is not None
        is_one_prompt = bool(items.first) and not items.second
        return Prompt(data, one_per_number if has_token_ids else estimate_tokens(len(data)), can_split=is_one_prompt)

    def needs_one_engine(self, body: Body) -> bool:
        return super().needs_one_engine(body) or bool(body.value("prompt_embeds"))

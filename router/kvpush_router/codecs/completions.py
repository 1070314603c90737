"""The codec of OpenAI's /v1/completions."""

from msgspec import Raw

from kvpush_router.codecs.base import GeneratingCodec, Prompt, estimate_tokens
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.json_size import WINDOW_BYTES, measure
from kvpush_router.codecs.raw_json import NULL, as_integer, first_two_items


class CompletionsCodec(GeneratingCodec):
    def read_prompt(self, body: Body) -> Prompt:
        prompt = self._read_texts(body)
        if first_two_items(embeds := body.fields.get("prompt_embeds", NULL)):
            prompt.count += measure(embeds).items - (not body.has("prompt"))
        return prompt

    def _read_texts(self, body: Body) -> Prompt:
        """Reads `prompt`, which is a text, an array of token ids, or an array of several of either."""
        data = body.fields.get("prompt", Raw(b""))
        items = first_two_items(data)
        if items is None:
            return Prompt([data], estimate_tokens(len(data)))
        if as_integer(items.first) is not None:
            return Prompt([data], _count_numbers(data))
        inner = first_two_items(items.first)
        has_token_ids = inner is not None and as_integer(inner.first) is not None
        tokens = _count_numbers(data) if has_token_ids else estimate_tokens(len(data))
        count = measure(data).items if items.second else 1
        return Prompt([data], tokens, count=count, is_one=bool(items.first) and count == 1)

    def needs_one_engine(self, body: Body) -> bool:
        return super().needs_one_engine(body) or body.has("prompt_embeds")


def _count_numbers(data: Raw) -> int:
    view = memoryview(data)
    return 1 + sum(bytes(view[at : at + WINDOW_BYTES]).count(b",") for at in range(0, len(view), WINDOW_BYTES))

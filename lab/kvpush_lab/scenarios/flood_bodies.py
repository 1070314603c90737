"""The costliest kinds of request body, each as large as asked and just within the limits on what is parsed."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass, replace

from kvpush_lab.scenarios.apis import Api
from kvpush_router import settings


@dataclass(frozen=True)
class Body:
    api: Api
    data: bytes
    is_gzip: bool = False
    status: int = 200


def _repeated(start: bytes, item: bytes, end: bytes, size: int, most_items: int) -> bytes:
    """Repeats the item up to its limit, and makes up the rest of the size with text."""
    items = item * min(most_items - 100, size // len(item))
    return start + items.removesuffix(b",") + end + b',"user":"' + b"a" * (size - len(items)) + b'"}'


def _completion(item: bytes) -> Callable[[int], Body]:
    return lambda size: Body(Api.COMPLETIONS, _repeated(b'{"prompt":[', item, b"]", size, settings.MAX_JSON_VALUES))


def _most_prompts(size: int) -> Body:
    prompt = b'"%s"' % (b"a" * (size // settings.MAX_SEQUENCES - 3))
    return Body(Api.COMPLETIONS, b'{"prompt":[%s]}' % b",".join([prompt] * settings.MAX_SEQUENCES))


def _too_many_prompts(size: int) -> Body:
    """It is refused, but only once it has been parsed."""
    return replace(_completion(b'"",')(size), status=400)


def _gzipped(body: Body) -> Body:
    return replace(body, data=gzip.compress(body.data), is_gzip=True)


def _chat(item: bytes, most_items: int) -> Callable[[int], Body]:
    return lambda size: Body(Api.CHAT, _repeated(b'{"messages":[', item, b"]", size, most_items))


def _image(size: int) -> Body:
    part = b'{"type":"image_url","image_url":{"url":"data:image/png;base64,' + b"A" * size + b'"},"uuid":"a"}'
    return Body(Api.CHAT, b'{"messages":[{"role":"user","content":[' + part + b"]}]}")


def _wide_text(size: int) -> Body:
    """One such character makes Python store each of the others in four bytes."""
    text = "\N{GRINNING FACE}".encode() + b"a word\\n" * (size // 8)
    return Body(Api.CHAT, b'{"messages":[{"role":"user","content":"' + text + b'"}]}')


def _extra_arguments(size: int) -> Body:
    names = b"".join(b'"%06d":0,' % number for number in range(min(settings.MAX_JSON_FIELDS - 100, size // 11)))
    start = b'{"prompt":"a","vllm_xargs":{' + names + b'"kv_transfer_params":0,"z":"'
    return Body(Api.COMPLETIONS, start + b"a" * (size - len(names)) + b'"}}')


KINDS: dict[str, Callable[[int], Body]] = {
    "text": lambda size: Body(Api.COMPLETIONS, b'{"prompt":"' + b"word " * (size // 5) + b'"}'),
    "escapes": lambda size: Body(Api.COMPLETIONS, b'{"prompt":"' + b'\\"\\\\\\u00e9' * (size // 10) + b'"}'),
    "wide_text": _wide_text,
    "image": _image,
    "token_ids": _completion(b"12345,"),
    "most_prompts": _most_prompts,
    "too_many_prompts": _too_many_prompts,
    "too_many_prompts_gzip": lambda size: _gzipped(_too_many_prompts(size)),
    "tiny_messages": _chat(b'{"role":"user"},', settings.MAX_MESSAGE_VALUES // 2),  # the most that are read
    "empty_messages": _chat(b"{},", settings.MAX_JSON_VALUES // 2),
    "extra_arguments": _extra_arguments,
}

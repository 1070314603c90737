"""Reads a prompt that is a list of messages, as chat, Responses and Messages all send.

It keeps only what reaches the model. Clients rewrite their history from turn to turn: they move `cache_control` marks,
turn a text into a list of one block, and change a billing line. The engine's cache is the same for all of those.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from kvpush_router.codecs.base import MAX_READ_BYTES, Prompt, estimate_tokens, size_of
from kvpush_router.codecs.body import Body
from kvpush_router.codecs.inline_data import with_data_hashed
from kvpush_router.codecs.raw_json import NULL
from kvpush_router.scheduling.prefixes import Turn
from kvpush_router.settings import MAX_MESSAGE_VALUES

MEDIA_TOKENS = 576  # a guess for each, since models make from dozens to thousands of tokens of one image
MESSAGE_END = b"\0" * 12  # stands for the few tokens that a chat template puts around a message
PARTS_FIELDS = ("content", "output")  # which hold a text, or a list of parts
# Media goes by its field, as vLLM makes a part's `type` optional. Anthropic's `source` has either a URL or data.
URL_FIELDS = ("image_url", "video_url", "audio_url", "file_url", "source")
INLINE_FIELDS = ("input_audio", "file", "file_data", "image_embeds", "audio_embeds", "video_embeds", "data")
UNSEEN_FIELDS = {"type", "id", "status", "cache_control", "annotations", "citations", "logprobs", "signature"}
BILLING_LINE, LONGEST_BILLING_LINE = "x-anthropic-billing-header", 512  # Claude Code's, which vLLM drops

_encode = msgspec.json.Encoder(order="sorted").encode


def read_conversation(body: Body, preface: Sequence[str], messages: str) -> Prompt:
    """Takes the names of fields. `preface` is what comes before the messages, such as the tools."""
    fields = [*body.parts(*preface), body.fields.get(messages, NULL)]
    if (values := _decode(body, fields)) is None:
        # Unread, it may hold remote media, so it is not split.
        return Prompt(fields, estimate_tokens(size_of(fields)), is_fixed=False)
    *before, items = values
    reader, turns = _Reader(), []
    for value in before:
        reader.read(value)
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:  # Responses takes a text
        if isinstance(item, dict) and item.get("role") not in ("system", "developer"):
            turns.append(Turn(reader.size, _is_answer(item)))
        reader.read(item)
        reader.add(MESSAGE_END)
    tokens = estimate_tokens(reader.size) + MEDIA_TOKENS * reader.media
    is_fixed = not (reader.has_remote_media or reader.cites_media)
    return Prompt(reader.pieces, tokens, turns, is_fixed=is_fixed, cites_media=reader.cites_media)


def _decode(body: Body, fields: Sequence[Raw]) -> list[Any] | None:
    """Returns None if that would take long or much memory, or if only the engine can judge them."""
    if any(body.has_more_values(each, MAX_MESSAGE_VALUES) for each in fields):
        return None
    if size_of(fields) > MAX_READ_BYTES:  # only media makes a real prompt so large
        shortened = [with_data_hashed(each) for each in fields]
        if sum(map(size_of, shortened)) > MAX_READ_BYTES:
            return None
        fields = [Raw(b"".join(pieces)) for pieces in shortened]
    try:
        return list(map(msgspec.json.decode, fields))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _is_answer(item: dict[str, Any]) -> bool:
    """In Responses, the model's reasoning and its tool calls are items of their own, with no role."""
    kind = item.get("type")
    is_models_item = isinstance(kind, str) and (kind == "reasoning" or kind.endswith("_call"))
    return is_models_item or item.get("role") == "assistant"


class _Reader:
    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.size = self.media = 0
        self.has_remote_media = False  # each engine would fetch it for itself, and two fetches may differ
        self.cites_media = False

    def add(self, piece: bytes) -> None:
        self.pieces.append(piece)
        self.size += len(piece)

    def read(self, value: Any, is_part: bool = False) -> None:
        if isinstance(value, str):
            if len(value) > LONGEST_BILLING_LINE or not value.startswith(BILLING_LINE):
                self.add(value.encode())
        elif isinstance(value, list):
            for item in value:
                self.read(item, is_part)
        elif isinstance(value, dict):
            self._read_object(value, is_part)

    def _read_object(self, fields: dict[str, Any], is_part: bool) -> None:
        has_media = False
        for name in sorted(fields.keys() - UNSEEN_FIELDS):
            if not (value := fields[name]):
                continue
            if is_part and (name in URL_FIELDS or name in INLINE_FIELDS):
                has_media |= self._read_media(name, value)
            elif isinstance(value, str) or (name in PARTS_FIELDS and isinstance(value, list)):
                self.read(value, is_part=True)
            else:
                self.add(_encode(value))
        if is_part and fields.get("uuid") is not None and not has_media and "text" not in fields:
            self.media, self.cites_media = self.media + 1, True

    def _read_media(self, name: str, value: Any) -> bool:
        """Adds a hash in its place, since its size says nothing about its tokens. Returns false if it is empty."""
        url = (value.get("url") if isinstance(value, dict) else value) if name in URL_FIELDS else None
        if name in URL_FIELDS and not (url or (isinstance(value, dict) and value.get("data"))):
            return False
        self.has_remote_media |= isinstance(url, str) and not url.startswith("data:")
        self.media += 1
        self.add(zlib.crc32(b"".join(with_data_hashed(_encode(value)))).to_bytes(4))
        return True

"""Reads a prompt that is a list of messages, as chat, Responses and Messages all send."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Raw

from kvpush_router.api.codecs.base import Prompt, estimate_tokens
from kvpush_router.api.json_size import has_more_values
from kvpush_router.api.raw_json import Fields, as_array, as_object, as_string
from kvpush_router.scheduling.prefixes import Turn
from kvpush_router.settings import MAX_MESSAGE_VALUES

URL_FIELDS = ("image_url", "video_url", "audio_url", "file_url")
INLINE_FIELDS = ("input_audio", "file", "file_data", "image_embeds", "audio_embeds", "video_embeds", "data")


class Media(NamedTuple):
    """An image, a sound, a video, a file or an embedding in a message."""

    size: int  # of its JSON, which says nothing about its tokens
    is_remote: bool = False  # each engine would fetch it for itself, and two fetches may differ

    @staticmethod
    def at(url: Raw) -> "Media":
        text = as_string(url)
        return Media(len(url), is_remote=text is not None and not text.startswith("data:"))


def read_conversation(preface: bytes, messages: Raw | None, media_in: Callable[[Fields], Iterable[Media]]) -> Prompt:
    """`preface` is what comes before the messages, such as the tools. `media_in` lists one message's media."""
    whole = bytes(messages or b"")
    if has_more_values(whole, MAX_MESSAGE_VALUES):
        # Reading so many would stall every other request. Unread, it may hold remote media, so it is not split.
        return Prompt(preface + whole, estimate_tokens(len(preface) + len(whole)), can_split=False)
    items = as_array(messages) or [Raw(whole)]  # Responses also takes one plain text
    offset, turns, media = len(preface), [], list[Media]()
    for item in items:
        if message := as_object(item):
            if (role := as_string(message.get("role"))) in ("user", "assistant"):
                turns.append(Turn(offset, is_answer=role == "assistant"))
            media += media_in(message)
        offset += len(item)
    data = b"".join([preface, *items])
    tokens = estimate_tokens(len(data) - sum(each.size for each in media))
    return Prompt(data, tokens, turns, can_split=not any(each.is_remote for each in media))


def media_in_openai_parts(parts: Iterable[Fields]) -> Iterator[Media]:
    """Lists the media in the content parts of chat and Responses. It goes by field, as vLLM makes `type` optional."""
    for part in parts:
        for name, value in part.items():
            if name in URL_FIELDS:  # either the URL itself, or an object that holds it
                yield Media.at((as_object(value) or {}).get("url", value))
            elif name in INLINE_FIELDS:
                yield Media(len(value))

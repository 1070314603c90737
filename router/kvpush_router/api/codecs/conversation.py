"""Reads a prompt that is a list of messages, as chat, Responses and Messages all send."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Raw

from kvpush_router.api.codecs.base import Prompt, estimate_tokens, size_of
from kvpush_router.api.json_size import has_more_values
from kvpush_router.api.raw_json import Fields, as_array, as_object, as_word
from kvpush_router.scheduling.prefixes import Turn
from kvpush_router.settings import MAX_MESSAGE_VALUES

MEDIA_TOKENS = 576  # a guess for each, since models make from dozens to thousands of tokens of one image
URL_FIELDS = ("image_url", "video_url", "audio_url", "file_url")
INLINE_FIELDS = ("input_audio", "file", "file_data", "image_embeds", "audio_embeds", "video_embeds", "data")


class Media(NamedTuple):
    """An image, a sound, a video, a file or an embedding in a message."""

    size: int  # of its JSON, which says nothing about its tokens
    is_remote: bool = False  # each engine would fetch it for itself, and two fetches may differ

    @staticmethod
    def at(url: Raw) -> "Media":
        start = bytes(memoryview(url)[:6])  # the rest may be many megabytes
        return Media(len(url), is_remote=start.startswith(b'"') and start != b'"data:')


def read_conversation(
    preface: list[Raw], messages: Raw | None, media_in: Callable[[Fields], Iterable[Media]]
) -> Prompt:
    """`preface` is what comes before the messages, such as the tools. `media_in` lists one message's media."""
    whole = messages or Raw(b"")
    if has_more_values(whole, MAX_MESSAGE_VALUES):
        # Reading so many would take long. Unread, it may hold remote media, so it is not split.
        return Prompt([*preface, whole], estimate_tokens(size_of(preface) + len(whole)), is_fixed=False)
    items = as_array(messages) or [whole]  # Responses also takes one plain text
    offset, turns, media = size_of(preface), [], list[Media]()
    for item in items:
        if message := as_object(item):
            if (role := as_word(message.get("role"))) in ("user", "assistant"):
                turns.append(Turn(offset, is_answer=role == "assistant"))
            media += media_in(message)
        offset += len(item)
    tokens = estimate_tokens(offset - sum(each.size for each in media)) + MEDIA_TOKENS * len(media)
    return Prompt([*preface, *items], tokens, turns, is_fixed=not any(each.is_remote for each in media))


def media_in_openai_parts(parts: Iterable[Fields]) -> Iterator[Media]:
    """Lists the media in the content parts of chat and Responses. It goes by field, as vLLM makes `type` optional."""
    for part in parts:
        for name, value in part.items():
            if name in URL_FIELDS:  # either the URL itself, or an object that holds it
                yield Media.at((as_object(value) or {}).get("url", value))
            elif name in INLINE_FIELDS:
                yield Media(len(value))

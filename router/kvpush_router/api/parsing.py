"""Reduces a request's body to what the router needs of it. It does no I/O, so it can run in another process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec
from msgspec import Raw

from kvpush_router.api.body import Body
from kvpush_router.api.codecs.base import LEG_FIELDS, Codec
from kvpush_router.api.raw_json import Fields
from kvpush_router.scheduling.request import RequestFacts


@dataclass
class Summary:
    facts: RequestFacts
    is_streamed: bool
    leg_fields: dict[str, bytes]  # those that may differ between the request's legs


def parse_body(codec: Codec, raw: bytes, path_parameters: Mapping[str, str]) -> tuple[Summary, Iterator[bytes | Raw]]:
    """Also returns the fields that all legs share, as JSON with no braces. Raises BadRequest."""
    body = Body(raw if raw or codec.generates else b"{}")
    facts, is_streamed = codec.read(body, path_parameters), bool(body.value("stream"))
    facts.can_resume &= is_streamed
    leg_fields = {name: bytes(body.option(name)) for name in LEG_FIELDS if name in body.fields}
    shared = {name: value for name, value in body.fields.items() if name not in leg_fields}
    return Summary(facts, is_streamed, leg_fields), _encode_without_copies(shared)


def _encode_without_copies(fields: Fields) -> Iterator[bytes | Raw]:
    for number, (name, value) in enumerate(fields.items()):
        yield b"," * bool(number) + msgspec.json.encode(name) + b":"
        yield value

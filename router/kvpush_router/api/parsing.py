"""Reduces a request's body to what the router needs of it. It does no I/O, so it can run in another process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import msgspec
from msgspec import Raw

from kvpush_router.api.body import TRANSFER_FIELDS, Body
from kvpush_router.api.codecs.base import LEG_FIELDS, Codec
from kvpush_router.api.raw_json import Fields, as_object
from kvpush_router.scheduling.request import RequestFacts

Shared = dict[str, Raw | Fields]


@dataclass
class Summary:
    facts: RequestFacts
    is_streamed: bool
    leg_fields: dict[str, bytes]  # those that may differ between the request's legs


def parse_body(codec: Codec, raw: bytes, path_parameters: Mapping[str, str]) -> tuple[Summary, Shared]:
    """Also returns the fields that all legs share. Raises BadRequest."""
    body = Body(raw if raw or codec.generates else b"{}")
    facts, is_streamed = codec.read(body, path_parameters), bool(body.value("stream"))
    facts.can_resume &= is_streamed
    leg_fields = {name: bytes(body.option(name)) for name in LEG_FIELDS if name in body.fields}
    shared: Shared = {name: value for name, value in body.fields.items() if name not in leg_fields}
    extra = as_object(body.fields.get("vllm_xargs"))  # vLLM reads transfer parameters from there too
    if extra and not extra.keys().isdisjoint(TRANSFER_FIELDS):
        for name in TRANSFER_FIELDS:
            extra.pop(name, None)
        shared["vllm_xargs"] = extra
    return Summary(facts, is_streamed, leg_fields), shared


def encode_fields(fields: Shared | Fields) -> Iterator[bytes | Raw]:
    """Yields the fields as JSON with no braces, and copies no value."""
    for number, (name, value) in enumerate(fields.items()):
        yield b"," * bool(number) + msgspec.json.encode(name) + b":"
        yield from [value] if isinstance(value, Raw) else chain([b"{"], encode_fields(value), [b"}"])

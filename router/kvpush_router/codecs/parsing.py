"""Reduces a request's body to what the router needs of it. It does no I/O, so it can run in another process."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import msgspec
from msgspec import Raw

from kvpush_router.codecs import isolation
from kvpush_router.codecs.base import LEG_FIELDS, Codec
from kvpush_router.codecs.body import TRANSFER_FIELDS, Body
from kvpush_router.codecs.envelope import Envelope
from kvpush_router.codecs.json_size import JsonSize
from kvpush_router.codecs.raw_json import NULL, Fields, as_code, as_object, as_string
from kvpush_router.errors import BadRequest
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.settings import MAX_OPTION_BYTES

TRUE = {"true", "1", "1.0", "t", "y", "yes", "on"}  # as vLLM reads a boolean
Shared = dict[str, Raw | Fields]
Pieces = list[bytes]  # a body, in parts that its legs share so that it is never copied


@dataclass
class Summary:
    facts: RequestFacts
    is_streamed: bool
    leg_fields: dict[str, bytes]  # those that may differ between the request's legs
    model: str | None = None


def parse_body(codec: Codec, raw: bytes, envelope: Envelope, size: JsonSize | None = None) -> tuple[Summary, Shared]:
    """Also returns the fields that all legs share. `size` saves measuring it again. Raises BadRequest."""
    body = Body(raw if raw or codec.generates else b"{}", size)
    shared: Shared = {name: body.as_sent(value) for name, value in body.fields.items() if name not in LEG_FIELDS}
    if tenant := envelope.tenant:
        if envelope.isolates_caches and codec.generates:
            shared["cache_salt"] = body.fields["cache_salt"] = isolation.cache_salt(tenant, body)
        shared |= isolation.with_own_media_ids(tenant, body)  # on any route, since /tokenize caches media too
        shared.pop("priority", None)  # on an engine, it would pass other tenants' requests
    extra = as_object(body.fields.get("vllm_xargs"))  # vLLM reads transfer parameters from there too
    if extra and not extra.keys().isdisjoint(TRANSFER_FIELDS):
        shared["vllm_xargs"] = {name: body.as_sent(each) for name, each in extra.items() if name not in TRANSFER_FIELDS}

    facts, is_streamed = (
        codec.read(body, envelope),
        codec.streams and str(body.value("stream")).lower() in TRUE,
    )
    if facts.stored_id and not isolation.may_use_stored(tenant, facts.stored_id):
        raise BadRequest("No response has that id.", 404)
    facts.can_resume &= is_streamed
    facts.tenant = envelope.tenant
    facts.priority = (as_code(body.fields.get("priority")) or 0) if envelope.priority is None else envelope.priority
    leg_fields = {name: bytes(body.as_sent(body.option(name))) for name in LEG_FIELDS if name in body.fields}
    model = body.fields.get("model", NULL)
    name = as_string(model) if len(model) < MAX_OPTION_BYTES else ""
    facts.model = name or ""
    return Summary(facts, is_streamed, leg_fields, name), shared


def encode_fields(fields: Shared | Fields) -> Iterator[bytes | Raw]:
    """Yields the fields as JSON with no braces, and copies no value."""
    for number, (name, value) in enumerate(fields.items()):
        yield b"," * bool(number) + msgspec.json.encode(name) + b":"
        yield from [value] if isinstance(value, Raw) else chain([b"{"], encode_fields(value), [b"}"])

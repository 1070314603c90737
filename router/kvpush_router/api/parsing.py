"""Reduces a request's body to what the router needs of it. It does no I/O, so it can run in another process."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain

import msgspec
from msgspec import Raw

from kvpush_router.api.body import TRANSFER_FIELDS, Body
from kvpush_router.api.codecs.base import LEG_FIELDS, Codec
from kvpush_router.api.raw_json import Fields, as_code, as_object
from kvpush_router.scheduling.request import RequestFacts

TRUE = {"true", "1", "1.0", "t", "y", "yes", "on"}  # as vLLM reads a boolean
Shared = dict[str, Raw | Fields]


@dataclass(slots=True)
class Envelope:
    """What is known of a request beside its body."""

    path_parameters: Mapping[str, str] = field(default_factory=dict)
    tenant: str = ""
    isolates_caches: bool = False
    priority: int | None = None  # from its header, which goes before the field


@dataclass
class Summary:
    facts: RequestFacts
    is_streamed: bool
    leg_fields: dict[str, bytes]  # those that may differ between the request's legs


def parse_body(codec: Codec, raw: bytes, envelope: Envelope) -> tuple[Summary, Shared]:
    """Also returns the fields that all legs share. Raises BadRequest."""
    body = Body(raw if raw or codec.generates else b"{}")
    salt = _tenants_salt(envelope.tenant, body) if envelope.isolates_caches and codec.generates else None
    shared: Shared = {name: body.as_sent(value) for name, value in body.fields.items() if name not in LEG_FIELDS}
    if salt:
        shared["cache_salt"] = body.fields["cache_salt"] = salt
    if envelope.tenant:
        shared.pop("priority", None)  # on an engine, it would pass other tenants' requests
    extra = as_object(body.fields.get("vllm_xargs"))  # vLLM reads transfer parameters from there too
    if extra and not extra.keys().isdisjoint(TRANSFER_FIELDS):
        shared["vllm_xargs"] = {name: body.as_sent(each) for name, each in extra.items() if name not in TRANSFER_FIELDS}

    facts, is_streamed = (
        codec.read(body, envelope.path_parameters),
        codec.streams and str(body.value("stream")).lower() in TRUE,
    )
    facts.can_resume &= is_streamed
    facts.tenant = envelope.tenant
    facts.priority = (as_code(body.fields.get("priority")) or 0) if envelope.priority is None else envelope.priority
    leg_fields = {name: bytes(body.as_sent(body.option(name))) for name in LEG_FIELDS if name in body.fields}
    return Summary(facts, is_streamed, leg_fields), shared


def _tenants_salt(tenant: str, body: Body) -> Raw:
    """The client's own salt is hashed in, so it still divides that tenant's cache, and can reach no other's."""
    digest = hashlib.sha256(tenant.encode() + b"\0")
    if body.has("cache_salt"):
        digest.update(memoryview(body.as_sent(body.fields["cache_salt"])))
    return Raw(msgspec.json.encode(digest.hexdigest()))


def encode_fields(fields: Shared | Fields) -> Iterator[bytes | Raw]:
    """Yields the fields as JSON with no braces, and copies no value."""
    for number, (name, value) in enumerate(fields.items()):
        yield b"," * bool(number) + msgspec.json.encode(name) + b":"
        yield from [value] if isinstance(value, Raw) else chain([b"{"], encode_fields(value), [b"}"])

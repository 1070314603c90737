"""Keeps what one tenant leaves on an engine from every other: cached prompts, media, and stored responses."""

import hashlib
import re

import msgspec
from msgspec import Raw

from kvpush_router.codecs.body import Body
from kvpush_router.codecs.conversation import PARTS_FIELDS
from kvpush_router.codecs.raw_json import NULL, as_array, as_object, as_string
from kvpush_router.errors import BadRequest
from kvpush_router.settings import MAX_MESSAGE_VALUES

MESSAGES_FIELDS = ("messages", "input")
MOST_SEARCHED_VALUES = 10 * MAX_MESSAGE_VALUES
ATTEMPT_ID_LENGTH = 32
SIGNS_OF_A_UUID = re.compile(rb"uuid"), re.compile(rb"\\u00")  # a field's name may be written in escapes


def cache_salt(tenant: str, body: Body) -> Raw:
    """The client's own salt is hashed in, so it still divides that tenant's cache, and can reach no other's."""
    return _scoped(tenant, body.as_sent(body.fields["cache_salt"]) if body.has("cache_salt") else b"")


def with_own_media_ids(tenant: str, body: Body) -> dict[str, Raw]:
    """Returns the fields that have media with a `uuid`, with each made the tenant's own. Raises BadRequest.

    vLLM looks media up by that id alone, so another tenant could otherwise use it, or put its own there first.
    """
    changed = {}
    for name in MESSAGES_FIELDS:
        if name in body.fields and any(sign.search(memoryview(body.fields[name])) for sign in SIGNS_OF_A_UUID):
            if body.has_more_values(body.fields[name], MOST_SEARCHED_VALUES):
                raise BadRequest(f"The request's {name} has more than {MOST_SEARCHED_VALUES:,} JSON values.", 413)
            if rewritten := _scope_uuids(tenant, body, body.fields[name]):
                changed[name] = _encoded(rewritten)
    return changed


def _scope_uuids(tenant: str, body: Body, value: Raw) -> object:
    """Returns None if there is none in the value. It follows only messages and their parts, and not a tool's data.

    The result holds the client's bytes, and is left to be encoded once, so that large media is copied only once.
    """
    opening = bytes(memoryview(value)[:1])
    if opening == b"[":
        items = as_array(value) or []
        new = [_scope_uuids(tenant, body, item) for item in items]
        return [each or body.as_sent(old) for each, old in zip(new, items, strict=True)] if any(new) else None
    if opening != b"{":
        return None
    if (fields := as_object(value)) is None:  # vLLM's parser may accept it, and so find a uuid that was missed here
        raise BadRequest("A field's name in the request's messages is not UTF-8.")
    lists = (name for name in PARTS_FIELDS if bytes(memoryview(fields.get(name, NULL))[:1]) == b"[")
    changes = {name: inner for name in lists if (inner := _scope_uuids(tenant, body, fields[name]))}
    if fields.get("uuid", NULL) != NULL:
        uuid = body.as_sent(fields["uuid"])
        changes["uuid"] = _scoped(tenant, uuid if (text := as_string(uuid)) is None else text.encode())
    return {name: body.as_sent(each) for name, each in fields.items()} | changes if changes else None


def owned_id(tenant: str, attempt_id: str) -> str:
    """Returns the id to store a response under. It ends with a mark of its tenant, which any router can check."""
    return attempt_id + hashlib.sha256(f"{tenant}\0{attempt_id}".encode()).hexdigest()[:16] if tenant else attempt_id


def may_use_stored(tenant: str, stored_id: str) -> bool:
    """An id with no mark was stored with no tenant. To change or drop a mark gives an id that no engine has."""
    if not tenant or len(stored_id) <= ATTEMPT_ID_LENGTH:
        return True
    return stored_id == owned_id(tenant, stored_id[:ATTEMPT_ID_LENGTH])


def _scoped(tenant: str, value: Raw | bytes) -> Raw:
    digest = hashlib.sha256(tenant.encode() + b"\0")
    digest.update(memoryview(value))
    return _encoded(digest.hexdigest())


def _encoded(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))

"""A request's JSON body, parsed at its top level only.

Every value stays the client's own bytes, so key order, number formats and unknown fields reach the engines untouched.
"""

import codecs
from typing import Any

import msgspec

from kvpush_router.api.errors import BadRequest
from kvpush_router.api.json_size import is_nested_deeper
from kvpush_router.api.raw_json import Fields
from kvpush_router.settings import MAX_JSON_DEPTH

# Only the router may set these: they choose where an engine connects, and which KV a request gets.
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
ROUTERS_OWN_FIELDS = (*TRANSFER_FIELDS, "request_id")

_decode_fields = msgspec.json.Decoder(Fields).decode


class Body:
    def __init__(self, raw: bytes) -> None:
        """Raises BadRequest unless `raw` is a JSON object. The fields that only the router may set are dropped."""
        self.fields = _parse(raw)
        for name in ROUTERS_OWN_FIELDS:
            self.fields.pop(name, None)
        if isinstance(extra := self.value("vllm_xargs"), dict):
            kept = {name: value for name, value in extra.items() if name not in TRANSFER_FIELDS}
            self.fields["vllm_xargs"] = msgspec.Raw(msgspec.json.encode(kept))

    def value(self, name: str) -> Any:
        """Parses one field in full. Returns None if it is absent."""
        try:
            return msgspec.json.decode(self.fields[name]) if name in self.fields else None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequest(f"The field {name} is not valid JSON: {error}") from error

    def joined(self, *names: str) -> bytes:
        """Returns the bytes of those fields, one after the other."""
        return b"".join([self.fields.get(name, b"") for name in names])


def _parse(raw: bytes) -> Fields:
    too_deep = f"The request's JSON is nested more than {MAX_JSON_DEPTH} levels deep."
    try:
        fields = _decode_fields(raw.removeprefix(codecs.BOM_UTF8))
    except RecursionError as error:
        raise BadRequest(too_deep) from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The request's body is not a JSON object: {error}") from error
    if is_nested_deeper(raw, MAX_JSON_DEPTH):
        raise BadRequest(too_deep)
    return fields

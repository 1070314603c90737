"""A request's JSON body, checked against the limits and parsed at its top level only.

Every value stays the client's own bytes, so key order, number formats and unknown fields reach the engines untouched.
"""

import codecs
from typing import Any

import msgspec
from msgspec import Raw

from kvpush_router import settings
from kvpush_router.codecs.json_size import JsonSize, count_marks, has_more_values, measure
from kvpush_router.codecs.lenient_json import MaskedJson
from kvpush_router.codecs.raw_json import NULL, Fields
from kvpush_router.errors import BadRequest

# Only the router may set these: they choose where an engine connects, which KV a request gets, and what it resumes.
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
ROUTERS_OWN_FIELDS = (*TRANSFER_FIELDS, "request_id")
WITHIN_EVERY_COUNT_BYTES = 2**20  # a body of this size can break no limit but that of depth

_decode_object = msgspec.json.Decoder(Fields).decode


class Body:
    def __init__(self, raw: bytes, size: JsonSize | None = None) -> None:
        """Raises BadRequest unless `raw` is a JSON object. It drops the fields that only the router may set."""
        if size is None and (len(raw) > WITHIN_EVERY_COUNT_BYTES or count_marks(raw, b"[{") > settings.MAX_JSON_DEPTH):
            size = measure(raw)
        if size:
            _check_size(size)
        self._most_values = size.values if size else len(raw)
        self._lenient: MaskedJson | None = None
        try:
            self.fields = _decode_fields(raw)
        except BadRequest:
            self._lenient = MaskedJson(raw)
            self.fields = _decode_fields(self._lenient.masked)
        for name in ROUTERS_OWN_FIELDS:
            self.fields.pop(name, None)

    def as_sent(self, value: Raw) -> Raw:
        """Returns the client's own bytes of a value at any depth. Only those may go to an engine."""
        return self._lenient.original_of(value) if self._lenient else value

    def has(self, name: str) -> bool:
        return self.fields.get(name, NULL) != NULL

    def has_more_values(self, part: Raw, most_values: int) -> bool:
        return self._most_values > most_values and has_more_values(part, most_values)

    def option(self, name: str) -> Raw:
        """Returns a field that is small in any real request. It reads as null if it is absent."""
        if len(raw := self.fields.get(name, NULL)) > settings.MAX_OPTION_BYTES:
            raise BadRequest(f"The field {name} is longer than {settings.MAX_OPTION_BYTES:,} bytes.")
        return raw

    def value(self, name: str) -> Any:
        """Parses an option in full."""
        try:
            return msgspec.json.decode(self.option(name)) if name in self.fields else None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise BadRequest(f"The field {name} is not valid JSON: {error}") from error

    def parts(self, *names: str) -> list[Raw]:
        """Returns the bytes of those of the fields that are there."""
        return [self.fields[name] for name in names if name in self.fields]


def _decode_fields(raw: bytes) -> Fields:
    try:
        return _decode_object(memoryview(raw)[len(codecs.BOM_UTF8) * raw.startswith(codecs.BOM_UTF8) :])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadRequest(f"The request's body is not a JSON object: {error}") from error


def _check_size(size: JsonSize) -> None:
    if size.depth > settings.MAX_JSON_DEPTH:
        raise BadRequest(f"The request's JSON is nested more than {settings.MAX_JSON_DEPTH} levels deep.")
    for count, most, what in (
        (size.values, settings.MAX_JSON_VALUES, "values"),
        (size.fields, settings.MAX_JSON_FIELDS, "fields"),
        (size.name_bytes, settings.MAX_FIELD_NAME_BYTES, "bytes of field names"),
    ):
        if count > most:
            raise BadRequest(f"The request's JSON has more than {most:,} {what}.", 413)

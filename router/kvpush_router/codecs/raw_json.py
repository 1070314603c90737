"""Parses JSON one level at a time, leaving the values below that level as unparsed bytes.

The router needs little of a request, and engines are the judges of the rest. So a value of an unexpected type is no
error here: it reads as empty, and the engine then answers for it.
"""

from collections.abc import Callable
from typing import TypeVar

import msgspec
from msgspec import Raw

T = TypeVar("T")
Fields = dict[str, Raw]
NULL = Raw(b"null")


class _FirstTwo(msgspec.Struct, array_like=True):
    """The start of an array. The parser skips the remaining items, and allocates nothing for them."""

    first: Raw = Raw()
    second: Raw = Raw()


def _lenient(decode: Callable[[Raw | bytes], T]) -> Callable[[Raw | bytes | None], T | None]:
    def read(value: Raw | bytes | None) -> T | None:
        try:
            return decode(value) if value else None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    return read


as_object = _lenient(msgspec.json.Decoder(Fields).decode)
as_array = _lenient(msgspec.json.Decoder(list[Raw]).decode)
as_string = _lenient(msgspec.json.Decoder(str).decode)
as_code = _lenient(msgspec.json.Decoder(int, strict=False).decode)  # also a number in a string
as_integer = _lenient(msgspec.json.Decoder(int).decode)
first_two_items = _lenient(msgspec.json.Decoder(_FirstTwo).decode)


def objects_in(value: Raw | None) -> list[Fields]:
    """Returns the objects in an array. A lone object counts as an array of one."""
    return [fields for item in as_array(value) or [value or NULL] if (fields := as_object(item))]


def as_word(value: Raw | None) -> str | None:
    """Reads a string that is only of interest if it is short, such as a role."""
    return as_string(value) if value and len(value) <= 128 else None

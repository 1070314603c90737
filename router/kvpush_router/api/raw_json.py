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

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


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
as_integer = _lenient(msgspec.json.Decoder(int).decode)
first_two_items = _lenient(msgspec.json.Decoder(_FirstTwo).decode)


def objects_in(array: Raw | None) -> list[Fields]:
    """Returns those items of an array that are objects."""
    return [fields for item in as_array(array) or () if (fields := as_object(item))]


def is_nested_deeper(valid_json: bytes, most_levels: int) -> bool:
    """Measures the nesting of JSON that a parser has accepted, because the parser has no limit to set.

    The result is exact. With the escapes removed, quotation marks alternate between opening and closing a string, so
    the brackets outside strings are known. Each pass then removes the innermost level of those.
    """
    if valid_json.count(b"[") + valid_json.count(b"{") <= most_levels:
        return False
    unescaped = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE).split(b'"')[::2])
    for _ in range(most_levels):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)

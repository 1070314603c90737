"""Measures the nesting and the number of values of JSON that a parser has accepted, without building any of it.

The parser has no such limits to set, and building millions of tiny values would cost far more memory than their bytes.
The measures are exact. With the escapes removed, quotation marks alternate between opening and closing a string, so it
is known which brackets and commas lie outside strings.
"""

from collections.abc import Iterator

WINDOW_BYTES = 2**16

_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


def is_nested_deeper(valid_json: bytes, most_levels: int) -> bool:
    if valid_json.count(b"[") + valid_json.count(b"{") <= most_levels:
        return False
    brackets = b"".join(_outside_strings(valid_json, b"[]{}"))
    for _ in range(most_levels):
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
    return bool(brackets)


def has_more_values(valid_json: bytes, most_values: int) -> bool:
    """Counts one value for each comma, array and object."""
    if sum(map(valid_json.count, (b",", b"[", b"{"))) <= most_values:
        return False  # even with those in strings counted
    values = 0
    return any((values := values + len(marks)) > most_values for marks in _outside_strings(valid_json, b"[{,"))


def _outside_strings(valid_json: bytes, wanted: bytes) -> Iterator[bytes]:
    """Yields those of the wanted characters that are not in a string, a window at a time, with braces as brackets."""
    unescaped = valid_json.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_ONE_KIND_OF_BRACKET, bytes(set(range(256)) - set(wanted + b'"')))
    starts_in_string = 0
    for start in range(0, len(marks), WINDOW_BYTES):
        parts = marks[start : start + WINDOW_BYTES].split(b'"')
        yield b"".join(parts[starts_in_string::2])
        starts_in_string = (starts_in_string + len(parts) - 1) % 2

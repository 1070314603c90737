"""Measures JSON without building any of it.

The parser has no such limits to set, and building millions of tiny values would cost far more memory than their bytes.
With the escapes removed, quotation marks alternate between opening and closing a string, so it is known which brackets,
commas and colons lie outside strings. For valid JSON the measures are exact.
"""

from dataclasses import dataclass

import numpy as np
from msgspec import Raw

WINDOW_BYTES = 2**16  # the most that is copied at a time

_IS_MARK = np.isin(np.arange(256), list(b"[]{},:"))
_DEPTH_CHANGE = np.isin(np.arange(256), list(b"[{")).astype(int) - np.isin(np.arange(256), list(b"]}"))


@dataclass
class JsonSize:
    depth: int = 0
    values: int = 0  # one for each comma, array and object
    fields: int = 0
    name_bytes: int = 0  # of all the fields, with the quotation marks and spaces around them


def measure(json: bytes | Raw) -> JsonSize:
    size, view = JsonSize(), memoryview(json)
    depth, last_mark, is_in_string, is_escaped = 0, 0, False, False
    for start in range(0, len(view), WINDOW_BYTES):
        window = view[start : start + WINDOW_BYTES].tobytes()
        window = (b"_" + window[1:] if is_escaped else window).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        is_escaped = window.endswith(b"\\")
        if is_in_string and b'"' not in window:
            continue
        characters = np.frombuffer(window, np.uint8)
        in_string = np.logical_xor.accumulate(characters == ord('"')) ^ is_in_string
        is_in_string = bool(in_string[-1])
        places = np.flatnonzero(_IS_MARK[characters] & ~in_string)
        if not len(places):
            continue
        marks = characters[places]
        changes, is_colon = _DEPTH_CHANGE[marks], marks == ord(":")
        depths = depth + changes.cumsum()
        size.depth = max(size.depth, int(depths.max()))
        size.values += int(((changes > 0) | (marks == ord(","))).sum())
        size.fields += int(is_colon.sum())
        size.name_bytes += int(np.diff(start + places, prepend=last_mark)[is_colon].sum())
        depth, last_mark = int(depths[-1]), start + int(places[-1])
    return size


def count_marks(json: bytes, marks: bytes) -> int:
    """Counts those characters, in strings too. It is a quick upper bound."""
    return sum(map(json.count, marks))


def has_more_values(json: Raw, most_values: int) -> bool:
    if len(json) <= most_values or (len(json) <= 2**20 and count_marks(bytes(json), b",[{") <= most_values):
        return False
    return measure(json).values > most_values

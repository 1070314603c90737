"""Measures JSON without building any of it.

The parser has no such limits to set, and building millions of tiny values would cost far more memory than their bytes.
The quotation marks that are not escaped alternate between opening and closing a string, so it is known which
brackets, commas and colons lie outside strings. For valid JSON the measures are exact.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

WINDOW_BYTES = 2**17  # the most that is looked at in one go, which bounds the memory that measuring takes
FEW_BYTES = 2**13  # for which calling numpy costs more than it saves
Places = NDArray[np.intp]

_IS_MARK = np.isin(np.arange(256), list(b"[]{},:"))
_DEPTH_CHANGE = np.isin(np.arange(256), list(b"[{")).astype(int) - np.isin(np.arange(256), list(b"]}"))


@dataclass
class JsonSize:
    depth: int = 0
    values: int = 0  # one for each comma, array and object
    fields: int = 0
    name_bytes: int = 0  # of all the fields, with the quotation marks and spaces around them
    items: int = 1  # in the outermost array or object


def measure(json: bytes | Raw, most_values: float = math.inf) -> JsonSize:
    """It stops early once it has seen more than `most_values`."""
    size, depth, last_mark = JsonSize(), 0, 0
    characters = np.frombuffer(memoryview(json), np.uint8)
    for outside in _places_outside_strings(characters):
        if not len(places := outside[_IS_MARK[characters[outside]]]):
            continue
        marks = characters[places]
        changes, is_colon, is_comma = _DEPTH_CHANGE[marks], marks == ord(":"), marks == ord(",")
        depths = depth + changes.cumsum()
        size.depth = max(size.depth, int(depths.max()))
        size.values += int(np.count_nonzero((changes > 0) | is_comma))
        size.items += int(np.count_nonzero((depths == 1) & is_comma))
        size.fields += int(np.count_nonzero(is_colon))
        size.name_bytes += int((places - np.append(last_mark, places[:-1]))[is_colon].sum())
        depth, last_mark = int(depths[-1]), int(places[-1])
        if size.values > most_values:
            break
    return size


def _places_outside_strings(characters: NDArray[np.uint8]) -> Iterator[Places]:
    """Yields them a window at a time. Most of a prompt is in strings, and costs only the search for their ends."""
    start, is_in_string = 0, False
    while start < len(characters):
        window = characters[start : start + WINDOW_BYTES]
        # The window's end is treated as one more quotation mark, to learn whether it cuts an escape in two.
        quotes = np.append(np.flatnonzero(window == ord('"')), len(window))
        is_escaped = _are_escaped(quotes, np.flatnonzero(window == ord("\\")))
        quotes = quotes[:-1][~is_escaped[:-1]]
        every_other = slice(int(is_in_string), None, 2)
        ends = np.append(quotes, len(window))[every_other]
        lengths = ends - np.append(0, quotes + 1)[every_other]
        yield start + np.repeat(ends - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        start, is_in_string = start + len(window) + int(is_escaped[-1]), is_in_string ^ bool(len(quotes) % 2)


def _are_escaped(places: Places, backslashes: Places) -> NDArray[np.bool_]:
    """Whether each place follows an odd number of backslashes."""
    before = backslashes.searchsorted(places)
    # A backslash's place less its number is the same along a run of them, and so is that of the place after the run.
    run_starts = (backslashes - np.arange(len(backslashes))).searchsorted(places - before)
    return np.asarray((before - run_starts) % 2, bool)


def count_marks(json: bytes | Raw, marks: bytes) -> int:
    """Counts those characters, in strings too. It is a quick upper bound."""
    if len(json) <= FEW_BYTES:
        return sum(map(bytes(json).count, marks))
    characters = np.frombuffer(memoryview(json), np.uint8)
    return int(sum(np.count_nonzero(characters == mark) for mark in marks))


def has_more_values(json: bytes | Raw, most_values: int) -> bool:
    if len(json) <= most_values or (len(json) <= 2**20 and count_marks(json, b",[{") <= most_values):
        return False
    return measure(json, most_values).values > most_values

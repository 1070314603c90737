"""Reads the JSON that Python's parser accepts and the standard does not: NaN, Infinity, and half of a surrogate pair.

vLLM uses Python's parser, and clients do send these. The router's parser refuses them. So it is given a copy in which
each is masked by something valid of the same length, and the engines get the client's bytes from the same places.
"""

import re

import numpy as np
from msgspec import Raw

MASKS = (
    (re.compile(rb"NaN(?=\s*+[,\]}])"), b"111"),
    (re.compile(rb"Infinity(?=\s*+[,\]}])"), b"11111111"),
    # A second half with no first, and then a first with no second. Whole pairs stay, as they are in a prompt's hash.
    (re.compile(rb"\\u[dD][c-fC-F](?<!(?<!\\)\\u[dD][89abAB]..\\u..)"), rb"\\u25"),
    (re.compile(rb"\\u[dD][89abAB](?!..\\u[dD][c-fC-F])"), rb"\\u25"),
)


class MaskedJson:
    def __init__(self, original: bytes) -> None:
        self._original = self.masked = original
        for pattern, mask in MASKS:
            self.masked = pattern.sub(mask, self.masked)

    def original_of(self, part: Raw) -> Raw:
        """`part` comes from parsing `masked`. The parser copies nothing, so its address gives its place."""
        start = _address(part) - _address(self.masked)
        assert 0 <= start <= len(self.masked) - len(part)
        return Raw(memoryview(self._original)[start : start + len(part)])


def _address(data: Raw | bytes) -> int:
    return np.frombuffer(memoryview(data), np.uint8).ctypes.data

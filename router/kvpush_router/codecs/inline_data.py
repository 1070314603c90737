"""Replaces the base64 data in JSON with its hash, so that a body of large images can be decoded in little memory."""

import re
import zlib

from msgspec import Raw

# A long run of base64 that begins a string, or follows a data URL's comma. Some encoders escape its +, / and =.
_DATA = re.compile(rb'[",](?=[\w+/=\\]{4096})((?:[\w+/=]++|\\[/nru])++)')


def with_data_hashed(json: Raw | bytes) -> list[memoryview]:
    """Returns the JSON in pieces, and copies none of it. Doing it twice changes nothing more."""
    view, start, pieces = memoryview(json), 0, []
    for data in _DATA.finditer(view):
        digest = b"%08x" % zlib.crc32(view[data.start(1) : data.end()])
        pieces += [view[start : data.start(1)], memoryview(digest)]
        start = data.end()
    return [*pieces, view[start:]]

"""Decodes the API server's JSON, which may be nested more deeply than any of Python's parsers can follow."""

import re

import msgspec

from kvpush_common.kinds import Manifest

KEPT_DEPTH = 100  # far beyond that of a resource which the operator accepts
TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[][{}]')  # strings, and the brackets outside them


def decode_object(data: bytes) -> Manifest:
    """In an object that is too deep to decode, whatever lies below `KEPT_DEPTH` becomes null."""
    try:
        return msgspec.json.decode(data, type=Manifest)
    except RecursionError:
        return msgspec.json.decode(_cut(data), type=Manifest)


def _cut(data: bytes) -> bytes:
    kept, depth, start = [], 0, 0
    for token in TOKENS.finditer(data):
        if token[0] in (b"[", b"{"):
            if (depth := depth + 1) == KEPT_DEPTH + 1:
                kept += [data[start : token.start()], b"null"]
        elif token[0] in (b"]", b"}") and (depth := depth - 1) == KEPT_DEPTH:
            start = token.end()
    return b"".join([*kept, data[start:]])

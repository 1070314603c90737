"""Opens a compressed body a piece at a time.

aiohttp could do it, but it would also open the rest of a body that has been refused, and stall every stream meanwhile.
"""

import zlib
from collections.abc import Iterator

from kvpush_router.errors import BadRequest

WRONGLY_ENCODED = "The request's body is cut short or wrongly encoded."
MOST_MEMBERS = 2048  # each costs a copy of the rest of its chunk


class Decompressor:
    def __init__(self, encoding: str) -> None:
        self._is_gzip = encoding == "gzip"
        self._member: zlib._Decompress | None = None  # a gzip file may have several
        self._members = 0

    @staticmethod
    def of(content_encoding: str) -> "Decompressor | None":
        """Returns None for a body that is not compressed. Some clients name a character set in this header."""
        encoding = content_encoding.strip().lower()
        if encoding in ("br", "zstd", "compress"):
            raise BadRequest(f"The router cannot open {encoding}. Use gzip, deflate or no Content-Encoding.", 415)
        return Decompressor(encoding) if encoding in ("gzip", "deflate") else None

    def open(self, chunk: bytes, most_bytes: int) -> Iterator[bytes]:
        while chunk or self._member:
            member = self._member or self._begin_member(chunk)
            try:
                piece = member.decompress(chunk, most_bytes)
            except zlib.error as error:
                raise BadRequest(WRONGLY_ENCODED) from error
            chunk, self._member = (member.unused_data, None) if member.eof else (member.unconsumed_tail, member)
            yield piece
            if not chunk and len(piece) < most_bytes:
                return

    def finish(self) -> None:
        if self._member:
            raise BadRequest(WRONGLY_ENCODED)

    def _begin_member(self, start: bytes) -> "zlib._Decompress":
        self._members += 1
        if self._members > MOST_MEMBERS:
            raise BadRequest(f"The request's body has more than {MOST_MEMBERS:,} compressed parts.", 413)
        if self._is_gzip:
            return zlib.decompressobj(16 + zlib.MAX_WBITS)
        has_zlib_header = start[0] % 16 == zlib.DEFLATED  # clients send "deflate" both with it and without
        return zlib.decompressobj(zlib.MAX_WBITS if has_zlib_header else -zlib.MAX_WBITS)

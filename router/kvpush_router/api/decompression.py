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
            # "deflate" is sent both with zlib's header and without it.
            bits = (
                16 + zlib.MAX_WBITS if self._is_gzip else zlib.MAX_WBITS * (1 if chunk and chunk[0] % 16 == 8 else -1)
            )
            self._members += self._member is None
            if self._members > MOST_MEMBERS:
                raise BadRequest(f"The request's body has more than {MOST_MEMBERS:,} compressed parts.", 413)
            member = self._member = self._member or zlib.decompressobj(bits)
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

"""Bounds the memory of the connections that no tenant's request accounts for: new, idle, or with no valid key.

It is apart from the budget, so a caller with no key can take nothing from a tenant. When it is full, the oldest
connection is closed. A real client's is never that, unless it is idle, since its key is checked as its headers end.
"""

import asyncio

MOST_BYTES = 64 * 2**20  # in each of the two pools
USUAL_HEADER_BYTES = 2**14
CONNECTION_BYTES, TLS_CONNECTION_BYTES = 8 * 2**10, 48 * 2**10  # as measured on idle ones
HEADER_COPIES = 2  # aiohttp keeps them as bytes and as text


class _Pool:
    def __init__(self) -> None:
        self.sizes: dict[asyncio.Transport, int] = {}  # the oldest first
        self.used = 0

    def hold(self, transport: asyncio.Transport, size: int) -> None:
        self.used += size - self.sizes.get(transport, 0)
        self.sizes[transport] = size
        while self.used > MOST_BYTES:
            self.release(oldest := next(iter(self.sizes)))
            oldest.abort()

    def release(self, transport: asyncio.Transport) -> None:
        self.used -= self.sizes.pop(transport, 0)


class Unclaimed:
    """Those that have sent much have a pool of their own, so that a few of them cannot push out all the idle ones."""

    def __init__(self) -> None:
        self._usual, self._large = _Pool(), _Pool()

    @property
    def used(self) -> int:
        return self._usual.used + self._large.used

    def hold(self, transport: asyncio.Transport, received_bytes: int) -> None:
        pool, other = (self._large, self._usual) if received_bytes > USUAL_HEADER_BYTES else (self._usual, self._large)
        other.release(transport)
        if transport.get_extra_info("sslcontext"):  # its buffers grow to hold what has come, in both forms
            pool.hold(transport, TLS_CONNECTION_BYTES + (HEADER_COPIES + 2) * received_bytes)
        else:
            pool.hold(transport, CONNECTION_BYTES + HEADER_COPIES * received_bytes)

    def release(self, transport: asyncio.Transport) -> None:
        self._usual.release(transport)
        self._large.release(transport)

"""Reads from pods. Their images are a tenant's own, so each read is bounded in size and in time."""

import asyncio
from dataclasses import dataclass

import aiohttp

CONNECT_SECONDS = 1
TOTAL_SECONDS = 2


@dataclass
class Allowance:
    """Bytes that several reads share."""

    left: int


def pod_session() -> aiohttp.ClientSession:
    """Its pool has no limit, or a read could run out of time while it waits behind silent pods.

    Callers set their own deadline, since aiohttp's total timeout swallows a cancellation that comes at the same moment.
    """
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
    pool = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(
        connector=pool, timeout=timeout, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()
    )


async def read_page(
    session: aiohttp.ClientSession, url: str, most_bytes: int, shared: Allowance | None = None
) -> bytes | None:
    """Returns the body of a 200. Anything else, and a body that is too large or too slow, gives None."""
    shared = shared or Allowance(most_bytes)
    try:
        async with (
            asyncio.timeout(TOTAL_SECONDS),
            session.get(url, allow_redirects=False, skip_auto_headers=["Accept-Encoding"]) as response,
        ):
            body = bytearray()
            async for piece in response.content.iter_any():
                body += piece
                shared.left -= len(piece)
                if len(body) > most_bytes or shared.left < 0:
                    return None
            return bytes(body) if response.status == 200 else None
    except (aiohttp.ClientError, TimeoutError):
        return None

"""Reads from pods. Their images are a tenant's own, so each read is bounded in size and in time."""

import asyncio
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
import msgspec

CONNECT_SECONDS = 1
TOTAL_SECONDS = 2
MOST_JSON_BYTES = 2**18

T = TypeVar("T")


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


async def read_json(session: aiohttp.ClientSession, url: str, form: type[T]) -> T | None:
    """Returns None if there is no answer of that form."""
    try:
        return msgspec.json.decode(await read_page(session, url, MOST_JSON_BYTES) or b"", type=form)
    except (msgspec.DecodeError, RecursionError):
        return None

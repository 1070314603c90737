"""Calls pods. Their images are a tenant's own, so each call is bounded in size and in time."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
import msgspec

from kvpush_common.urls import credentials_for
from kvpush_connector.internal_key import InternalKey
from kvpush_operator.observe.cache import Key

CONNECT_SECONDS = 1
TOTAL_SECONDS = 2
POST_SECONDS = 3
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
    session: aiohttp.ClientSession,
    url: str,
    most_bytes: int,
    shared: Allowance | None = None,
    headers: Mapping[str, str] | None = None,
) -> bytes | None:
    """Returns the body of a 200. Anything else, and a body that is too large or too slow, gives None."""
    shared = shared or Allowance(most_bytes)
    try:
        async with (
            asyncio.timeout(TOTAL_SECONDS),
            session.get(url, headers=headers, allow_redirects=False, skip_auto_headers=["Accept-Encoding"]) as response,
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


@dataclass
class PodClient:
    """Each call is to a pod of one resource, and carries a token made from that resource's internal key."""

    session: aiohttp.ClientSession
    find_key: Callable[[Key], Awaitable[InternalKey | None]]

    async def page(self, key: Key, url: str, most_bytes: int, shared: Allowance | None = None) -> bytes | None:
        return await read_page(self.session, url, most_bytes, shared, await self.credentials(key, url))

    async def json(self, key: Key, url: str, form: type[T]) -> T | None:
        """Returns None if there is no answer of that form."""
        try:
            return msgspec.json.decode(await self.page(key, url, MOST_JSON_BYTES) or b"", type=form)
        except (msgspec.DecodeError, RecursionError):
            return None

    async def post(self, key: Key, url: str, body: bytes) -> bool:
        """Returns whether the pod has taken it."""
        headers = await self.credentials(key, url)
        try:
            async with (
                asyncio.timeout(POST_SECONDS),
                self.session.post(url, data=body, headers=headers, allow_redirects=False) as response,
            ):
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def credentials(self, key: Key, url: str) -> dict[str, str]:
        internal_key = await self.find_key(key)
        return credentials_for(url, internal_key)

"""Asks one ready engine of each StatefulSet how its cache is laid out, which the spec alone does not show."""

import asyncio
import time
from collections.abc import Callable

import aiohttp
import msgspec

from kvpush_common.kinds import Manifest
from kvpush_connector.contract import IDENTITY_ROUTE, Identity, Role
from kvpush_operator.planning.observed import Observed, is_ready, pod_url
from kvpush_operator.runtime.cache import Key

TIMEOUT = aiohttp.ClientTimeout(total=2)
RETRY_SECONDS = 15
MOST_BYTES = 2**16


class Identities:
    def __init__(self, session: aiohttp.ClientSession, reconcile_again: Callable[[Key], None]) -> None:
        self._session, self._reconcile_again = session, reconcile_again
        self._known: dict[Key, dict[str, Identity]] = {}  # by pod uid, for as long as that pod is ready
        self._next_try: dict[Key, float] = {}

    async def read(self, key: Key, observed: Observed) -> dict[tuple[Role, str], Identity]:
        """By role and revision. An engine that does not answer is left out, and is asked again later."""
        before, known, to_ask = self._known.get(key, {}), {}, {}
        for group in observed.groups:
            pods = [pod for pod in observed.pods_in(group) if is_ready(pod) and "podIP" in pod["status"]]
            if uid := next((pod["metadata"]["uid"] for pod in pods if pod["metadata"]["uid"] in before), None):
                known[group.role, group.revision] = uid, before[uid]
            elif pods and time.monotonic() >= self._next_try.get(key, 0):
                to_ask[group.role, group.revision] = pods[0]
        answers = await asyncio.gather(*map(self._ask, to_ask.values()))
        for (name, pod), identity in zip(to_ask.items(), answers, strict=True):
            if identity:
                known[name] = pod["metadata"]["uid"], identity
        if not all(answers):
            self._next_try[key] = time.monotonic() + RETRY_SECONDS
            asyncio.get_running_loop().call_later(RETRY_SECONDS + 1, self._reconcile_again, key)
        self._known[key] = dict(known.values())
        return {name: identity for name, (_, identity) in known.items()}

    def forget(self, key: Key) -> None:
        self._known.pop(key, None)
        self._next_try.pop(key, None)

    async def _ask(self, pod: Manifest) -> Identity | None:
        try:
            url = pod_url(pod) + IDENTITY_ROUTE
            async with self._session.get(url, timeout=TIMEOUT, allow_redirects=False, auto_decompress=False) as reply:
                body = b""
                while len(body) < MOST_BYTES and (more := await reply.content.read(MOST_BYTES)):
                    body += more
                return msgspec.json.decode(body, type=Identity)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None

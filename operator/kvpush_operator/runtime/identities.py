"""Asks one ready engine of each StatefulSet how its cache is laid out, which the spec alone does not show."""

import asyncio
import time
from collections.abc import Callable

import aiohttp

from kvpush_connector.contract import IDENTITY_ROUTE, Identity, Role
from kvpush_operator.engines import Endpoint
from kvpush_operator.planning.observed import Observed
from kvpush_operator.runtime.cache import Key
from kvpush_operator.runtime.pod_client import read_json

RETRY_SECONDS = 15


class Identities:
    def __init__(self, session: aiohttp.ClientSession, reconcile_again: Callable[[Key], None]) -> None:
        self._session, self._reconcile_again = session, reconcile_again
        self._known: dict[Key, dict[str, Identity]] = {}  # by engine uid, for as long as that engine is ready
        self._next_try: dict[Key, float] = {}

    async def read(self, key: Key, observed: Observed) -> dict[tuple[Role, str], Identity]:
        """Returns an identity for each role and revision. One that does not answer is asked again later."""
        before, known, to_ask = self._known.get(key, {}), {}, {}
        for engine_set in observed.engine_sets:
            name = engine_set.role, engine_set.revision
            ready = [e for e in observed.engines_in(engine_set) if observed.is_serving(e) and e.endpoints[0].url]
            if uid := next((engine.uid for engine in ready if engine.uid in before), None):
                known[name] = uid, before[uid]
            elif ready and time.monotonic() >= self._next_try.get(key, 0):
                to_ask[name] = ready[0]
        answers = await asyncio.gather(*(self._ask(engine.endpoints[0]) for engine in to_ask.values()))
        for (name, engine), identity in zip(to_ask.items(), answers, strict=True):
            if identity:
                known[name] = engine.uid, identity
        if not all(answers):
            self._next_try[key] = time.monotonic() + RETRY_SECONDS
            asyncio.get_running_loop().call_later(RETRY_SECONDS + 1, self._reconcile_again, key)
        self._known[key] = dict(known.values())
        return {name: identity for name, (_, identity) in known.items()}

    def forget(self, key: Key) -> None:
        self._known.pop(key, None)
        self._next_try.pop(key, None)

    async def _ask(self, endpoint: Endpoint) -> Identity | None:
        return await read_json(self._session, f"{endpoint.url}{IDENTITY_ROUTE}", Identity)

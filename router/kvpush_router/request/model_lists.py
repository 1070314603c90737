"""Makes /v1/models list what any engine serves. Lists differ during a rollout, and where adapters load on first use."""

import asyncio
import contextlib
import time

import msgspec

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.request.client import EndpointClient

CALLS_PER_SECOND = 256  # however many clients ask


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[msgspec.Raw]


class ModelLists:
    def __init__(self, client: EndpointClient, fleet: Fleet) -> None:
        self._client, self._fleet, self._lock = client, fleet, asyncio.Lock()
        self._models: dict[str, msgspec.Raw] = {}
        self._asked_at = self._next_round_at = 0.0

    async def complete(self, answer: bytes) -> bytes:
        """Adds the other engines' models to one engine's answer."""
        own = _by_id(answer) if self._sources() else {}
        if own and (others := [model for name, model in (await self._read_all()).items() if name not in own]):
            return msgspec.json.encode({"object": "list", "data": [*own.values(), *others]})
        return answer

    def _sources(self) -> list[Endpoint]:
        """Endpoints that have one pairing key and no adapters all have the same list."""
        kinds = {each if each.may_have_adapters else each.pairing_group: each for each in self._fleet.usable}
        return list(kinds.values()) if len(kinds) > 1 else []

    async def _read_all(self) -> dict[str, msgspec.Raw]:
        """Callers share a round of calls, if it began after they came."""
        came_at = time.monotonic()
        async with self._lock:
            if self._asked_at <= came_at:
                await asyncio.sleep(self._next_round_at - time.monotonic())
                sources, began_at = self._sources(), time.monotonic()
                self._next_round_at = began_at + len(sources) / CALLS_PER_SECOND
                lists = await asyncio.gather(*map(self._client.models, sources))
                self._models = {name: model for each in lists for name, model in _by_id(each).items()}
                self._asked_at = began_at
            return self._models


def _by_id(answer: bytes) -> dict[str, msgspec.Raw]:
    with contextlib.suppress(msgspec.DecodeError):
        models = msgspec.json.decode(answer, type=_Models).data
        return {msgspec.json.decode(each, type=_Model).id: each for each in models}
    return {}

"""Calls the benchmark's agent. A port-forward breaks now and then, so each call is repeated while the pod runs."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec

from kvpush_capacity.bench import protocol
from kvpush_capacity.bench.protocol import Outcome, Progress, Run, Setup
from kvpush_capacity.errors import CapacityError
from kvpush_common.kube import TRANSIENT_ERRORS
from kvpush_common.logs import describe_error
from kvpush_common.text import plain_text
from kvpush_connector.contract import Identity

RETRY_SECONDS = 0.5


class Remote:
    def __init__(self, http: aiohttp.ClientSession, why_it_ended: Callable[[], Awaitable[str | None]]) -> None:
        self._http, self._why_it_ended, self._numbers = http, why_it_ended, itertools.count()

    async def set_up(self, setup: Setup) -> list[Identity]:
        return msgspec.json.decode(await self._call("PUT", protocol.ENGINES_ROUTE, setup), type=list[Identity])

    async def run(self, run: Run, on_stage: Callable[[str], None]) -> Outcome:
        path = protocol.RUN_ROUTE.format(number=next(self._numbers))
        await self._call("PUT", path, run)
        while not (progress := msgspec.json.decode(await self._call("GET", path), type=Progress)).outcome:
            if progress.error:
                raise CapacityError(progress.error)
            on_stage(progress.stage)
        return progress.outcome

    async def _call(self, method: str, path: str, body: object = None) -> bytes:
        until, data = time.monotonic() + protocol.SILENCE_SECONDS, msgspec.json.encode(body) if body else None
        while True:
            try:
                async with self._http.request(method, path, data=data, compress=bool(data)) as response:
                    if response.status == 502:
                        raise CapacityError(await response.text())
                    if not response.ok:
                        said = plain_text(await response.text())
                        raise CapacityError(f"the routers' image may be of another version than this command: {said}")
                    return await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                why = None
                with contextlib.suppress(*TRANSIENT_ERRORS):  # it may be the API server that is away
                    why = await self._why_it_ended()
                if why or time.monotonic() > until:
                    raise CapacityError(
                        f"the pod that sends the load is lost: {why or describe_error(error)}"
                    ) from error
            await asyncio.sleep(RETRY_SECONDS)

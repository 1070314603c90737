"""Runs one trial at a time against the engines, through the system that it names."""

import asyncio
import itertools
import os
import random
import secrets
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack

import aiohttp
import msgspec

from kvpush_capacity.balancer import Balancer, Policy
from kvpush_capacity.bench.chats import Chat
from kvpush_capacity.bench.clients import Clients, cpu_seconds
from kvpush_capacity.bench.protocol import Outcome, Run, Seen, Setup, System
from kvpush_capacity.bench.routers import Routers, started_routers
from kvpush_capacity.errors import CapacityError
from kvpush_capacity.replay import send_when_due
from kvpush_capacity.traces.requests import Trace, TracedRequest
from kvpush_common.logs import describe_error
from kvpush_common.urls import credentials_for
from kvpush_connector.contract import IDENTITY_ROUTE, Identity
from kvpush_connector.internal_key import InternalKey
from kvpush_connector.load_report import LOAD_QUERY

EMPTYING_SECONDS, POLL_SECONDS = 10, 0.25


class Runner:
    def __init__(self, setup: Setup, key: InternalKey | None, clients: Clients, http: aiohttp.ClientSession) -> None:
        self._setup, self._key, self._clients, self._http = setup, key, clients, http
        self._system, self._routers, self._serving = System.UNSPLIT, Routers([], [], {}), AsyncExitStack()
        self._engine_ids: list[str] = []
        self._ids, self._chance = itertools.count(), random.Random()
        self.stage = ""

    async def close(self) -> None:
        await self._serving.aclose()

    async def identities(self) -> list[Identity]:
        """Raises CapacityError if they are not the engines that it began with, since trials could not be compared."""
        identities = await asyncio.gather(*map(self._identify, self._setup.urls))
        self._engine_ids = self._engine_ids or [each.engine_id for each in identities]
        for identity, engine_id in zip(identities, self._engine_ids, strict=True):
            if identity.engine_id != engine_id or identity.is_draining:
                raise CapacityError(f"{identity.name} has been stopped or restarted meanwhile")
        return identities

    async def run(self, run: Run) -> Outcome:
        """Its salt is new, so it finds nothing cached from an earlier trial, and users find nothing of its."""
        await self._put_in_front(run.system)
        await self._until_empty()
        salt = secrets.token_hex(8)
        balancer = Balancer(Policy.STICKY, self._setup.urls, self._chance.getrandbits(32), self._setup.gpus)
        self.stage = "filling the caches"
        await self._replay(run.history, None, salt, balancer)
        self.stage = "sending"
        own = [os.getpid(), *(each.pid for each in self._clients.processes)]
        began, before = time.monotonic(), {each: cpu_seconds(each) for each in (*own, *self._routers.process_ids)}
        seen = await self._replay(run.requests, run.seconds, salt, balancer)
        busy = {each: (cpu_seconds(each) - before[each]) / (time.monotonic() - began) for each in before}
        await self.identities()
        return Outcome(seen, max(map(busy.pop, own)), max(busy.values(), default=0))

    async def _put_in_front(self, system: System) -> None:
        """Only one system's routers run at a time, since even idle ones probe the engines."""
        if system is not self._system:
            self.stage = "starting routers"
            await self._serving.aclose()
            self._system, self._routers = system, Routers([], [], {})
            if system is not System.UNSPLIT:
                self._routers = await self._serving.enter_async_context(
                    started_routers(system, self._setup, self._http)
                )

    async def _until_empty(self) -> None:
        """It goes on after a while, since users may keep the engines busy."""
        self.stage, until = "letting the engines empty", time.monotonic() + EMPTYING_SECONDS
        while time.monotonic() < until:
            if not any(it.load and (it.load.streams or it.load.prompt_tokens) for it in await self.identities()):
                return
            await asyncio.sleep(POLL_SECONDS)

    async def _replay(self, trace: Trace, seconds: float | None, salt: str, balancer: Balancer[str]) -> list[Seen]:
        seen, began = [Seen()] * len(trace), time.monotonic()
        cut_at = began + seconds if seconds else None

        async def send(number: int, traced: TracedRequest, due: float) -> None:
            if cut_at and due >= cut_at:
                return
            headers = {"X-Session-ID": f"{salt}-{traced.session}"} if traced.session else {}
            if is_unsplit := self._system is System.UNSPLIT:
                headers |= self._credentials(url := balancer.take(traced))
            else:
                url, keys = self._chance.choice(self._routers.urls), self._routers.keys
                headers |= {"X-Api-Key": keys.get(traced.tenant) or next(iter(keys.values()))} if keys else {}
            seen[number] = await self._clients.send(
                Chat(next(self._ids), number, traced, url, headers, salt, due, cut_at)
            )
            if is_unsplit:
                balancer.release(url)

        try:
            await send_when_due(trace, send, began)
        except* CapacityError as errors:
            raise errors.exceptions[0] from None
        return seen

    async def _identify(self, url: str) -> Identity:
        try:
            async with self._http.get(
                f"{url}{IDENTITY_ROUTE}?{LOAD_QUERY}", headers=self._credentials(url)
            ) as response:
                response.raise_for_status()
                return msgspec.json.decode(await response.read(), type=Identity)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise CapacityError(
                f"the engine at {url} does not answer ({describe_error(error)}). It may have stopped, or a"
                " NetworkPolicy may keep out pods with the label kvpush.io/role=bench"
            ) from error

    def _credentials(self, url: str) -> Mapping[str, str]:
        return credentials_for(url, self._key)

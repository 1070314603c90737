"""Follows which engines there are, who each is, and whether it answers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from kvpush_connector.contract import IDENTITY_ROUTE, Identity, Role
from kvpush_router.engines import Engine
from kvpush_router.errors import EngineUnreachable
from kvpush_router.settings import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 0.25
POLL_TIMEOUT = aiohttp.ClientTimeout(total=3)


class Contact:
    """When an engine was last heard from, and the waits to cut short once it is given up."""

    def __init__(self) -> None:
        self.heard_at = time.monotonic()
        self.waits: set[asyncio.Timeout] = set()

    def give_up(self) -> None:
        for wait in self.waits:
            if not wait.expired():
                wait.reschedule(0)


class Fleet:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession, on_change: Callable[[], None]) -> None:
        self.usable: list[Engine] = []
        self._settings, self._session, self._on_change = settings, session, on_change
        self._members: Mapping[str, Role] = {}
        self._engines: dict[str, Engine] = {}
        self._contacts: dict[Engine, Contact] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._unasked: set[str] | None = None

    @property
    def settled(self) -> bool:
        """The members are known, and each has been asked once who it is."""
        return self._unasked is not None and not self._unasked

    def names(self) -> set[str]:
        return {engine.name for engine in self._engines.values()}

    def set_members(self, members: Mapping[str, Role]) -> None:
        """By URL. An engine that leaves gets no new work, but is watched until its last request has ended."""
        self._members = members
        self._unasked = self._unasked or set()
        for url in members.keys() - self._watchers.keys():
            self._unasked.add(url)
            self._watchers[url] = asyncio.create_task(self._watch(url))
        self._publish()

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        await asyncio.gather(*self._watchers.values(), return_exceptions=True)

    @asynccontextmanager
    async def talking_to(self, engine: Engine) -> AsyncIterator[Contact]:
        """Raises EngineUnreachable if the connection breaks, or if the engine is given up meanwhile."""
        if (contact := self._contacts.get(engine)) is None:
            raise EngineUnreachable(f"{engine.name} is gone")
        try:
            async with asyncio.timeout(None) as wait:
                contact.waits.add(wait)
                try:
                    yield contact
                finally:
                    contact.waits.discard(wait)
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                self._set_usable(engine, False)  # until it answers the next poll
            raise EngineUnreachable(f"{engine.name}: {str(error) or 'it stopped answering'}") from error

    async def _watch(self, url: str) -> None:
        while url in self._members or (url in self._engines and self._engines[url].requests):
            answered = await self._poll(url)
            if self._unasked and url in self._unasked:
                self._unasked.discard(url)
                self._on_change()
            await asyncio.sleep(POLL_SECONDS if answered else RETRY_SECONDS)
        del self._watchers[url]
        if self._unasked:
            self._unasked.discard(url)
        self._retire(url)

    async def _poll(self, url: str) -> bool:
        engine = self._engines.get(url)
        try:
            identity = await self._identify(url)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            if engine:
                if engine.usable:
                    log.warning("engine does not answer", extra={"engine": engine.name, "error": repr(error)})
                self._set_usable(engine, False)
                if time.monotonic() - self._contacts[engine].heard_at > self._settings.engine_silence_seconds:
                    self._contacts[engine].give_up()
            return False
        if engine and _process(engine.identity) == _process(identity):
            engine.identity = identity  # its topology may arrive late
            self._contacts[engine].heard_at = time.monotonic()
            self._set_usable(engine, not (identity and identity.problem))
            return True
        self._retire(url)
        if url in self._members:
            connector = identity.connector if identity else self._settings.connector
            engine = self._engines[url] = Engine(url, self._members[url], connector, identity, time.monotonic())
            engine.usable = not (identity and identity.problem)
            self._contacts[engine] = Contact()
            log.info("engine joined", extra={"engine": engine.name, "role": engine.role, "connector": connector})
            if identity and identity.role is not engine.role:
                log.error(
                    "%s was listed as %s, but is a %s engine, and is used as one", url, engine.role, identity.role
                )
                engine.role = identity.role
            self._report_conflict(engine)
            self._publish()
        return True

    def _report_conflict(self, new: Engine) -> None:
        for other in self._engines.values():
            prefill, decode = (new, other) if new.role is Role.PREFILL else (other, new)
            if other.role is not new.role and other.pool == new.pool and (why := prefill.conflict_with(decode)):
                log.warning("engines cannot pair", extra={"prefill": prefill.name, "engine": decode.name, "error": why})
                return

    async def _identify(self, url: str) -> Identity | None:
        async with self._session.get(url + IDENTITY_ROUTE, timeout=POLL_TIMEOUT) as response:
            if response.status == 404:
                return None
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=Identity)

    def _retire(self, url: str) -> None:
        if engine := self._engines.pop(url, None):
            log.info("engine left", extra={"engine": engine.name})
            self._contacts.pop(engine).give_up()
            for other in self._engines.values():
                other.links.pop(engine, None)
            self._publish()

    def _set_usable(self, engine: Engine, usable: bool) -> None:
        if engine.usable != usable:
            engine.usable = usable
            self._publish()

    def _publish(self) -> None:
        self.usable = [engine for url, engine in self._engines.items() if engine.usable and url in self._members]
        self._on_change()


def _process(identity: Identity | None) -> str | None:
    return identity.engine_id if identity else None

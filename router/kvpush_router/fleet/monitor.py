"""Polls every member of the fleet for its identity, to learn who it is and whether it answers.

A member is a URL that discovery or the command line has listed. Each has one task that polls it:

- The first answer makes an Endpoint. An answer with another engine id is a restart, and makes a new Endpoint.
- A failed poll or a refused connection makes the endpoint unusable, until it answers a poll again.
- An endpoint that stays silent, or is replaced, has the requests that wait on it cut short.
- A member that is no longer listed gets no new requests, but is polled until its last one has ended.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from kvpush_common.plan import Plan
from kvpush_connector.contract import IDENTITY_ROUTE, Identity, Role
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.snapshot import Snapshot, SnapshotCache
from kvpush_router.settings import Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 0.25
POLL_TIMEOUT = aiohttp.ClientTimeout(total=3)


class EndpointUnreachable(Exception):
    """The connection broke, or the endpoint fell silent or was replaced."""


class Liveness:
    """When an endpoint was last heard from, and the requests that are waiting on it."""

    def __init__(self) -> None:
        self.heard_at = time.monotonic()
        self.waits: set[asyncio.Timeout] = set()

    def cut_waits_short(self) -> None:
        for wait in self.waits:
            if not wait.expired():
                wait.reschedule(0)


class Fleet:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession, on_change: Callable[[], None]) -> None:
        self._settings, self._session, self._on_change = settings, session, on_change
        self._members: Mapping[str, Role] = {}
        self._endpoints: dict[str, Endpoint] = {}  # by URL, like the next two
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._unasked: set[str] | None = None  # none until the members are known
        self._liveness: dict[Endpoint, Liveness] = {}
        self._snapshots = SnapshotCache()

    @property
    def settled(self) -> bool:
        """Whether the members are known, and each has been polled once."""
        return self._unasked is not None and not self._unasked

    @property
    def usable(self) -> Sequence[Endpoint]:
        return self._snapshots.endpoints

    @property
    def plan(self) -> Plan | None:
        return self._snapshots.plan

    def snapshot(self, now: float) -> Snapshot:
        return self._snapshots.at(now)

    def names(self) -> set[str]:
        """The names of all endpoints, usable or not."""
        return {endpoint.name for endpoint in self._endpoints.values()}

    def set_members(self, members: Mapping[str, Role]) -> None:
        """Takes the role of each member, by its URL."""
        self._members = members
        self._unasked = self._unasked or set()
        for url in members.keys() - self._pollers.keys():
            self._unasked.add(url)
            self._pollers[url] = asyncio.create_task(self._keep_polling(url))
        self._publish()

    def set_plan(self, plan: Plan | None) -> None:
        self._snapshots.set_plan(plan)
        self._on_change()

    async def close(self) -> None:
        for poller in self._pollers.values():
            poller.cancel()
        await asyncio.gather(*self._pollers.values(), return_exceptions=True)

    @asynccontextmanager
    async def waiting_on(self, endpoint: Endpoint) -> AsyncIterator[Liveness]:
        """Wraps I/O with an endpoint. Raises EndpointUnreachable if the connection breaks or the wait is cut short."""
        if (liveness := self._liveness.get(endpoint)) is None:
            raise EndpointUnreachable(f"{endpoint.name} is gone")
        try:
            async with asyncio.timeout(None) as wait:
                liveness.waits.add(wait)
                try:
                    yield liveness
                finally:
                    liveness.waits.discard(wait)
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                self._set_usable(endpoint, False)  # until it answers the next poll
            raise EndpointUnreachable(f"{endpoint.name}: {str(error) or 'it stopped answering'}") from error

    async def _keep_polling(self, url: str) -> None:
        while url in self._members or (url in self._endpoints and self._endpoints[url].requests):
            answered = await self._poll(url)
            self._mark_asked(url)
            await asyncio.sleep(POLL_SECONDS if answered else RETRY_SECONDS)
        del self._pollers[url]
        self._mark_asked(url)
        self._remove(url)

    def _mark_asked(self, url: str) -> None:
        if self._unasked and url in self._unasked:
            self._unasked.discard(url)
            if self.settled:
                self._publish()

    async def _poll(self, url: str) -> bool:
        """Returns whether the member answered."""
        endpoint = self._endpoints.get(url)
        try:
            identity = await self._fetch_identity(url)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            if endpoint:
                self._missed_poll(endpoint, error)
            return False
        if endpoint and _engine_id(endpoint.identity) == _engine_id(identity):
            endpoint.identity = identity  # its topology may arrive late
            self._liveness[endpoint].heard_at = time.monotonic()
            self._set_usable(endpoint, not (identity and identity.problem))
            return True
        self._remove(url)
        if url in self._members:
            self._add(url, identity)
        return True

    async def _fetch_identity(self, url: str) -> Identity | None:
        """Returns None for a plain vLLM, which does not have the route."""
        async with self._session.get(url + IDENTITY_ROUTE, timeout=POLL_TIMEOUT) as response:
            if response.status == 404:
                return None
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=Identity)

    def _missed_poll(self, endpoint: Endpoint, error: Exception) -> None:
        if endpoint.usable:
            log.warning("engine does not answer", extra={"engine": endpoint.name, "error": repr(error)})
        self._set_usable(endpoint, False)
        if time.monotonic() - self._liveness[endpoint].heard_at > self._settings.engine_silence_seconds:
            self._liveness[endpoint].cut_waits_short()

    def _add(self, url: str, identity: Identity | None) -> None:
        connector = identity.connector if identity else self._settings.connector
        endpoint = self._endpoints[url] = Endpoint(url, self._members[url], connector, identity, time.monotonic())
        endpoint.usable = not (identity and identity.problem)
        self._liveness[endpoint] = Liveness()
        log.info("engine joined", extra={"engine": endpoint.name, "role": endpoint.role, "connector": connector})
        if identity and identity.role is not endpoint.role:
            log.error("%s was listed as %s, but is a %s engine, and is used as one", url, endpoint.role, identity.role)
            endpoint.role = identity.role
        self._log_first_conflict(endpoint)
        self._publish()

    def _log_first_conflict(self, new: Endpoint) -> None:
        for other in self._endpoints.values():
            prefill, decode = (new, other) if new.role is Role.PREFILL else (other, new)
            if (
                other.role is not new.role
                and other.pairing_group == new.pairing_group
                and (why := prefill.conflict_with(decode))
            ):
                log.warning("engines cannot pair", extra={"prefill": prefill.name, "engine": decode.name, "error": why})
                return

    def _remove(self, url: str) -> None:
        if endpoint := self._endpoints.pop(url, None):
            log.info("engine left", extra={"engine": endpoint.name})
            self._liveness.pop(endpoint).cut_waits_short()
            for other in self._endpoints.values():
                other.pair_health.pop(endpoint, None)
            self._publish()

    def _set_usable(self, endpoint: Endpoint, usable: bool) -> None:
        if endpoint.usable != usable:
            endpoint.usable = usable
            self._publish()

    def _publish(self) -> None:
        usable = [endpoint for url, endpoint in self._endpoints.items() if endpoint.usable and url in self._members]
        self._snapshots.set_endpoints(usable, self.settled)
        self._on_change()


def _engine_id(identity: Identity | None) -> str | None:
    return identity.engine_id if identity else None

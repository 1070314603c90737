"""Polls every member of the fleet for its identity, to learn who it is and how it is.

A member is a URL that discovery or the command line has listed.

- The first answer makes an Endpoint. An answer with another engine id is a restart, and makes a new Endpoint.
- A failed poll, a refused connection or a reported problem makes the endpoint unusable, until a poll finds it well.
  One whose problem is only with handoffs stays a last resort.
- An endpoint that hangs, stays silent or is replaced is *doubted*, which cuts short the requests that wait on it. Those
  that can move to another endpoint are cut first, since a false alarm costs them little.
- A member that is no longer listed gets no new requests, but is polled until it has ended or handed over all.
"""

import asyncio
import errno
import logging
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import aiohttp
import msgspec

from kvpush_common.logs import describe_error
from kvpush_common.plan import Plan
from kvpush_common.router_contract import Contact
from kvpush_common.urls import credentials_for
from kvpush_connector.cache_report import VERSION_HEADER
from kvpush_connector.contract import IDENTITY_ROUTE, NO_ENDPOINT_STATUS, Identity, Role
from kvpush_connector.load_report import LOAD_QUERY
from kvpush_router.clock import ResponsiveClock
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.intent import SERVING, Intent
from kvpush_router.fleet.liveness import Cause, Liveness
from kvpush_router.fleet.member import Member
from kvpush_router.fleet.snapshot import Snapshot, SnapshotCache
from kvpush_router.settings import Settings
from kvpush_router.supervisor import Supervisor

log = logging.getLogger(__name__)

SWEEP_SECONDS = 0.03
POLL_TIMEOUT_SECONDS = 3
HUNG_PATIENCE_SECONDS = 30  # for a stream that cannot be resumed, in case the hang is only a very long step
# The router has run out of files, ports or memory, which says nothing about an engine.
OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class NoEndpoint(Exception):
    """The address is that of a headless pod."""


class Fleet:
    def __init__(
        self,
        settings: Settings,
        session: aiohttp.ClientSession,
        clock: ResponsiveClock,
        supervisor: Supervisor,
        on_change: Callable[[], None],
        on_report: Callable[[Endpoint, Identity, float], None],
        on_leaving: Callable[[Endpoint], None],
        on_doubt: Callable[[Endpoint, Cause, bool], None],
    ) -> None:
        """`on_report` also gets the time at which the report was asked for. `on_doubt` is told if it may yet recover.

        `on_leaving` is called for an endpoint that can hand over, at each poll while it drains or is not listed.
        """
        self._settings, self._session, self._on_change = settings, session, on_change
        self._clock, self._supervisor, self._on_report, self._on_doubt = clock, supervisor, on_report, on_doubt
        self._on_leaving = on_leaving
        self._listed: Mapping[str, Role] = {}
        self._members: dict[str, Member] = {}  # by URL
        self._unasked: set[str] | None = None  # none until the members are known
        self._snapshots = SnapshotCache()

    @property
    def settled(self) -> bool:
        """Whether the members are known, and each has been polled once."""
        return self._unasked is not None and not self._unasked

    @property
    def usable(self) -> Sequence[Endpoint]:
        return self._snapshots.endpoints

    @property
    def intent(self) -> Intent:
        return self._snapshots.intent

    @property
    def is_stopped(self) -> bool:
        """Whether it has no engines, on purpose."""
        return (self.intent.is_suspended or self.intent.is_asleep) and not self.usable

    @property
    def plan(self) -> Plan | None:
        return self._snapshots.plan

    def snapshot(self, now: float) -> Snapshot:
        return self._snapshots.at(now)

    def names(self) -> set[str]:
        """The names of all endpoints, usable or not."""
        return {endpoint.name for endpoint in self._endpoints()}

    def endpoints(self) -> set[Endpoint]:
        return set(self._endpoints())

    def contacts(self) -> dict[str, Contact]:
        """How each listed member answered its last poll, by URL."""
        members = (self._members[url] for url in self._listed if url not in (self._unasked or ()))
        return {member.url: member.contact for member in members}

    def credentials(self, url: str) -> Mapping[str, str]:
        """The headers that open a member's port."""
        return member.credentials if (member := self._members.get(url)) else {}

    def liveness_of(self, endpoint: Endpoint) -> Liveness | None:
        """Returns None for an endpoint that has left."""
        return member.liveness if (member := self._member_of(endpoint)) else None

    def set_members(self, members: Mapping[str, Role], intent: Intent = SERVING) -> None:
        """Takes the role of each member, by its URL."""
        self._listed, self._snapshots.intent = members, intent
        self._unasked = self._unasked or set()
        for url in members.keys() - self._members.keys():
            self._unasked.add(url)
            credentials = credentials_for(url, self._settings.internal_key)
            self._members[url] = Member(url, Liveness(self._clock.now()), credentials)
            self._start_poll(self._members[url])
        for url, member in self._members.items():
            member.unlisted_at = None if url in members else member.unlisted_at or self._clock.now()
        self._publish()

    def set_plan(self, plan: Plan | None) -> None:
        self._snapshots.set_plan(plan)
        self._on_change()

    def set_aside(self, endpoint: Endpoint) -> None:
        """Stops using an endpoint that has shown itself unwell, until a poll says otherwise."""
        if member := self._member_of(endpoint):
            member.has_answered = endpoint.lends = False
            self._set_usable(endpoint, False)
            self._start_poll(member)

    def poll_now(self, endpoint: Endpoint) -> None:
        if member := self._member_of(endpoint):
            self._start_poll(member)

    async def run(self) -> NoReturn:
        """Starts the polls that are due, and drops the members that are neither listed nor in use."""
        while True:
            now, count = self._clock.now(), len(self._members)
            for url, member in list(self._members.items()):
                if not member.is_needed(now):
                    del self._members[url]
                    self._mark_asked(url)
                    self._remove_endpoint(member)
                elif member.is_due(count, now):
                    self._start_poll(member)
            await asyncio.sleep(SWEEP_SECONDS)

    def _endpoints(self) -> Iterator[Endpoint]:
        return (member.endpoint for member in self._members.values() if member.endpoint)

    def _member_of(self, endpoint: Endpoint) -> Member | None:
        member = self._members.get(endpoint.url)
        return member if member and member.endpoint is endpoint else None

    def _mark_asked(self, url: str) -> None:
        if self._unasked and url in self._unasked:
            self._unasked.discard(url)
            if self.settled:
                self._publish()

    def _start_poll(self, member: Member) -> None:
        if not member.is_polling:
            member.is_polling = True
            self._supervisor.start("poll", self._poll(member))

    async def _poll(self, member: Member) -> None:
        is_first, asked_at = member.endpoint is None, time.monotonic()
        try:
            identity = await self._fetch_identity(member)
        except NoEndpoint:
            self._remove_endpoint(member)
            member.has_answered = member.is_headless = True
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            if not _is_own(error):
                self._missed_poll(member, error)
        else:
            if self._members.get(member.url) is member:
                self._answered_poll(member, identity)
                if member.endpoint and identity:
                    self._pass_report_on(member, member.endpoint, identity, asked_at)
        finally:
            member.is_polling, member.polled_at = False, self._clock.now()
            member.stagger = random.random() if is_first else 1
            self._mark_asked(member.url)

    def _pass_report_on(self, member: Member, endpoint: Endpoint, identity: Identity, asked_at: float) -> None:
        # An endpoint that has just restarted was asked for the changes since a version of its predecessor's.
        if (cache := identity.cache) and (member.cache_version or cache.is_whole):
            member.cache_version = cache.version
        self._on_report(endpoint, identity, asked_at)
        if endpoint.lends and (identity.is_draining or member.unlisted_at is not None):
            self._on_leaving(endpoint)

    async def _fetch_identity(self, member: Member) -> Identity | None:
        """Returns None for a plain vLLM, which does not have the route."""
        route = f"{member.url}{IDENTITY_ROUTE}?{LOAD_QUERY}"
        headers = {**member.credentials, VERSION_HEADER: str(member.cache_version)}
        async with self._clock.timeout(POLL_TIMEOUT_SECONDS), self._session.get(route, headers=headers) as response:
            if response.status == 404:
                return None
            if response.status == NO_ENDPOINT_STATUS:
                raise NoEndpoint
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=Identity)

    def _answered_poll(self, member: Member, identity: Identity | None) -> None:
        if member.endpoint and _engine_id(member.endpoint.identity) != _engine_id(identity):
            self._remove_endpoint(member)
        known_problem = member.endpoint and member.endpoint.identity and member.endpoint.identity.problem
        if member.endpoint is None and member.url in self._listed:
            self._add_endpoint(member, identity)
        if (endpoint := member.endpoint) is None:
            return
        liveness, now, problem = member.liveness, self._clock.now(), identity and identity.problem
        if problem and problem != known_problem:
            log.warning("engine reports a problem", extra={"engine": endpoint.name, "error": problem})
        adapters, endpoint.identity = endpoint.adapters, identity  # its topology may arrive late
        if endpoint.adapters != adapters:
            self._publish()
        is_well = identity and (not problem or identity.is_draining) and not (identity.is_hung or identity.serves_alone)
        endpoint.lends = bool(is_well) and endpoint.moves_prefixes
        member.has_answered, member.is_headless, liveness.heard_at = True, False, now
        self._set_usable(endpoint, not problem, is_last_resort=bool(identity and identity.serves_alone))
        liveness.hung_since = (liveness.hung_since or now) if identity and identity.is_hung else None
        if liveness.hung_since:
            self._on_doubt(endpoint, Cause.HUNG, now - liveness.hung_since <= HUNG_PATIENCE_SECONDS)

    def _missed_poll(self, member: Member, error: Exception) -> None:
        endpoint, is_news = member.endpoint, member.has_answered or type(error) is not member.last_error
        member.has_answered, member.last_error = False, type(error)
        if is_news:
            name = endpoint.name if endpoint else member.url
            log.warning("engine does not answer", extra={"engine": name, "error": describe_error(error)})
        if endpoint:
            endpoint.lends = False
            self._set_usable(endpoint, False)
            silence, most = self._clock.now() - member.liveness.heard_at, self._settings.engine_silence_seconds
            if silence > most / 2:
                self._on_doubt(endpoint, Cause.SILENT, silence <= most)

    def _add_endpoint(self, member: Member, identity: Identity | None) -> None:
        url, connector = member.url, identity.connector if identity else self._settings.connector
        endpoint = member.endpoint = Endpoint(url, self._listed[url], connector, identity, time.monotonic())
        endpoint.usable = not (identity and identity.problem)
        log.info("engine joined", extra={"engine": endpoint.name, "role": endpoint.role, "connector": connector})
        if identity and identity.role is not endpoint.role:
            log.error("%s was listed as %s, but is a %s engine, and is used as one", url, endpoint.role, identity.role)
            endpoint.role = identity.role
        self._log_first_conflict(endpoint)
        self._publish()

    def _log_first_conflict(self, new: Endpoint) -> None:
        for other in self._endpoints():
            prefill, decode = (new, other) if new.role is Role.PREFILL else (other, new)
            if (
                other.role is not new.role
                and other.pairing_group == new.pairing_group
                and (why := prefill.conflict_with(decode))
            ):
                log.warning("engines cannot pair", extra={"prefill": prefill.name, "engine": decode.name, "error": why})
                return

    def _remove_endpoint(self, member: Member) -> None:
        if endpoint := member.endpoint:
            log.info("engine left", extra={"engine": endpoint.name})
            self._on_doubt(endpoint, Cause.SILENT, False)
            member.endpoint, member.liveness, member.cache_version = None, Liveness(self._clock.now()), 0
            endpoint.lends = endpoint.usable = False
            for other in self._endpoints():
                other.pair_health.pop(endpoint, None)
            self._publish()

    def _set_usable(self, endpoint: Endpoint, usable: bool, is_last_resort: bool = False) -> None:
        if (endpoint.usable, endpoint.is_last_resort) != (usable, is_last_resort):
            endpoint.usable, endpoint.is_last_resort = usable, is_last_resort
            self._publish()

    def _publish(self) -> None:
        listed = [endpoint for endpoint in self._endpoints() if endpoint.url in self._listed]
        last_resorts = [endpoint for endpoint in listed if endpoint.is_last_resort]
        self._snapshots.set_endpoints([endpoint for endpoint in listed if endpoint.usable], self.settled, last_resorts)
        self._on_change()


def _engine_id(identity: Identity | None) -> str | None:
    return identity.engine_id if identity else None


def _is_own(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in OWN_ERRORS

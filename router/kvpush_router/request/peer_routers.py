"""Exchanges tenants' use with the resource's other routers, so that quotas need no server of their own."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from typing import NoReturn

import aiohttp
import msgspec

from kvpush_common.logs import describe_error
from kvpush_common.urls import credentials_for
from kvpush_connector.internal_key import InternalKey
from kvpush_router.clock import ResponsiveClock, wait_at_most
from kvpush_router.errors import Unservable
from kvpush_router.scheduling.quota import OPEN_SECONDS, Hearsay, QuotaLedger, Usage
from kvpush_router.supervisor import Supervisor

log = logging.getLogger(__name__)

USAGE_ROUTE, SENDER_PARAMETER = "/kvpush/usage", "from"  # POST a Message, and get one
PERIOD_SECONDS, ANSWER_SECONDS, LISTING_SECONDS = 1, 0.5, 10
CALLS_PER_SECOND, LONGEST_PAUSE_SECONDS = 100, 0.1  # however many requests ask for an exchange


class Message(msgspec.Struct):
    router: str
    version: int  # rises with each of its messages
    usages: dict[str, Usage]
    of_silent: list[Hearsay] = []


@dataclass
class _Peer:
    is_ready: bool  # by Kubernetes
    is_self: bool = False
    is_down: bool = False  # nothing listens there, so it serves nobody
    is_being_called: bool = False
    has_answered: bool = False
    failing_since: float | None = None
    is_cut_off: bool = False


class PeerRouters:
    def __init__(
        self,
        ledger: QuotaLedger,
        key: InternalKey | None,
        session: aiohttp.ClientSession,
        clock: ResponsiveClock,
        supervisor: Supervisor,
    ) -> None:
        self._ledger, self._key, self._session, self._clock, self._supervisor = ledger, key, session, clock, supervisor
        self.own_id, self.are_new = secrets.token_hex(8), False  # the second holds until all have been asked once
        self._peers, self._versions = dict[str, _Peer](), itertools.count()
        self._wanted, self._woken, self._next_round = set[str](), asyncio.Event(), asyncio.Event()
        self._listed = asyncio.Event()

    def set_peers(self, are_ready: Mapping[str, bool]) -> None:
        """Takes them by URL. This router may be among them."""
        if are_ready.keys() - self._peers.keys():
            self.are_new = True
            self._woken.set()
        self._peers = {url: self._peers.get(url) or _Peer(is_ready) for url, is_ready in are_ready.items()}
        for url, peer in self._peers.items():
            peer.is_ready = are_ready[url]
        self._listed.set()

    async def wait_until_listed(self) -> None:
        """A router that has just started would otherwise take itself to be alone, and admit a whole quota again."""
        if not self._listed.is_set():
            await wait_at_most(LISTING_SECONDS, self._listed)
        if not self._listed.is_set():
            raise Unservable("This router has yet to find the other routers, which a quota needs. Try again shortly.")

    async def exchange(self, tenant: str) -> None:
        """Returns after a round that began after this call. Callers share one."""
        if not all(peer.is_self for peer in self._peers.values()):
            self._wanted.add(tenant)
            self._woken.set()
            await self._next_round.wait()

    async def take_leave(self) -> None:
        """Tells the others that its last requests have ended, and what they used."""
        await self._round(self._ledger.quotas)

    def answer(self, body: bytes) -> bytes:
        """Raises msgspec.DecodeError."""
        return self._message(self._hear(body).usages)

    async def run(self) -> NoReturn:
        all_due_at = 0.0
        while True:
            await wait_at_most(all_due_at - time.monotonic(), self._woken)
            self._woken.clear()
            tenants, waiting, were_new = self._wanted, self._next_round, self.are_new
            self._wanted, self._next_round = set(), asyncio.Event()
            if were_new or time.monotonic() >= all_due_at:
                tenants, all_due_at = set(self._ledger.quotas), time.monotonic() + PERIOD_SECONDS
            try:
                await self._round(tenants)
            finally:
                self.are_new &= not were_new
                waiting.set()
            await asyncio.sleep(min(LONGEST_PAUSE_SECONDS, (len(self._peers) - 1) / CALLS_PER_SECOND))

    async def _round(self, tenants: Collection[str]) -> None:
        """It does not wait for a peer that failed the last time, or each request near its quota would."""
        body, told = self._message(tenants), self._ledger.untold(tenants)
        others = {url: peer for url, peer in self._peers.items() if not peer.is_self}
        for url, peer in others.items():
            if peer.failing_since and not peer.is_being_called:
                self._supervisor.start("quota exchange", self._call(url, peer, body))
        await asyncio.gather(*(self._call(url, peer, body) for url, peer in others.items() if not peer.failing_since))
        self._ledger.note_told(told)
        serving = [peer for peer in others.values() if not (peer.is_self or peer.is_down)]
        self._ledger.routers = 1 + sum(not peer.is_cut_off for peer in serving)
        self._ledger.cut_off_routers = sum(peer.is_cut_off and peer.is_ready for peer in serving)

    async def _call(self, url: str, peer: _Peer, body: bytes) -> None:
        peer.is_being_called, headers = True, credentials_for(url, self._key)
        try:
            async with (
                self._clock.timeout(ANSWER_SECONDS),
                self._session.post(
                    url + USAGE_ROUTE, params={SENDER_PARAMETER: self.own_id}, data=body, headers=headers
                ) as response,
            ):
                response.raise_for_status()
                if not (is_self := response.status == HTTPStatus.NO_CONTENT):
                    self._hear(await response.read())
            peer.is_self, peer.is_down, peer.failing_since, peer.is_cut_off = is_self, False, None, False
            peer.has_answered = True
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            self._note_failure(url, peer, error)
        finally:
            peer.is_being_called = False

    def _message(self, tenants: Collection[str]) -> bytes:
        ledger, now = self._ledger, time.monotonic()
        usages, of_silent = ledger.tell(tenants, now), ledger.tell_of_silent(tenants, now)
        return msgspec.json.encode(Message(self.own_id, next(self._versions), usages, of_silent))

    def _hear(self, body: bytes) -> Message:
        message = msgspec.json.decode(body, type=Message)
        self._ledger.hear(message.router, message.version, message.usages, time.monotonic())
        for each in message.of_silent:
            if each.router != self.own_id:
                self._ledger.hear_of_silent(each, time.monotonic())
        return message

    def _note_failure(self, url: str, peer: _Peer, error: Exception) -> None:
        """A peer's last counts stand in for it for a while. One that has never answered has left none."""
        peer.is_down = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
        now, was_cut_off = time.monotonic(), peer.is_cut_off
        peer.failing_since = peer.failing_since or now
        peer.is_cut_off = not peer.is_down and (not peer.has_answered or now - peer.failing_since > OPEN_SECONDS)
        if peer.is_cut_off and peer.is_ready and not was_cut_off:
            fields = {"router": url, "error": describe_error(error)}
            log.warning("a router does not answer, so it is taken to use its share of each quota", extra=fields)

"""Carries reports between an engine's pods, over WebSockets. The first pod leads, and the others follow.

A rendezvous begins when every pod is there, and admits nobody after that. So a restarted container can never join the
processes that outlived its last run: its old connection has closed, which ends their rendezvous.
"""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from aiohttp import web

from kvpush_connector.group.group_status import LOST_SECONDS, GroupStatus, Report
from kvpush_connector.internal_key import TOKEN_HEADER, engines_key
from kvpush_connector.shape import Shape

ROUTE = "/kvpush/meeting"
RETRY_SECONDS = 1
CONNECT_SECONDS = 5
Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Rendezvous(ABC):
    def __init__(self, own: Report) -> None:
        self.own = own
        self.changed = asyncio.Event()
        self.left: str | None = None  # a pod that hung up after the rendezvous had begun

    @abstractmethod
    def status(self) -> GroupStatus | None:
        """Returns None until the rendezvous has begun."""

    @abstractmethod
    def awaited(self) -> str:
        """Says what it is waiting for, until it has begun."""

    @abstractmethod
    async def send(self) -> None:
        """Tells the others what this pod knows now."""


class Leader(Rendezvous):
    def __init__(self, own: Report, shape: Shape) -> None:
        super().__init__(own)
        self._shape, self._has_begun = shape, shape.pods == 1
        self._followers: dict[int, tuple[web.WebSocketResponse, Report, float]] = {}  # by place, with when it was heard

    def status(self) -> GroupStatus | None:
        if not self._has_begun:
            return None
        followers, now = [self._followers[place] for place in range(1, self._shape.pods)], time.monotonic()
        return GroupStatus(
            [self.own, *(each for _, each, _ in followers)], {each.pod: now - at for _, each, at in followers}
        )

    def awaited(self) -> str:
        pods = enumerate(self._shape.pods_of_engine(self.own.pod))
        return ", ".join(name for place, name in pods if place and place not in self._followers)

    async def send(self) -> None:
        if status := self.status():
            for socket, _, _ in list(self._followers.values()):
                await _send(socket, status.reports)

    async def receive_follower(self, request: web.Request) -> web.WebSocketResponse:
        if (key := engines_key()) and not key.opens(self.own.pod, request.headers.get(TOKEN_HEADER, "")):
            raise web.HTTPForbidden
        socket, place = web.WebSocketResponse(timeout=RETRY_SECONDS), 0
        await socket.prepare(request)
        with contextlib.suppress(msgspec.DecodeError):
            async for data in _messages(socket):
                report = msgspec.json.decode(data, type=Report)
                engine, place = self._shape.locate(report.pod)
                is_late = self._has_begun and not self._holds(place, socket)
                if engine != self.own.pod or not place or is_late:
                    break
                self._note(place, socket, report)
        if self._holds(place, socket):
            if self._has_begun:
                self.left = self._followers[place][1].pod
            else:
                del self._followers[place]
            self.changed.set()
        return socket

    def _holds(self, place: int, socket: web.WebSocketResponse) -> bool:
        return place in self._followers and self._followers[place][0] is socket

    def _note(self, place: int, socket: web.WebSocketResponse, report: Report) -> None:
        if not self._holds(place, socket) or self._followers[place][1] != report:
            self.changed.set()
        self._followers[place] = socket, report, (now := time.monotonic())
        # A follower whose node was lost while it waited has not hung up, and must not count.
        heard = sum(now - at < CONNECT_SECONDS for _, _, at in self._followers.values())
        self._has_begun |= heard == self._shape.pods - 1


class Follower(Rendezvous):
    def __init__(self, own: Report, leader_pod: str, url: str) -> None:
        super().__init__(own)
        self._leader_pod, self._url, self._last_error = leader_pod, url, "no answer yet"
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._reports: list[Report] = []
        self._heard_at = 0.0

    def status(self) -> GroupStatus | None:
        if not self._reports:
            return None
        reports = [self.own if each.pod == self.own.pod else each for each in self._reports]
        return GroupStatus(reports, {self._leader_pod: time.monotonic() - self._heard_at})

    def awaited(self) -> str:
        return "the other pods of its engine" if self._socket else f"{self._leader_pod} ({self._last_error})"

    async def send(self) -> None:
        if self._socket:
            await _send(self._socket, self.own)

    async def attend(self, session: aiohttp.ClientSession) -> None:
        """Connects, as often as it takes, and returns when a rendezvous that had begun is over."""
        headers = key.headers_for(self._leader_pod) if (key := engines_key()) else {}
        while not self._reports:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    # The pings find a leader whose node was lost before the rendezvous began.
                    self._socket = await session.ws_connect(
                        self._url + ROUTE, headers=headers, heartbeat=2 * LOST_SECONDS
                    )
                await self.send()
                async for data in _messages(self._socket):
                    reports, self._heard_at = msgspec.json.decode(data, type=list[Report]), time.monotonic()
                    if reports != self._reports:
                        self._reports = reports
                        self.changed.set()
            except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
                self._last_error = str(error) or "no answer"
            self._socket = None
            await asyncio.sleep(0 if self._reports else RETRY_SECONDS)
        self.left = self._leader_pod
        self.changed.set()


async def _messages(socket: Socket) -> AsyncIterator[bytes]:
    async for message in socket:
        if message.type is aiohttp.WSMsgType.BINARY:
            yield message.data


async def _send(socket: Socket, content: object) -> None:
    with contextlib.suppress(aiohttp.ClientError, OSError):  # the reader of that socket sees it end
        await socket.send_bytes(msgspec.json.encode(content))

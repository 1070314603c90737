"""Carries reports between an engine's pods, over WebSockets. The first pod hosts the meeting, and the others join it.

A meeting begins when every pod is there, and admits nobody after that. So a restarted container can never join the
processes that outlived its last run: its old connection has closed, which ends their meeting.
"""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

import aiohttp
import msgspec
from aiohttp import web

from kvpush_connector.group.roll import LOST_SECONDS, Report, Roll
from kvpush_connector.shape import Shape

ROUTE = "/kvpush/meeting"
RETRY_SECONDS = 1
CONNECT_SECONDS = 5
Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Meeting(ABC):
    def __init__(self, own: Report) -> None:
        self.own = own
        self.changed = asyncio.Event()
        self.left: str | None = None  # a pod that hung up after the meeting had begun

    @abstractmethod
    def roll(self) -> Roll | None:
        """Returns None until the meeting has begun."""

    @abstractmethod
    def awaited(self) -> str:
        """Says what it is waiting for, until it has begun."""

    @abstractmethod
    async def send(self) -> None:
        """Tells the others what this pod knows now."""


class Host(Meeting):
    def __init__(self, own: Report, shape: Shape) -> None:
        super().__init__(own)
        self._shape, self._has_begun = shape, shape.pods == 1
        self._guests: dict[int, tuple[web.WebSocketResponse, Report, float]] = {}  # by place, with when it was heard

    def roll(self) -> Roll | None:
        if not self._has_begun:
            return None
        guests, now = [self._guests[place] for place in range(1, self._shape.pods)], time.monotonic()
        return Roll([self.own, *(each for _, each, _ in guests)], {each.pod: now - at for _, each, at in guests})

    def awaited(self) -> str:
        stem, _, first = self.own.pod.rpartition("-")
        missing = (place for place in range(1, self._shape.pods) if place not in self._guests)
        return ", ".join(f"{stem}-{int(first) + place}" for place in missing)

    async def send(self) -> None:
        if roll := self.roll():
            for socket, _, _ in list(self._guests.values()):
                await _send(socket, roll.reports)

    async def receive_guest(self, request: web.Request) -> web.WebSocketResponse:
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
                self.left = self._guests[place][1].pod
            else:
                del self._guests[place]
            self.changed.set()
        return socket

    def _holds(self, place: int, socket: web.WebSocketResponse) -> bool:
        return place in self._guests and self._guests[place][0] is socket

    def _note(self, place: int, socket: web.WebSocketResponse, report: Report) -> None:
        if not self._holds(place, socket) or self._guests[place][1] != report:
            self.changed.set()
        self._guests[place] = socket, report, (now := time.monotonic())
        # A guest whose node was lost while it waited has not hung up, and must not count.
        heard = sum(now - at < CONNECT_SECONDS for _, _, at in self._guests.values())
        self._has_begun |= heard == self._shape.pods - 1


class Guest(Meeting):
    def __init__(self, own: Report, host_pod: str, url: str) -> None:
        super().__init__(own)
        self._host_pod, self._url, self._last_error = host_pod, url, "no answer yet"
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._reports: list[Report] = []
        self._heard_at = 0.0

    def roll(self) -> Roll | None:
        if not self._reports:
            return None
        reports = [self.own if each.pod == self.own.pod else each for each in self._reports]
        return Roll(reports, {self._host_pod: time.monotonic() - self._heard_at})

    def awaited(self) -> str:
        return "the other pods of its engine" if self._socket else f"{self._host_pod} ({self._last_error})"

    async def send(self) -> None:
        if self._socket:
            await _send(self._socket, self.own)

    async def attend(self, session: aiohttp.ClientSession) -> None:
        """Connects, as often as it takes, and returns when a meeting that had begun is over."""
        while not self._reports:
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    # The pings find a host whose node was lost before the meeting began.
                    self._socket = await session.ws_connect(self._url + ROUTE, heartbeat=2 * LOST_SECONDS)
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
        self.left = self._host_pod
        self.changed.set()


async def _messages(socket: Socket) -> AsyncIterator[bytes]:
    async for message in socket:
        if message.type is aiohttp.WSMsgType.BINARY:
            yield message.data


async def _send(socket: Socket, content: object) -> None:
    with contextlib.suppress(aiohttp.ClientError, OSError):  # the reader of that socket sees it end
        await socket.send_bytes(msgspec.json.encode(content))

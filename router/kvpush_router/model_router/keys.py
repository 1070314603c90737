"""Asks the resources' routers whether they accept a client's key. The model router holds no key itself."""

import asyncio
from collections.abc import Callable, Sequence

import aiohttp
from aiohttp import web

from kvpush_router.clock import ResponsiveClock
from kvpush_router.errors import BadRequest, Unservable
from kvpush_router.http.auth import KEY_NEEDED
from kvpush_router.model_router.forwarding import CONNECT_SECONDS, UNREACHABLE, for_routers

KEY_CHECK_PATH = "/v1/kvpush-key-check"  # a router answers 401 or 404 to what it does not serve, and wakes no engine


class KeyChecks:
    def __init__(self, urls: Sequence[str], session: aiohttp.ClientSession, clock: ResponsiveClock) -> None:
        self._urls, self._session, self._clock = urls, session, clock

    async def taking_the_key(self, http: web.Request) -> tuple[list[str], list[str]]:
        """Returns the resources that accept the client's key, and those that do not answer."""
        answers = await asyncio.gather(*(self._check_key(url, http) for url in self._urls))
        statuses = {url: answer and answer.status for url, answer in zip(self._urls, answers, strict=True)}
        lost = [url for url, status in statuses.items() if not status]
        if not (taking := [url for url, status in statuses.items() if status and status != 401]):
            raise Unservable(UNREACHABLE) if lost else BadRequest(KEY_NEEDED, 401)
        return taking, lost

    async def need_key(self, http: web.Request) -> None:
        if not await self._first_check(http, lambda answer: answer.status != 401):
            await self.taking_the_key(http)  # which raises the right error

    async def cors_headers(self, http: web.Request) -> dict[str, str]:
        """Returns a resource's, for an answer of its own."""
        answer = await self._first_check(http, lambda _: True) if "Origin" in http.headers else None
        headers = answer.headers.items() if answer else ()
        return {name: value for name, value in headers if name.startswith(("Access-Control-", "Vary"))}

    async def _first_check(
        self, http: web.Request, will_do: Callable[[aiohttp.ClientResponse], bool]
    ) -> aiohttp.ClientResponse | None:
        """It does not wait for the others, since one may be lost."""
        checks = [asyncio.ensure_future(self._check_key(url, http)) for url in self._urls]
        try:
            for check in asyncio.as_completed(checks):
                if (answer := await check) and will_do(answer):
                    return answer
            return None
        finally:
            for each in checks:
                each.cancel()

    async def _check_key(self, url: str, http: web.Request) -> aiohttp.ClientResponse | None:
        try:
            async with (
                self._clock.timeout(CONNECT_SECONDS),
                self._session.get(url + KEY_CHECK_PATH, headers=for_routers(http)) as answer,
            ):
                return answer
        except (aiohttp.ClientError, TimeoutError):
            return None

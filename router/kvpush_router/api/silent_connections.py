"""Closes connections that never send a whole request's headers. aiohttp would keep them for an hour, as if idle."""

import asyncio
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler

from kvpush_router.clock import ResponsiveClock

SWEEPS_PER_TIMEOUT = 4


class SilentConnections:
    def __init__(self, clock: ResponsiveClock, most_seconds: float) -> None:
        self._clock, self._most_seconds = clock, most_seconds
        self._silent_since: dict[web.RequestHandler, float | None] = {}  # none once it has sent a request

    @web.middleware
    async def note_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._silent_since[request.protocol] = None
        return await handler(request)

    async def run(self, server: web.Server) -> NoReturn:
        while True:
            await asyncio.sleep(self._most_seconds / SWEEPS_PER_TIMEOUT)
            now = self._clock.now()
            self._silent_since = {each: self._silent_since.get(each, now) for each in server.connections}
            for connection, since in self._silent_since.items():
                if since is not None and now - since > self._most_seconds:
                    connection.force_close()

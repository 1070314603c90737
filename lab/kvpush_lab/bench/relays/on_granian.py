"""A relay whose server is granian, which is written in Rust. Granian has no client, so that is aiohttp's."""

import asyncio
import sys
from functools import partial
from typing import Any

import aiohttp
from granian import Granian
from granian.constants import Interfaces, Loops

from kvpush_lab.bench.relays import JSON, ROUTE, collect_garbage_as_the_router_does, prefill_body


class Relay:
    def __init__(self, prefill: str, decode: str) -> None:
        self._prefill, self._decode = prefill + ROUTE, decode + ROUTE

    def __rsgi_init__(self, loop: asyncio.AbstractEventLoop) -> None:
        async def open_session() -> aiohttp.ClientSession:
            return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())

        self._session = loop.run_until_complete(open_session())
        collect_garbage_as_the_router_does()

    async def __rsgi__(self, scope: Any, protocol: Any) -> None:
        if scope.path != ROUTE:
            protocol.response_str(200, [], '"ok"')
            return
        body = await protocol()
        first_leg = asyncio.create_task(self._send_prefill(prefill_body(body)))
        async with self._session.post(self._decode, data=body, headers=JSON) as answer:
            stream = protocol.response_stream(200, [("Content-Type", "text/event-stream")])
            while chunk := await answer.content.readany():
                await stream.send_bytes(chunk)
        await first_leg

    async def _send_prefill(self, body: bytes) -> None:
        async with self._session.post(self._prefill, data=body, headers=JSON) as answer:
            await answer.read()


if __name__ == "__main__":
    port, prefill, decode = sys.argv[1:]
    server = Granian("relay", port=int(port), interface=Interfaces.RSGI, loop=Loops.uvloop, log_enabled=False)
    load: Any = partial(Relay, prefill, decode)  # granian's own types know only of apps that are functions
    server.serve(target_loader=load, wrap_loader=False)

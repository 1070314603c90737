"""A relay with aiohttp's server and client, which the router uses too."""

import asyncio
import sys

import aiohttp
import uvloop
from aiohttp import web

from kvpush_lab.bench.relays import JSON, ROUTE, collect_garbage_as_the_router_does, prefill_body


async def application(prefill: str, decode: str) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())

    async def send_prefill(body: bytes) -> None:
        async with session.post(prefill + ROUTE, data=body, headers=JSON) as answer:
            await answer.read()

    async def relay(request: web.Request) -> web.StreamResponse:
        body = await request.read()
        first_leg = asyncio.create_task(send_prefill(prefill_body(body)))
        async with session.post(decode + ROUTE, data=body, headers=JSON) as answer:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            while chunk := await answer.content.readany():
                await response.write(chunk)
        await first_leg
        return response

    async def health(request: web.Request) -> web.Response:
        return web.json_response("ok")

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.post(ROUTE, relay), web.get("/health", health)])
    collect_garbage_as_the_router_does()
    return app


if __name__ == "__main__":
    port, prefill, decode = sys.argv[1:]
    loop = uvloop.new_event_loop()
    web.run_app(application(prefill, decode), host="127.0.0.1", port=int(port), access_log=None, loop=loop)

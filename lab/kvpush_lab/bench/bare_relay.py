"""The least that any router on aiohttp must do: send two requests, and relay one's stream. It is the floor for ours."""

import asyncio
import gc
import sys

import aiohttp
import uvloop
from aiohttp import web

JSON = {"Content-Type": "application/json"}


async def application(prefill: str, decode: str) -> web.Application:
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar())

    async def send_prefill(body: bytes) -> None:
        async with session.post(f"{prefill}/v1/completions", data=body, headers=JSON) as answer:
            await answer.read()

    async def relay(request: web.Request) -> web.StreamResponse:
        body = await request.read()
        first_leg = asyncio.create_task(send_prefill(body.rpartition(b',"max_tokens"')[0] + b"}"))
        async with session.post(f"{decode}/v1/completions", data=body, headers=JSON) as answer:
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            while chunk := await answer.content.readany():
                await response.write(chunk)
        await first_leg
        return response

    async def health(request: web.Request) -> web.Response:
        return web.json_response("ok")

    app = web.Application(client_max_size=2**24)
    app.add_routes([web.post("/v1/completions", relay), web.get("/health", health)])
    gc.freeze()
    gc.set_threshold(20_000)
    return app


if __name__ == "__main__":
    port, prefill, decode = sys.argv[1:]
    loop = uvloop.new_event_loop()
    web.run_app(application(prefill, decode), host="127.0.0.1", port=int(port), access_log=None, loop=loop)

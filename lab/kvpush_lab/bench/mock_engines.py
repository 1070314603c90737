"""A prefill and a decode engine that do no work, so that a router's own cost is all there is to measure."""

import asyncio
import sys

import msgspec
import uvloop
from aiohttp import web

from kvpush_connector.contract import IDENTITY_ROUTE, PROGRESS_ROUTE, Connector, Identity, Progress, Role

CHUNK = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1790000000,"model":"m",'
    b'"choices":[{"index":0,"text":" token","logprobs":null,"finish_reason":null,"stop_reason":null}],"usage":null}\n\n'
)
CHUNK_SECONDS = 0.02
HOLD = 999_999  # as max_tokens: the stream stays open until a POST to /finish
TRANSFER = {"do_remote_prefill": True, "remote_engine_id": "p", "remote_host": "127.0.0.1", "remote_port": 1}
TRANSFER |= {"tp_size": 1, "pp_size": 1, "remote_request_id": "r", "remote_block_ids": [[1]], "transfer_mode": "push"}


class Request(msgspec.Struct):
    max_tokens: int = 1
    stream: bool = False


def application(role: Role) -> web.Application:
    finish = asyncio.Event()

    async def complete(request: web.Request) -> web.StreamResponse:
        asked = msgspec.json.decode(await request.read(), type=Request)
        if not asked.stream:
            return web.json_response({"choices": [], "kv_transfer_params": TRANSFER if role is Role.PREFILL else None})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(CHUNK)
        if asked.max_tokens == HOLD:
            await finish.wait()
        for _ in range(0 if asked.max_tokens == HOLD else asked.max_tokens - 1):
            await asyncio.sleep(CHUNK_SECONDS)
            await response.write(CHUNK)
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def anything_else(request: web.Request) -> web.Response:
        if request.path == "/finish":
            finish.set()
            finish.clear()
        identity = Identity(f"{role}.1", role, Connector.KV_PUSH, "127.0.0.1", 1, 1)
        answer: object = (
            identity if request.path == IDENTITY_ROUTE else Progress.WAITING if PROGRESS_ROUTE in request.path else {}
        )
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/completions", complete)
    app.router.add_route("*", "/{path:.*}", anything_else)
    return app


if __name__ == "__main__":
    role, port = Role(sys.argv[1]), int(sys.argv[2])
    web.run_app(
        application(role), host="127.0.0.1", port=port, backlog=4096, access_log=None, loop=uvloop.new_event_loop()
    )

"""Engines that do no work, so that a router's own cost is all there is to measure. One process serves many ports."""

import asyncio
import sys
import time
from functools import partial

import msgspec
import uvloop
from aiohttp import web

from kvpush_common.open_files import allow_most_open_files
from kvpush_connector.contract import (
    IDENTITY_ROUTE,
    OPEN_REQUESTS_ROUTE,
    PROGRESS_ROUTE,
    Connector,
    Identity,
    Progress,
    Role,
)
from kvpush_connector.handoff.messages import PROTOCOL_VERSION
from kvpush_connector.journal import END, OPEN, STEP, WATCH_HEADER, Watch, mark
from kvpush_lab.client import try_json
from kvpush_lab.processes import free_port, wait_until
from kvpush_lab.stack import Stack

CHUNK = (
    b'data: {"id":"cmpl-0123456789abcdef0123456789abcdef","object":"text_completion","created":1790000000,"model":"m",'
    b'"choices":[{"index":0,"text":" token","logprobs":null,"finish_reason":null,"stop_reason":null}],"usage":null}\n\n'
)
MARKS = mark(OPEN), mark(STEP, b"[[12345],1]"), mark(END)
CHUNK_SECONDS = 0.02
HOLD = 999_999  # as max_tokens: the stream stays open until a POST to /finish
FLOOD, FLOOD_WRITES = 999_998, 1000  # likewise: it sends a megabyte a second, to fill the buffers of a stalled reader
STAMPED = 99_999  # likewise: each event holds the time at which it was sent
MOST_PARSED_BYTES = 2**20  # a larger body gets a whole answer, so that parsing it does not stall the streams
TRANSFER = {"do_remote_prefill": True, "remote_engine_id": "p", "remote_host": "127.0.0.1", "remote_port": 1}
TRANSFER |= {"tp_size": 1, "pp_size": 1, "remote_request_id": "r", "remote_block_ids": [[1]], "transfer_mode": "push"}


class Request(msgspec.Struct):
    max_tokens: int = 1
    stream: bool = False


def application(role: Role) -> web.Application:
    finish = asyncio.Event()

    async def complete(request: web.Request) -> web.StreamResponse:
        if (request.content_length or 0) > MOST_PARSED_BYTES:
            while await request.content.readany():
                pass
            asked = Request()
        else:
            asked = msgspec.json.decode(await request.read(), type=Request)
        if not asked.stream:
            return web.json_response({"choices": [], "kv_transfer_params": TRANSFER if role is Role.PREFILL else None})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        opening, step, end = MARKS if request.headers.get(WATCH_HEADER) == Watch.JOURNAL else (b"", b"", b"")
        await response.write(opening + CHUNK + step)
        if asked.max_tokens == HOLD:
            await finish.wait()
        for _ in range(STAMPED if asked.max_tokens == STAMPED else 0):
            await asyncio.sleep(CHUNK_SECONDS)
            await response.write(b"data: %f\n\n" % time.monotonic() + step)
        for _ in range(FLOOD_WRITES if asked.max_tokens == FLOOD else 0):
            await response.write(CHUNK * 100 + step)
            await asyncio.sleep(CHUNK_SECONDS)
        for _ in range(0 if asked.max_tokens in (HOLD, FLOOD, STAMPED) else asked.max_tokens - 1):
            await asyncio.sleep(CHUNK_SECONDS)
            await response.write(CHUNK + step)
        await response.write_eof(b"data: [DONE]\n\n" + end)
        return response

    async def anything_else(request: web.Request) -> web.Response:
        if request.path == OPEN_REQUESTS_ROUTE:
            return web.Response(status=404)
        if request.path == "/finish":
            finish.set()
            finish.clear()
        name, version = f"{role}-{request.url.port}.1", PROTOCOL_VERSION
        identity = Identity(
            name, role, Connector.KV_PUSH, "127.0.0.1", 1, 1, keeps_journals=True, protocol_version=version
        )
        answer: object = (
            identity if request.path == IDENTITY_ROUTE else Progress.WAITING if PROGRESS_ROUTE in request.path else {}
        )
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    app = web.Application(client_max_size=2**24)
    app.router.add_post("/v1/completions", complete)
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_route("*", "/{path:.*}", anything_else)
    return app


async def serve(role: Role, ports: list[int]) -> None:
    runner = web.AppRunner(application(role), access_log=None, handler_cancellation=True)
    await runner.setup()
    for port in ports:
        await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
    await asyncio.Event().wait()


def start_mock_engines(stack: Stack, count: int = 1) -> dict[Role, list[str]]:
    """Returns the URLs of that many engines of each role."""
    allow_most_open_files()
    urls = {}
    for role in Role:
        ports = [free_port() for _ in range(count)]
        server = stack.start(f"mock-{role}", ports[-1], [sys.executable, "-m", __name__, role, *ports])
        wait_until(partial(try_json, server.url + IDENTITY_ROUTE), "the mock engines", needs=[server.daemon])
        urls[role] = [f"http://127.0.0.1:{port}" for port in ports]
    return urls


def as_members(urls: dict[Role, list[str]]) -> list[str]:
    return [f"--{role}={url}" for role in Role for url in urls[role]]


if __name__ == "__main__":
    uvloop.run(serve(Role(sys.argv[1]), [int(port) for port in sys.argv[2:]]))

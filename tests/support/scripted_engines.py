"""Stand-ins for vLLM's HTTP side, so that a router test can script faults that real engines give only by chance."""

import asyncio
import json
from collections import defaultdict
from dataclasses import dataclass

import msgspec
from aiohttp import web

from kvpush_connector import contract
from kvpush_connector.contract import Connector, Identity, Progress
from kvpush_connector.journal import FAULT_HEADER


@dataclass
class Seen:
    path: str
    headers: dict
    raw: bytes
    left: bool = False  # the router hung up before the answer's end

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def transfer(self):
        return self.body.get("kv_transfer_params", {})


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


async def open_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def drop_the_connection(request, seen):
    request.transport.abort()
    return web.Response()


async def hang(request, seen):
    if seen.body.get("stream"):
        await open_stream(request)
    await asyncio.Event().wait()


def status(code, message="scripted", fault=None):
    async def answer(request, seen):
        headers = {FAULT_HEADER: fault} if fault else {}
        return web.json_response({"error": {"message": message, "code": code}}, status=code, headers=headers)

    return answer


class ScriptedEngine:
    """By default, a decode leg answers only once some prefill engine has finished the same request."""

    def __init__(self, name, role, prefilled, connector=Connector.KV_PUSH, **identity):
        self.name, self.role, self.prefilled = name, role, prefilled
        self.identity = Identity(f"{name}.1", role, connector, "127.0.0.1", 5600, 1, **identity)
        self.seen, self.released = [], []
        self.script = self.answer  # for every leg
        self.alone = self.answer  # for a request that is not split
        self.usage, self.progress = {"prompt_tokens": 3}, Progress.WAITING
        self.asked = self.checks = 0  # for a request's progress, and for its open requests
        self.answers_polls = True
        self.receipt = None  # of any request that is asked about
        self.sent_bytes = None  # it claims to have sent that many for each request. With None, it cannot be asked

    async def start(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    def report(self, **identity):
        self.identity = msgspec.structs.replace(self.identity, **identity)

    async def stop(self):
        await self.runner.cleanup()

    async def _handle(self, request):
        if request.path.startswith("/kvpush/"):
            return self._control(request)
        if request.path == "/health":
            return web.Response(status=200 if self.answers_polls else 503)
        seen = Seen(request.path, request.headers, await request.read() or b"{}")
        self.seen.append(seen)
        try:
            return await (self.script if seen.transfer else self.alone)(request, seen)
        except asyncio.CancelledError:
            seen.left = True
            raise

    def _control(self, request):
        if not self.answers_polls:
            return web.Response(status=503)
        if self.identity is None:
            return web.Response(status=404)
        if request.path.startswith(contract.PROGRESS_ROUTE):
            self.asked += 1
            return web.json_response(self.progress)
        if request.path.startswith(contract.RECEIPT_ROUTE):
            return web.Response(body=msgspec.json.encode(self.receipt))
        if request.path == contract.OPEN_REQUESTS_ROUTE:
            if self.sent_bytes is None:
                return web.Response(status=404)
            self.checks += 1
            return web.json_response({seen.headers["X-Request-Id"]: self.sent_bytes for seen in self.seen})
        if request.method == "POST":
            self.released.append(request.path.rpartition("/")[2])
        return web.Response(body=msgspec.json.encode(self.identity))

    async def answer(self, request, seen):
        prefilled = self.prefilled[seen.headers["X-Request-Id"]]
        if seen.transfer.get("do_remote_decode"):
            prefilled.set()
            params = {"do_remote_prefill": True, "remote_engine_id": self.name, "remote_block_ids": [[7]]}
            mode = {"transfer_mode": "pull" if self.identity and self.identity.connector == "NixlPull" else "push"}
            return web.json_response({"kv_transfer_params": params | mode, "usage": self.usage})
        if seen.transfer:
            await prefilled.wait()
        if not seen.body.get("stream"):
            return web.json_response({"text": self.name, "usage": self.usage})
        response = await open_stream(request)
        await response.write(event(text=self.name) + event(usage=self.usage) + b"data: [DONE]\n\n")
        return response


def shared_prefill_state():
    return defaultdict(asyncio.Event)

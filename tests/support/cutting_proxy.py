"""Stands between a router and a real engine, and breaks chosen streams off at a chosen place."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from kvpush_connector.journal import END, MARK_END, MARK_START, STEP


@dataclass
class Cuts:
    """What the proxies share. A request is known by its `cache_salt`."""

    chance: random.Random
    after_tokens: dict[str, list[int]] = field(default_factory=dict)  # for each of a request's attempts in turn
    of_any_salt: list[int] = field(default_factory=list)  # likewise, for the other streams in the order that they come
    stopped: int = 0  # streams that have reached their place
    may_close: asyncio.Event = field(default_factory=asyncio.Event)  # until then, a stopped stream stays open
    resumes: list[dict] = field(default_factory=list)  # the transfer parameters of each request with a journal


@dataclass
class CuttingProxy:
    engine_url: str
    cuts: Cuts
    session: aiohttp.ClientSession
    is_open: bool = True
    url: str = ""

    async def handle(self, request):
        if not self.is_open:
            return web.Response(status=503)
        raw = await request.read()
        body = json.loads(raw or "{}")
        if "journal" in body.get("kv_transfer_params", {}):
            self.cuts.resumes.append(body["kv_transfer_params"])
        try:
            async with self.session.request(
                request.method, self.engine_url + request.path, data=raw, headers=request.headers
            ) as answer:
                if answer.content_type != "text/event-stream":
                    headers = {
                        name: value for name, value in answer.headers.items() if name.lower() != "transfer-encoding"
                    }
                    return web.Response(status=answer.status, body=await answer.read(), headers=headers)
                places = self.cuts.after_tokens.get(body.get("cache_salt"), self.cuts.of_any_salt)
                return await self._relay(request, answer, places.pop(0) if places else None)
        except aiohttp.ClientError:
            request.transport.abort()
            return web.Response()

    async def _relay(self, request, answer, cut_after):
        response = web.StreamResponse(headers={"Content-Type": answer.content_type})
        await response.prepare(request)
        tokens = 0
        while frame := await answer.content.readuntil(MARK_START):
            mark = await answer.content.readuntil(MARK_END)
            frame += mark
            if cut_after is not None and (tokens >= cut_after or mark.startswith(END)):
                await response.write(frame[: self.cuts.chance.randrange(len(frame))])
                self.cuts.stopped += 1
                await self.cuts.may_close.wait()
                request.transport.close()
                break
            tokens += len(json.loads(mark[1:])[0]) if mark.startswith(STEP) else 0
            await response.write(frame)
        return response


@asynccontextmanager
async def cutting_proxy(engine_url, cuts):
    async with aiohttp.ClientSession(read_bufsize=2**20) as session:
        proxy, app = CuttingProxy(engine_url, cuts, session), web.Application()
        app.router.add_route("*", "/{path:.*}", proxy.handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        proxy.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield proxy
        finally:
            await runner.cleanup()

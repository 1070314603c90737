"""Stands between an operator and the real API server, and misbehaves on request."""

import asyncio
import ssl
import threading
from contextlib import contextmanager

import aiohttp
from aiohttp import web

from kvpush_lab.processes import free_port


class ApiProxy:
    def __init__(self, server, ca_file):
        self._server, self._tls = server, ssl.create_default_context(cafile=ca_file)
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.fault = None  # "down", or a status to answer with
        self.refused = 0
        self.writes = []  # paths, the Lease aside
        self.after_write = lambda: None
        self._watches, self._silenced = set(), set()

    def fail(self, fault):
        self.fault = fault
        for transport in list(self._watches):
            self._loop.call_soon_threadsafe(transport.abort)

    def silence_open_watches(self):
        self._silenced |= self._watches

    async def _handle(self, request):
        transport = request.transport
        if self.fault:
            self.refused += 1
            if self.fault == "down":
                transport.abort()
                return web.Response()
            status = {"kind": "Status", "code": self.fault, "message": "scripted"}
            return web.json_response(status, status=self.fault, headers={"Retry-After": "1"})
        if request.method != "GET" and "/leases" not in request.path:
            self.writes.append(request.path)
        headers = {n: request.headers[n] for n in ("Authorization", "Content-Type", "Accept") if n in request.headers}
        url, body = self._server + request.raw_path, await request.read()
        async with self._session.request(request.method, url, headers=headers, data=body or None, ssl=self._tls) as up:
            if request.method != "GET" and "/leases" not in request.path:
                self.after_write()
            response = web.StreamResponse(status=up.status, headers={"Content-Type": up.headers["Content-Type"]})
            await response.prepare(request)
            if "watch" in request.query:
                self._watches.add(transport)
            try:
                async for chunk in up.content.iter_any():
                    if transport not in self._silenced:
                        await response.write(chunk)
                if transport in self._silenced:
                    await asyncio.Event().wait()
            finally:
                self._watches.discard(transport)
            return response

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        async with aiohttp.ClientSession() as self._session:
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", self._port).start()
            started.set()
            await self._stop.wait()
            await runner.cleanup()

    @contextmanager
    def running(self):
        started = threading.Event()
        thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)))
        thread.start()
        started.wait()
        try:
            yield self
        finally:
            self._loop.call_soon_threadsafe(self._stop.set)
            thread.join()

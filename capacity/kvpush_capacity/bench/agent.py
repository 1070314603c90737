"""The program of the benchmark's pod. It listens on loopback alone, so only a port-forward can reach it.

It ends by itself if the command falls silent, so a closed laptop leaves no load running.
"""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from kvpush_capacity.bench import protocol
from kvpush_capacity.bench.clients import started_clients
from kvpush_capacity.bench.protocol import Outcome, Progress, Run, Setup
from kvpush_capacity.bench.runner import Runner
from kvpush_capacity.errors import CapacityError
from kvpush_common.logs import describe_error
from kvpush_common.router_contract import API_KEY_VARIABLE
from kvpush_connector.internal_key import KEY_FILE_VARIABLE, InternalKey

WAIT_SECONDS, ENGINE_SECONDS = 1, 15
MOST_BODY_BYTES = 2**30


class Agent:
    def __init__(self, stack: AsyncExitStack, key: InternalKey | None) -> None:
        self._stack, self._key, self.heard_at = stack, key, time.monotonic()
        self._runner: Runner | None = None
        self._runs: dict[str, asyncio.Task[Outcome]] = {}  # only the latest

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MOST_BODY_BYTES)
        app.router.add_put(protocol.ENGINES_ROUTE, self._set_up)
        app.router.add_put(protocol.RUN_ROUTE, self._start)
        app.router.add_get(protocol.RUN_ROUTE, self._progress)
        return app

    async def _set_up(self, http: web.Request) -> web.Response:
        setup, enter = msgspec.json.decode(await http.read(), type=Setup), self._stack.enter_async_context
        if not self._runner:
            session = await enter(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=ENGINE_SECONDS)))
            self._runner = Runner(setup, self._key, await enter(started_clients(setup.clients)), session)
            self._stack.push_async_callback(self._runner.close)
            self._stack.callback(lambda: [each.cancel() for each in self._runs.values()])
        try:
            return self._answer(await self._runner.identities())
        except CapacityError as error:
            return web.Response(status=502, text=str(error))

    async def _start(self, http: web.Request) -> web.Response:
        assert self._runner
        run = msgspec.json.decode(await http.read(), type=Run)
        if (number := http.match_info["number"]) not in self._runs:
            self._runs = {number: asyncio.create_task(self._runner.run(run))}
        return self._answer(None)

    async def _progress(self, http: web.Request) -> web.Response:
        assert self._runner
        await asyncio.wait([task := self._runs[http.match_info["number"]]], timeout=WAIT_SECONDS)
        if not task.done():
            return self._answer(Progress(self._runner.stage))
        if error := task.exception():
            return self._answer(
                Progress(error=str(error) if isinstance(error, CapacityError) else describe_error(error))
            )
        return self._answer(Progress(outcome=task.result()))

    def _answer(self, value: object) -> web.Response:
        self.heard_at = time.monotonic()
        response = web.Response(body=msgspec.json.encode(value))
        response.enable_compression()
        return response


async def serve(port: int, key: InternalKey | None, silence_seconds: float = protocol.SILENCE_SECONDS) -> None:
    async with AsyncExitStack() as stack:
        agent = Agent(stack, key)
        server = web.AppRunner(agent.application(), access_log=None, shutdown_timeout=0.1)
        await server.setup()
        try:
            await web.TCPSite(server, "127.0.0.1", port).start()
            while (left := agent.heard_at + silence_seconds - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(left)
        finally:
            await server.cleanup()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # its children end with its container
    os.environ.pop(API_KEY_VARIABLE, None)  # or its routers would ask for it
    os.environ["OTEL_SDK_DISABLED"] = "true"  # and send a span for each chat
    file = os.environ.get(KEY_FILE_VARIABLE)
    uvloop.run(serve(protocol.PORT, InternalKey.read(Path(file)) if file else None))

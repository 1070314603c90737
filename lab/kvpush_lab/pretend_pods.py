"""The HTTP side of pods that do not run, for a control plane that has no nodes. Each has a loopback address."""

import asyncio
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from kvpush_common.labels import HTTP_PORT


@dataclass
class PretendPods:
    pages: dict[tuple[str, str], bytes] = field(default_factory=dict)  # by address and path. Any other gets 404
    requests: Counter[str] = field(default_factory=Counter)  # by path
    posted: list[tuple[str, bytes]] = field(default_factory=list)  # each with the address that it came to

    async def answer(self, request: web.BaseRequest) -> web.Response:
        address = request.host.partition(":")[0]
        self.requests[request.path] += 1
        if request.method == "POST":
            self.posted.append((address, await request.read()))
            return web.Response()
        page = self.pages.get((address, request.path))
        return web.Response(status=404 if page is None else 200, body=page)


def pod_address(number: int) -> str:
    return f"127.77.{number // 250}.{1 + number % 250}"


@contextmanager
def pretend_pods(addresses: Sequence[str]) -> Iterator[PretendPods]:
    """Serves from a thread of its own."""
    pods, loop = PretendPods(), asyncio.new_event_loop()

    async def start() -> web.ServerRunner:
        runner = web.ServerRunner(web.Server(pods.answer, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        for address in addresses:
            await web.TCPSite(runner, address, HTTP_PORT).start()
        return runner

    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield pods
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

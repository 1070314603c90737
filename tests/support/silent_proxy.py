"""Stands between a router and a real engine, and lets chosen connections die with no sign, as a lost NAT entry does."""

import asyncio
import math
from contextlib import asynccontextmanager, closing, suppress
from types import SimpleNamespace

from yarl import URL


@asynccontextmanager
async def silent_proxy(engine_url, after_bytes):
    """The first request with each of `marks` gets only the start of its answer: none at all, if it is not streamed."""
    proxy, tasks = SimpleNamespace(marks=set(), url=""), []

    async def relay(from_router, to_router):
        tasks.append(asyncio.current_task())
        from_engine, to_engine = await asyncio.open_connection("127.0.0.1", URL(engine_url).port)
        room = math.inf

        async def answers():
            nonlocal room
            while data := await from_engine.read(2**16):
                to_router.write(data[: max(0, min(room, len(data)))])
                room -= len(data)

        tasks.append(asyncio.create_task(answers()))
        with closing(to_router), closing(to_engine), suppress(ConnectionError, asyncio.CancelledError):
            while data := await from_router.read(2**16):
                if found := {mark for mark in proxy.marks if mark in data}:
                    proxy.marks -= found
                    room = after_bytes if b'"stream":true' in data else 0
                to_engine.write(data)

    with closing(await asyncio.start_server(relay, "127.0.0.1", 0)) as server:
        proxy.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        try:
            yield proxy
        finally:
            for task in tasks:
                task.cancel()

"""Floods a router that has 1 GiB with costly bodies and stalled clients, and times its other streams meanwhile."""

import asyncio
import itertools
import json
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from functools import partial

import aiohttp
from yarl import URL

from kvpush_lab.bench.mock_engines import FLOOD, STAMPED, as_members, start_mock_engines
from kvpush_lab.client import Scrape
from kvpush_lab.cluster.cgroups import memory_cap
from kvpush_lab.errors import LabError
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.flood_bodies import KINDS, Body
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Server, mock_stack

MIB = 2**20
SIZES = {"100 KB": 100_000, "1 MB": 1_000_000, "6.3 MiB": 63 * MIB // 10, "63 MiB": 63 * MIB}
AT_ONCE = {"100 KB": 1000, "1 MB": 300, "6.3 MiB": 100, "63 MiB": 20}
WATCHED_STREAMS, STALLED_CLIENTS = 10, 500
STALL_SECONDS = 10
WRITE_BYTES = 2**18

Figures = dict[str, object]


def flood() -> Verdict:
    phases: dict[str, Callable[[aiohttp.ClientSession, Server], Awaitable[Figures]]] = {
        name: partial(_send_bodies, name) for name in SIZES
    }
    phases["stalled clients"] = _stall_clients
    phases["all at once"] = _send_everything
    results, peaks, delays = {}, [], []
    with mock_stack() as stack:
        members = as_members(start_mock_engines(stack))
        for name, phase in phases.items():
            router = stack.start_router_for(members, f"--client-stall-timeout={STALL_SECONDS}")  # for its own peak
            with step(f"Flood with {name}"), memory_cap(router.daemon.pid, 1024 * MIB), ExitStack() as at_end:
                at_end.callback(router.daemon.kill)
                figures, delay = asyncio.run(_beside_streams(router, phase))
                peaks.append(round(router.daemon.peak_mib()))
                delays.append(round(1000 * delay))
                results[name] = figures | {"peak_mib": peaks[-1], "delay_ms": delays[-1]}
    totals: Figures = {"peak_mib": max(peaks), "longest_delay_ms": max(delays)}
    return Verdict({**results, **totals}, {"peak_mib": ("<=", 511)}, {"longest_delay_ms": ("<=", 250)})


async def _beside_streams(
    router: Server, phase: Callable[[aiohttp.ClientSession, Server], Awaitable[Figures]]
) -> tuple[Figures, float]:
    """Runs a phase while streams tick in another process. Returns its figures, and the longest delay of any tick."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        watcher = await asyncio.create_subprocess_exec(
            sys.executable, "-m", __name__, router.url, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE
        )
        try:
            assert watcher.stdout
            await watcher.stdout.readline()
            figures = await phase(session, router)
        finally:
            output, _ = await watcher.communicate(b"\n")
    if watcher.returncode:
        raise LabError("a stream broke during the flood")
    return figures, float(output)


async def _send(session: aiohttp.ClientSession, router: Server, body: Body) -> int:
    async def parts() -> AsyncIterator[bytes]:
        for start in range(0, len(body.data), WRITE_BYTES):
            yield body.data[start : start + WRITE_BYTES]

    headers = {"Content-Length": str(len(body.data))} | ({"Content-Encoding": "gzip"} if body.is_gzip else {})
    async with session.post(router.url + body.api, data=parts(), headers=headers) as response:
        await response.read()
        return response.status


async def _send_together(session: aiohttp.ClientSession, router: Server, bodies: list[Body]) -> Figures:
    """Some may be turned away with a 429."""
    statuses = await asyncio.gather(*(_send(session, router, body) for body in bodies))
    if wrong := Counter(got for got, body in zip(statuses, bodies, strict=True) if got not in (body.status, 429)):
        raise LabError(f"the flood got the statuses {dict(wrong)}")
    return {"at_once": len(bodies), "served": statuses.count(200)}


def _mix(size: str) -> list[Body]:
    return list(itertools.islice(itertools.cycle([make(SIZES[size]) for make in KINDS.values()]), AT_ONCE[size]))


async def _send_bodies(size: str, session: aiohttp.ClientSession, router: Server) -> Figures:
    """Sends each kind alone, to time it, and then all kinds together."""
    bodies, milliseconds = _mix(size), {}
    await _send(session, router, KINDS["text"](2 * MIB))  # which starts the parser's process
    for kind, body in zip(KINDS, bodies, strict=False):
        began = time.monotonic()
        if (status := await _send(session, router, body)) != body.status:
            raise LabError(f"a body of {kind} got {status}")
        milliseconds[kind] = round(1000 * (time.monotonic() - began))
    return {"milliseconds": milliseconds} | await _send_together(session, router, bodies)


async def _send_everything(session: aiohttp.ClientSession, router: Server) -> Figures:
    """The largest go first, so that they get their room."""
    bodies = [body for size in reversed(SIZES) for body in _mix(size)]
    sent, stalled = await asyncio.gather(_send_together(session, router, bodies), _stall_clients(session, router))
    return sent | stalled


async def _stall_clients(session: aiohttp.ClientSession, router: Server) -> Figures:
    """Opens streams that are never read, and uploads that never end. Waits until the router has ended them all."""
    unread = json.dumps({"prompt": "a", "max_tokens": FLOOD, "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
    loop, url = asyncio.get_running_loop(), URL(router.url)
    with ExitStack() as opened:
        for sent in [head % len(unread) + unread, head % MIB + b" " * 100_000] * STALLED_CLIENTS:
            connection = opened.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.setblocking(False)
            await loop.sock_connect(connection, (url.host, url.port))
            await loop.sock_sendall(connection, sent)

        def are_all_ended() -> bool:
            return Scrape(router.url).total("kvpush_router_active_requests") == WATCHED_STREAMS

        await asyncio.to_thread(wait_until, are_all_ended, "the stalled clients to be cut off", 120, interval=1)
    return {"cut_off": Scrape(router.url).total("kvpush_router_stalled_clients_total")}


async def _watch_streams(url: str) -> None:
    """Prints the longest time that any event took from the engine to here, once a line has come on its input."""
    longest = 0.0

    async def watch(response: aiohttp.ClientResponse) -> None:
        nonlocal longest
        async for line in response.content:
            if stamp := re.fullmatch(rb"data: ([0-9.]+)\n", line):
                longest = max(longest, time.monotonic() - float(stamp[1]))
        raise LabError("the stream ended")

    body = {"prompt": "a", "max_tokens": STAMPED, "stream": True}
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session, asyncio.TaskGroup() as group:
        responses = [await session.post(f"{url}/v1/completions", json=body) for _ in range(WATCHED_STREAMS)]
        watching = [group.create_task(watch(response)) for response in responses]
        print("watching", flush=True)
        await asyncio.to_thread(sys.stdin.readline)
        for task in watching:
            task.cancel()
    print(longest)


if __name__ == "__main__":
    asyncio.run(_watch_streams(sys.argv[1]))

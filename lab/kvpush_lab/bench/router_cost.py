"""Measures a router's own CPU and memory, in front of mock engines."""

import argparse
import asyncio
import inspect
import io
import random
import resource
import secrets
import sys
import time
from functools import partial

import aiohttp
import msgspec

from kvpush_connector.contract import Role
from kvpush_lab.bench import relays
from kvpush_lab.bench.mock_engines import HOLD, as_members, start_mock_engines
from kvpush_lab.bench.relays import JSON
from kvpush_lab.bench.results import KVPUSH, VLLM_ROUTER, Results
from kvpush_lab.bench.systems import start_vllm_router
from kvpush_lab.client import try_json
from kvpush_lab.errors import LabError
from kvpush_lab.processes import free_port, wait_until
from kvpush_lab.stack import Server, Stack

STREAM_COUNTS, PROMPT_KILOBYTES = (1000, 10_000), (100, 1000)
RELAYS = ("aiohttp", "granian", "httptools")
CHAT_BYTES, TOOL_RESULT_BYTES = 400_000, 6000


def body(prompt_bytes: int, max_tokens: int) -> bytes:
    prompt = random.randbytes(prompt_bytes // 2).hex()
    return msgspec.json.encode({"model": "paced", "prompt": prompt, "max_tokens": max_tokens, "stream": True})


def agents_chat() -> bytes:
    """A coding agent's turn: many tool calls, whose results are source code, with its quotes, brackets and lines."""
    code, messages = inspect.getsource(argparse) * 5, list[object]()
    messages += [{"role": "system", "content": "You write code."}, {"role": "user", "content": secrets.token_hex()}]
    for start in range(0, len(code), TOOL_RESULT_BYTES):
        read = {"name": "read_file", "arguments": f'{{"path": "argparse.py", "offset": {start}}}'}
        call = {"id": f"call_{start}", "type": "function", "function": read}
        result = {"role": "tool", "tool_call_id": call["id"], "content": code[start : start + TOOL_RESULT_BYTES]}
        messages += [{"role": "assistant", "content": "I will read on.", "tool_calls": [call]}, result]
        if start > CHAT_BYTES / 2 and len(msgspec.json.encode(messages)) >= CHAT_BYTES:
            break
    return msgspec.json.encode({"model": "paced", "messages": messages, "max_tokens": 1, "stream": True})


async def cpu_microseconds(session: aiohttp.ClientSession, router: Server) -> dict[str, float]:
    """Each request is split, and streamed."""
    request = await cpu_per_request(session, router, count=3000, clients=8, prompt_bytes=2048, chunks=1)
    stream = await cpu_per_request(session, router, count=100, clients=100, prompt_bytes=2048, chunks=201)
    chat = await _cpu_per_body(session, router, "/v1/chat/completions", [agents_chat() for _ in range(300)], 4, 1)
    return {"request": 1e6 * request, "event": 1e6 * (stream - request) / 200, "chat_400_kb": 1e6 * chat}


async def measure_routers(stack: Stack, results: Results, repeats: int) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    urls = start_mock_engines(stack)
    members, (prefill, decode) = as_members(urls), (urls[role][0] for role in Role)
    routers = {KVPUSH: stack.start_router_for(members), VLLM_ROUTER: start_vllm_router(stack, prefill, decode)}
    for library in RELAYS:
        port, module = free_port(), f"{relays.__name__}.on_{library}"
        relay = stack.start(library, port, [sys.executable, "-m", module, port, prefill, decode])
        wait_until(partial(try_json, f"{relay.url}/health"), f"the relay on {library}", needs=[relay.daemon])
        routers[f"bare {library} relay"] = relay

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(repeats + 2):  # these are quick, and noisier than the rest
            for name, router in routers.items():
                for what, cost in (await cpu_microseconds(session, router)).items():
                    results.add(f"Router CPU µs: {what}", name, cost)
        for count in STREAM_COUNTS:
            # New ones, for their peak memory. A stream takes two files, so a low limit on those needs more routers.
            fresh = [stack.start_router_for(members) for _ in range(-(-(2 * count + 500) // most_files))]
            began, dropped = time.monotonic(), await _hold_streams(session, fresh, decode, count)
            results.add(f"Routers that shared {count:,} streams", KVPUSH, len(fresh))
            results.add(f"Seconds to open and end {count:,} streams", KVPUSH, time.monotonic() - began)
            results.add(f"Router MiB with {count:,} open streams", KVPUSH, max(r.daemon.peak_mib() for r in fresh))
            results.add(f"Dropped of {count:,} open streams", KVPUSH, dropped)
        for kilobytes in PROMPT_KILOBYTES:
            router = stack.start_router_for(members)
            await cpu_per_request(session, router, 200, 50, 1000 * kilobytes, chunks=5)
            results.add(f"Router MiB with 50 prompts of {kilobytes:,} KB", KVPUSH, router.daemon.peak_mib())


async def cpu_per_request(
    session: aiohttp.ClientSession, router: Server, count: int, clients: int, prompt_bytes: int, chunks: int
) -> float:
    bodies = [body(prompt_bytes, chunks) for _ in range(count)]
    return await _cpu_per_body(session, router, "/v1/completions", bodies, clients, chunks)


async def _cpu_per_body(
    session: aiohttp.ClientSession, router: Server, path: str, bodies: list[bytes], clients: int, chunks: int
) -> float:
    async def client() -> None:
        while bodies:
            async with session.post(router.url + path, data=io.BytesIO(bodies.pop()), headers=JSON) as response:
                if (await response.read()).count(b"data: {") != chunks:
                    raise LabError(f"{router.name} answered {response.status}, without all its chunks")

    count, before = len(bodies), router.daemon.cpu_seconds()
    await asyncio.gather(*(client() for _ in range(clients)))
    return (router.daemon.cpu_seconds() - before) / count


async def _hold_streams(session: aiohttp.ClientSession, routers: list[Server], decode_url: str, count: int) -> int:
    """Opens all the streams before any ends. Returns how many did not arrive whole."""
    opening, opened = asyncio.Semaphore(100), asyncio.Semaphore(0)

    async def hold(router: Server) -> bool:
        try:
            async with opening:
                try:
                    response = await session.post(f"{router.url}/v1/completions", data=body(2048, HOLD), headers=JSON)
                finally:
                    opened.release()
            async with response:
                return (await response.read()).endswith(b"data: [DONE]\n\n")
        except aiohttp.ClientError:
            return False

    streams = asyncio.gather(*(hold(routers[number % len(routers)]) for number in range(count)))
    for _ in range(count):
        await opened.acquire()
    async with session.post(f"{decode_url}/finish"):
        return count - sum(await streams)

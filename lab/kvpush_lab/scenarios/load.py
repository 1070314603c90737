"""Streaming load from a background thread, with a record of what each client saw."""

import asyncio
import json
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum

import aiohttp

HUNG_SECONDS = 90
LONGEST_LOAD_SECONDS = 3600


class End(StrEnum):
    COMPLETE = "complete"
    FAILED = "failed"  # before its first byte
    BROKEN = "broken"  # with an error event
    CUT = "cut"  # without one
    HUNG = "hung"


@dataclass
class Exchange:
    prompt: list[int]
    max_tokens: int
    began: float = field(default_factory=time.monotonic)
    first_token: float | None = None
    ended: float = 0.0
    end: End = End.HUNG
    tokens: list[int] = field(default_factory=list)
    served: str = ""
    prefill: str = ""
    engine: str = ""
    error: str = ""
    cache_salt: str | None = None

    @property
    def ttft(self) -> float:
        return (self.first_token or self.ended) - self.began


def random_tokens(chance: random.Random, count: int) -> list[int]:
    return chance.choices(range(1000, 40000), k=count)


async def stream(session: aiohttp.ClientSession, url: str, exchange: Exchange) -> Exchange:
    body = {"prompt": exchange.prompt, "max_tokens": exchange.max_tokens, "temperature": 0}
    body |= {"stream": True, "return_token_ids": True, "cache_salt": exchange.cache_salt}
    try:
        async with asyncio.timeout(HUNG_SECONDS), session.post(f"{url}/v1/completions", json=body) as response:
            exchange.served, exchange.prefill, exchange.engine = (
                response.headers.get(f"X-KVPush-{name}", "") for name in ("Served", "Prefill", "Engine")
            )
            if response.status != 200:
                exchange.error = await response.text()
            else:
                await _read_events(response, exchange)
        exchange.end = _judge(exchange)
    except aiohttp.ClientError as error:
        exchange.end, exchange.error = End.CUT if exchange.tokens else End.FAILED, repr(error)
    except TimeoutError:
        exchange.end = End.HUNG
    exchange.ended = time.monotonic()
    return exchange


async def _read_events(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    async for line in response.content:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                exchange.error = json.dumps(event)
            else:
                exchange.first_token = exchange.first_token or time.monotonic()
                exchange.tokens += event["choices"][0]["token_ids"] or ()


def _judge(exchange: Exchange) -> End:
    if not exchange.tokens:
        return End.FAILED
    if exchange.error:
        return End.BROKEN
    return End.COMPLETE if len(exchange.tokens) == exchange.max_tokens else End.CUT


@contextmanager
def background_load(
    url: str, next_request: Callable[[], Exchange], clients: int = 0, per_second: float = 0
) -> Iterator[list[Exchange]]:
    """Sends load from `clients` that each wait for their answer, or at a steady rate.

    Yields a list that grows as requests end.
    """
    ended: list[Exchange] = []
    stop, deadline = threading.Event(), time.monotonic() + LONGEST_LOAD_SECONDS

    def is_running() -> bool:
        return not stop.is_set() and time.monotonic() < deadline

    async def ask(session: aiohttp.ClientSession) -> None:
        ended.append(await stream(session, url, next_request()))

    async def client(session: aiohttp.ClientSession) -> None:
        while is_running():
            await asyncio.gather(ask(session), asyncio.sleep(0.1))

    async def run() -> None:
        # A connection for each request, so that the Service spreads them over the routers.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with (
            aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as session,
            asyncio.TaskGroup() as tasks,
        ):
            for _ in range(clients):
                tasks.create_task(client(session))
            while per_second and is_running():
                tasks.create_task(ask(session))
                await asyncio.sleep(1 / per_second)

    thread = threading.Thread(target=lambda: asyncio.run(run()))
    thread.start()
    try:
        yield ended
    finally:
        stop.set()
        thread.join()

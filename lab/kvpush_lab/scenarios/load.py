"""Load from a background thread, with a record of what each client saw."""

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

from kvpush_lab.scenarios.apis import Answer, Api, Json

HUNG_SECONDS = 90
LONGEST_LOAD_SECONDS = 3600


class End(StrEnum):
    COMPLETE = "complete"
    REFUSED = "refused"  # by an engine, as a malformed request should be
    FAILED = "failed"  # before its first byte
    BROKEN = "broken"  # with an error event
    CUT = "cut"  # without one
    HUNG = "hung"


@dataclass
class Exchange:
    prompt: list[int] | str
    max_tokens: int
    api: Api = Api.COMPLETIONS
    is_streamed: bool = True
    flaw: Json | None = None  # fields that make the request malformed
    cache_salt: str | None = None
    fields: Json = field(default_factory=dict)  # more for its body
    headers: dict[str, str] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)
    first_token: float | None = None  # or rather the first event, which in most APIs comes with that token
    second_token: float | None = None
    gaps: list[float] = field(default_factory=list)  # between its events
    ended: float = 0.0
    end: End = End.HUNG
    status: int = 0
    answer: Answer = field(default_factory=Answer)
    served: str = ""
    prefill: str = ""
    engine: str = ""
    error: str = ""

    @property
    def longest_gap(self) -> float:
        return max(self.gaps, default=0.0)

    @property
    def ttft(self) -> float:
        return (self.first_token or self.ended) - self.began

    @property
    def time_to_second_token(self) -> float:
        return (self.second_token or self.ended) - self.began

    def again(self) -> "Exchange":
        return Exchange(self.prompt, self.max_tokens, self.api, self.is_streamed, self.flaw, fields=self.fields)


def random_tokens(chance: random.Random, count: int) -> list[int]:
    return chance.choices(range(1000, 40000), k=count)


async def stream(
    session: aiohttp.ClientSession, url: str, exchange: Exchange, seconds: float = HUNG_SECONDS
) -> Exchange:
    body = exchange.api.body(exchange.prompt, exchange.max_tokens, exchange.is_streamed)
    body |= {"cache_salt": exchange.cache_salt, **exchange.fields, **(exchange.flaw or {})}
    try:
        async with (
            asyncio.timeout(seconds),
            session.post(url + exchange.api, json=body, headers=exchange.headers) as response,
        ):
            exchange.status = response.status
            exchange.served, exchange.prefill, exchange.engine = (
                response.headers.get(f"X-KVPush-{name}", "") for name in ("Served", "Prefill", "Engine")
            )
            if response.status != 200:
                exchange.error = await response.text()
            elif exchange.is_streamed:
                await _read_events(response, exchange)
            else:
                exchange.answer.add(await response.json())
                exchange.first_token = time.monotonic()
        exchange.end = _judge(exchange)
    except aiohttp.ClientError as error:
        exchange.end, exchange.error = End.CUT if exchange.first_token else End.FAILED, repr(error)
    except TimeoutError:
        exchange.end = End.HUNG
    exchange.ended = time.monotonic()
    return exchange


async def _read_events(response: aiohttp.ClientResponse, exchange: Exchange) -> None:
    previous, texts = 0.0, 0
    async for line in response.content:
        if line.startswith(b"data: {"):
            event, now = json.loads(line.removeprefix(b"data: ")), time.monotonic()
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                exchange.error = json.dumps(event)
            else:
                exchange.first_token = exchange.first_token or now
                exchange.gaps += [now - previous] if previous else []
                previous = now
                length = len(exchange.answer.text)
                exchange.answer.add(event)
                texts += len(exchange.answer.text) > length
                if max(texts, len(exchange.answer.tokens)) >= 2:
                    exchange.second_token = exchange.second_token or now


def _judge(exchange: Exchange) -> End:
    if exchange.flaw and exchange.engine and exchange.status != 200:
        return End.REFUSED
    if not exchange.answer.text and not exchange.answer.tokens:
        return End.FAILED
    if exchange.error:
        return End.BROKEN
    return End.COMPLETE if exchange.answer.output_tokens == exchange.max_tokens else End.CUT


@contextmanager
def background_load(
    url: str,
    next_request: Callable[[], Exchange],
    clients: int = 0,
    per_second: float = 0,
    seconds: float = HUNG_SECONDS,
) -> Iterator[list[Exchange]]:
    """Sends load from `clients` that each wait for their answer, or at a steady rate.

    Yields a list that grows as requests end. One that takes more than `seconds` counts as hung.
    """
    ended: list[Exchange] = []
    stop, deadline = threading.Event(), time.monotonic() + LONGEST_LOAD_SECONDS

    def is_running() -> bool:
        return not stop.is_set() and time.monotonic() < deadline

    async def ask(session: aiohttp.ClientSession) -> None:
        ended.append(await stream(session, url, next_request(), seconds))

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

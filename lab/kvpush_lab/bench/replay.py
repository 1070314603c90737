"""Sends a trace's requests as streamed chats, and notes what each client saw."""

import asyncio
import random
import time
from collections.abc import Sequence

import aiohttp

from kvpush_capacity.goodput import Served
from kvpush_capacity.replay import send_when_due
from kvpush_capacity.traces.requests import Trace, TracedRequest
from kvpush_capacity.traces.text import messages_for
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.load import End, Exchange, stream

LONGEST_REQUEST_SECONDS = 300  # well beyond the router's queue timeout


def replay(trace: Trace, urls: Sequence[str], salt: str | None = None) -> list[Exchange]:
    """Each request goes to one of the URLs, drawn at random. Only replays with one salt share cached prompts."""
    return asyncio.run(_replay(trace, urls, salt or f"replay {time.monotonic()}"))


async def _replay(trace: Trace, urls: Sequence[str], salt: str) -> list[Exchange]:
    chance, exchanges = random.Random(1), dict[int, Exchange]()
    chosen_urls = [chance.choice(urls) for _ in trace]

    async def send(number: int, traced: TracedRequest, due: float) -> None:
        exchange = exchanges[number] = Exchange("", traced.answer_tokens, Api.CHAT, cache_salt=salt, began=due)
        exchange.fields = {"messages": messages_for(traced, number)}
        exchange.headers = {"X-Session-ID": f"{salt} {traced.session}"} if traced.session else {}
        await stream(http, chosen_urls[number], exchange, LONGEST_REQUEST_SECONDS)
        exchange.fields = {}  # a long replay's prompts would not fit in memory

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as http:
        await send_when_due(trace, send, time.monotonic())
    return [exchanges[number] for number in range(len(trace))]


def served(exchange: Exchange) -> Served:
    if exchange.end is not End.COMPLETE or exchange.first_token is None:
        return Served()
    tpot = (exchange.ended - exchange.first_token) / (exchange.max_tokens - 1) if exchange.max_tokens > 1 else 0
    return Served(exchange.ttft, tpot, exchange.served or "unsplit")

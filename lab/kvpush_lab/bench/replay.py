"""Sends a trace's requests as streamed chats, and notes what each client saw."""

import asyncio
import random
import time
from collections.abc import Sequence

import aiohttp

from kvpush_lab.goodput import Served
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.load import End, Exchange, stream
from kvpush_lab.traces.requests import Trace, Turns, by_session
from kvpush_lab.traces.text import messages_for

LONGEST_REQUEST_SECONDS = 300  # well beyond the router's queue timeout


def replay(trace: Trace, urls: Sequence[str], salt: str | None = None) -> list[Exchange]:
    """Each request goes to one of the URLs, drawn at random. Only replays with one salt share cached prompts."""
    return asyncio.run(_replay(trace, urls, salt or f"replay {time.monotonic()}"))


async def _replay(trace: Trace, urls: Sequence[str], salt: str) -> list[Exchange]:
    chance, began = random.Random(1), time.monotonic()
    chosen_urls = [chance.choice(urls) for _ in trace]

    async def play(turns: Turns) -> list[Exchange]:
        exchanges: list[Exchange] = []
        for number, traced in turns:
            due = began + traced.at if traced.pause is None else exchanges[-1].ended + traced.pause
            await asyncio.sleep(due - time.monotonic())
            exchange = Exchange("", traced.answer_tokens, Api.CHAT, cache_salt=salt, began=due)
            exchange.fields = {"messages": messages_for(traced, number)}
            exchange.headers = {"X-Session-ID": f"{salt} {traced.session}"} if traced.session else {}
            exchanges.append(await stream(http, chosen_urls[number], exchange, LONGEST_REQUEST_SECONDS))
            exchange.fields = {}  # a long replay's prompts would not fit in memory
        return exchanges

    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as http:
        return [each for session in await asyncio.gather(*map(play, by_session(trace))) for each in session]


def served(exchange: Exchange) -> Served:
    if exchange.end is not End.COMPLETE or exchange.first_token is None:
        return Served()
    tpot = (exchange.ended - exchange.first_token) / (exchange.max_tokens - 1) if exchange.max_tokens > 1 else 0
    return Served(exchange.ttft, tpot, exchange.served or "unsplit")

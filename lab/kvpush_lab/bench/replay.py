"""Sends a trace's requests at their times, as streamed chats, and notes what each client saw."""

import asyncio
import random
import time
from collections.abc import Sequence

import aiohttp

from kvpush_lab.goodput import Served
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.chaos_load import WORDS
from kvpush_lab.scenarios.load import End, Exchange, stream
from kvpush_lab.traces import BLOCK_TOKENS, Trace, TracedRequest

TEMPLATE_TOKENS = 30  # that the paced models' chat template adds
LONGEST_REQUEST_SECONDS = 300  # well beyond the router's queue timeout


def prompt_for(traced: TracedRequest, number: int) -> str:
    """Returns words of one token each. Equal block numbers give equal words, and the rest is the request's own."""
    count = max(1, traced.prompt_tokens - TEMPLATE_TOKENS)
    shared = [word for block in traced.blocks for word in random.Random(block).choices(WORDS, k=BLOCK_TOKENS)][:count]
    return " ".join(shared + random.Random(f"request {number}").choices(WORDS, k=count - len(shared)))


def replay(trace: Trace, urls: Sequence[str]) -> list[Exchange]:
    """Each request goes to one of the URLs, drawn at random. No replay finds another's prompts cached."""
    return asyncio.run(_replay(trace, urls))


async def _replay(trace: Trace, urls: Sequence[str]) -> list[Exchange]:
    chance, prompts = random.Random(1), [prompt_for(traced, number) for number, traced in enumerate(trace)]
    salt, began, tasks = f"replay {time.monotonic()}", time.monotonic(), []
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as session:
        for traced, prompt in zip(trace, prompts, strict=True):
            await asyncio.sleep(began + traced.at - time.monotonic())
            exchange = Exchange(prompt, traced.answer_tokens, Api.CHAT, cache_salt=salt, began=began + traced.at)
            tasks.append(asyncio.create_task(stream(session, chance.choice(urls), exchange, LONGEST_REQUEST_SECONDS)))
        return await asyncio.gather(*tasks)


def served(exchange: Exchange) -> Served:
    if exchange.end is not End.COMPLETE or exchange.first_token is None:
        return Served()
    tpot = (exchange.ended - exchange.first_token) / (exchange.max_tokens - 1) if exchange.max_tokens > 1 else 0
    return Served(exchange.ttft, tpot, exchange.served or "unsplit")

"""Checks answers against an engine that was never split."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import replace

import aiohttp

from kvpush_connector.contract import Connector, Role
from kvpush_lab.engines import Model
from kvpush_lab.errors import LabError
from kvpush_lab.progress import step
from kvpush_lab.scenarios.load import End, Exchange, stream
from kvpush_lab.stack import process_stack


def count_wrong_answers(exchanges: Sequence[Exchange], model: Model = Model.PACED) -> int:
    """Counts the answers that differ from the unsplit ones. A stream that broke off is checked as far as it got."""
    answered = [exchange for exchange in exchanges if exchange.first_token or exchange.end is End.REFUSED]
    unpaced = json.dumps({"pace_base_ms": 0, "pace_token_ms": 0})
    with step(f"Check {len(answered)} answers against an unsplit engine"), process_stack() as stack:
        flags = ["--no-enable-prefix-caching", f"--hf-overrides={unpaced}"]
        engine = stack.start_engine(Role.DECODE, model, Connector.NIXL_PULL, flags)
        stack.wait_for_engines()
        return sum(asyncio.run(_differences(engine.url, answered)))


async def _differences(url: str, answered: Sequence[Exchange]) -> list[bool]:
    turns = asyncio.Semaphore(32)
    connector = aiohttp.TCPConnector(force_close=True)  # vLLM closes a connection after a 500, and does not say so
    async with aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as session:

        async def differs(exchange: Exchange) -> bool:
            async with turns:
                expected = await stream(session, url, exchange.again())
            if exchange.flaw:
                return expected.status != exchange.status
            if expected.end is not End.COMPLETE:
                raise LabError(f"the reference engine failed: {expected.error}")
            ours, theirs = exchange.answer, expected.answer
            if exchange.end is not End.COMPLETE:
                return not theirs.text.startswith(ours.text) or theirs.tokens[: len(ours.tokens)] != ours.tokens
            return len(ours.ids) != 1 or replace(ours, ids=theirs.ids) != theirs

        return await asyncio.gather(*map(differs, answered))

"""Load from several tenants at once, with keys that can be rotated under it."""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from kvpush_capacity.traces.requests import Trace, TracedRequest
from kvpush_capacity.traces.text import TEMPLATE_TOKENS, prompt_for
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.load import Exchange, stream

LONGEST_REQUEST_SECONDS = 150  # beyond the router's queue timeout
KEY_SECONDS = 15  # in which a router must have read a change


class TenantKeys:
    """The files that routers read, and the key that each tenant's clients now send."""

    def __init__(self, folder: Path, tenants: Sequence[str]) -> None:
        self.folder, self.rotations = folder, 0
        self.current = {tenant: secrets.token_hex() for tenant in tenants}
        folder.mkdir()
        self._write(self.current)

    async def keep_rotating(self, session: aiohttp.ClientSession, urls: Sequence[str]) -> None:
        """Follows the manual: add the new keys, move the clients once every router has them, then drop the old."""
        while True:
            old, new = self.current, {tenant: secrets.token_hex() for tenant in self.current}
            self._write(old, new)
            await _until_routers_answer(session, urls, new, 200)
            self.current = new
            self._write(new)
            await _until_routers_answer(session, urls, old, 401)
            self.rotations += 1

    def _write(self, *generations: Mapping[str, str]) -> None:
        for tenant in self.current:
            (self.folder / tenant).write_text("".join(f"{keys[tenant]}\n" for keys in generations))


async def _until_routers_answer(
    session: aiohttp.ClientSession, urls: Sequence[str], keys: Mapping[str, str], status: int
) -> None:
    async with asyncio.timeout(KEY_SECONDS):
        for url, key in itertools.product(urls, keys.values()):
            while True:
                async with session.get(f"{url}/version", headers={"X-Api-Key": key}) as response:
                    if response.status == status:
                        break
                await asyncio.sleep(0.5)


@dataclass(frozen=True)
class Conduct:
    """How the clients behave."""

    sequences: Mapping[str, int] = field(default_factory=dict)  # that each of a tenant's requests asks for
    leave_after_seconds: float = LONGEST_REQUEST_SECONDS
    awaits_streams: bool = True  # that are running at the end


class TenantLoad:
    """Replays each tenant's trace, sending each request to a router drawn at random."""

    def __init__(self, traces: Mapping[str, Trace], urls: Sequence[str], keys: TenantKeys, conduct: Conduct) -> None:
        self._traces, self._urls, self._keys, self._conduct = traces, urls, keys, conduct
        self.exchanges: dict[str, list[Exchange]] = {tenant: [] for tenant in traces}
        self.began = 0.0

    async def run(self, seconds: float, rotates_keys: bool = False, patience: Mapping[str, float] = {}) -> None:
        """Sends for that long. A tenant's requests that have no token after its `patience` more are given up."""
        connector, self.began = aiohttp.TCPConnector(limit=0, force_close=True), time.monotonic()
        async with (
            aiohttp.ClientSession(connector=connector, read_bufsize=2**20) as session,
            asyncio.TaskGroup() as all_,
        ):
            rotating = all_.create_task(self._keys.keep_rotating(session, self._urls)) if rotates_keys else None
            await asyncio.gather(*(self._send(session, each, seconds, patience.get(each, 0)) for each in self._traces))
            if rotating:
                rotating.cancel()

    async def _send(self, session: aiohttp.ClientSession, tenant: str, seconds: float, patience: float) -> None:
        chance, salt, tasks = random.Random(tenant), f"{tenant} {self.began}", []
        for number, traced in enumerate(itertools.takewhile(lambda each: each.at < seconds, self._traces[tenant])):
            await asyncio.sleep(self.began + traced.at - time.monotonic())
            exchange = Exchange(_prompt(traced, number), traced.answer_tokens, Api.CHAT, cache_salt=f"{salt} {number}")
            exchange.headers["X-Api-Key"] = self._keys.current[tenant]
            if (sequences := self._conduct.sequences.get(tenant, 1)) > 1:
                exchange.fields = {"n": sequences, "temperature": 1}  # vLLM refuses several greedy ones
            self.exchanges[tenant].append(exchange)
            sending = stream(session, chance.choice(self._urls), exchange, self._conduct.leave_after_seconds)
            tasks.append(asyncio.create_task(sending))
        await asyncio.sleep(self.began + seconds - time.monotonic())
        await asyncio.wait(tasks, timeout=patience)
        for exchange, task in zip(self.exchanges[tenant], tasks, strict=True):
            if exchange.first_token is None or not (patience or self._conduct.awaits_streams):
                task.cancel()
        await asyncio.wait(tasks)

    def tokens_per_second(self, start: float, end: float, *tenants: str) -> float:
        """Counts a prompt at its first token, and an answer evenly from there to its end. Times count from `began`."""
        start, end, tokens = self.began + start, self.began + end, 0.0
        for each in itertools.chain(*(self.exchanges[tenant] for tenant in tenants or self.exchanges)):
            if first := each.first_token:
                within = max(0.0, min(each.ended, end) - max(first, start)) / (each.ended - first)
                tokens += each.answer.prompt_tokens * (start <= first < end) + each.answer.output_tokens * within
        return tokens / (end - start)


_TEXT = prompt_for(TracedRequest(0, 64_000, 1), 0).split()


def _prompt(traced: TracedRequest, number: int) -> str:
    """Is quicker than `prompt_for`, which a flood could not keep up with. Each request's salt makes its prompt new."""
    start = number * 37 % (len(_TEXT) // 2)
    return " ".join(_TEXT[start : start + max(1, traced.prompt_tokens - TEMPLATE_TOKENS)])

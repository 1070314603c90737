"""The workloads on paced engines. A repeat gives every system the same prompts, under a cache salt of its own."""

import asyncio
import json
import os
import random
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp

from kvpush_lab.bench.results import (
    ALWAYS_SPLIT,
    KVPUSH,
    NEVER_SPLIT,
    ONE_ENGINE,
    PULL,
    STOCK_PUSH,
    TWO_UNSPLIT,
    Results,
)
from kvpush_lab.bench.systems import Systems
from kvpush_lab.bench.transfers import transfer_totals
from kvpush_lab.engines import Model, engine_environment
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.engine import PYTHON
from kvpush_lab.scenarios.load import End, Exchange, random_tokens, stream

MAIN_SYSTEMS = (ONE_ENGINE, *TWO_UNSPLIT, PULL, STOCK_PUSH, KVPUSH)
LONG, CACHED = "TTFT ms: 2,048 new tokens", "TTFT ms: 2,048 cached and 20 new tokens"
FOLLOW_UP = "TTFT ms: a follow-up while prefill is busy"
VERY_LONG = "TTFT ms: 16,384 new tokens, with a small KV"
THRESHOLDS = (64, 128, 256, 512, 1024)


def second_token(row: str) -> str:
    return row.replace("TTFT", "Second token")


@dataclass(frozen=True)
class Steady:
    """A load of `vllm bench serve`."""

    model: Model
    per_second: float
    tokens_in: int
    tokens_out: int
    requests: int = 20

    @property
    def title(self) -> str:
        return f"{self.per_second:g} requests/s, {self.tokens_in:,} in, {self.tokens_out} out"

    def row(self, figure: str) -> str:
        return f"{figure} ms: {self.title}"

    def transfer_row(self, figure: str) -> str:
        return f"{figure}, for one request: {self.title}"


STEADY = Steady(Model.PACED, 2, 1024, 64)
SHORT_STEPS = Steady(Model.PACED_DEEP, 1, 4096, 128)
STEADY_TTFT, STEADY_TPOT = STEADY.row("TTFT"), STEADY.row("TPOT")
STEADY_FIGURES = {
    "TTFT": "median_ttft_ms",
    "Second token": "median_second_token_ms",
    "TPOT": "median_tpot_ms",
    "Time for each token after the second": "median_later_gap_ms",
}


class Workloads:
    def __init__(self, session: aiohttp.ClientSession, systems: Systems, results: Results, suffix: str) -> None:
        self._session, self._systems, self._results, self._suffix = session, systems, results, suffix

    async def ask(self, system: str, prompt: list[int], max_tokens: int = 2) -> Exchange:
        url = self._systems.urls[system]
        exchange = await stream(self._session, url, Exchange(prompt, max_tokens, cache_salt=system))
        if exchange.end is not End.COMPLETE or exchange.served.startswith("fallback"):
            raise LabError(f"a request to {system} ended as {exchange.end}: {exchange.served} {exchange.error}")
        return exchange

    async def warm_up(self, chance: random.Random) -> None:
        """Touches every block of every cache, so that no measurement pays for a page fault."""
        for system in MAIN_SYSTEMS:
            for _ in range(3):
                await self.ask(system, random_tokens(chance, 3000))

    async def idle(self, chance: random.Random) -> None:
        prompts = [random_tokens(chance, 2048) for _ in range(3)]
        endings = [random_tokens(chance, 20) for _ in range(7)]
        for system in (*MAIN_SYSTEMS, ALWAYS_SPLIT):
            await self._time_two_tokens(LONG, system, prompts)
            await self._time_two_tokens(CACHED, system, [prompts[-1] + end for end in endings])

    async def very_long(self, chance: random.Random) -> None:
        prompts = [random_tokens(chance, 16_384) for _ in range(3)]
        for system in MAIN_SYSTEMS:
            await self._time_two_tokens(VERY_LONG, system, prompts)

    async def follow_ups(self, chance: random.Random) -> None:
        """Times one conversation, while two other clients keep sending long prompts."""
        seed = chance.random()
        for system in MAIN_SYSTEMS:
            own, others, ttfts = random.Random(seed), random.Random(-seed - 1), list[float]()
            turn = await self.ask(system, random_tokens(own, 1024), 4)
            background = asyncio.gather(*(self._keep_busy(system, others, ttfts) for _ in range(2)))
            while len(ttfts) < 7:
                await asyncio.sleep(own.uniform(0.1, 0.3))  # the user reads
                assert isinstance(turn.prompt, list)
                turn = await self.ask(system, turn.prompt + turn.answer.tokens + random_tokens(own, 20), 4)
                ttfts.append(turn.ttft)
            await background
            self._add(FOLLOW_UP, system, ttfts)

    async def threshold(self, chance: random.Random) -> None:
        """Measures what a prompt gains by staying on decode, and what that costs a stream that is running there."""
        for tokens in THRESHOLDS:
            for system in (NEVER_SPLIT, ALWAYS_SPLIT):
                alone = await self.ask(NEVER_SPLIT, random_tokens(chance, 8), 20)
                running = asyncio.create_task(self.ask(NEVER_SPLIT, random_tokens(chance, 8), 20))
                await asyncio.sleep(chance.uniform(0.06, 0.09))
                newcomer, bystander = await self.ask(system, random_tokens(chance, tokens)), await running
                stall = (bystander.ended - bystander.began) - (alone.ended - alone.began)
                self._add(f"TTFT ms beside a stream: {tokens} new tokens", system, [newcomer.ttft])
                self._add(f"That stream's delay in ms: {tokens} new tokens", system, [stall])

    async def scatter(self, engine_urls: list[str], tokens_each: int, chance: random.Random) -> None:
        """Fragments the free list, by running requests that grow side by side and so take blocks in turn."""
        for url in engine_urls:
            growing = (Exchange(random_tokens(chance, 15), tokens_each) for _ in range(64))
            await asyncio.gather(*(stream(self._session, url, exchange) for exchange in growing))

    def steady(self, client: "VllmBench", load: Steady, seed: int) -> None:
        for system in MAIN_SYSTEMS:
            with self._counting_transfers(system, load):
                figures = client.run(self._systems.urls[system], load, seed, salt=system)
            for figure, name in STEADY_FIGURES.items():
                self._results.add(load.row(figure) + self._suffix, system, figures[name])

    @contextmanager
    def _counting_transfers(self, system: str, load: Steady) -> Iterator[None]:
        """Adds what the load's transfers cost, as a mean for one request. An unsplit system has none."""
        pair = self._systems.pairs.get(system)
        before = transfer_totals(pair) if pair else {}
        yield
        after = transfer_totals(pair) if pair else {}
        if pair and after == before:
            raise LabError(f"{system} moved no KV, so its decode engine computed every prompt")
        for figure, total in after.items():
            row = load.transfer_row(figure) + self._suffix
            self._results.add(row, system, (total - before[figure]) / load.requests)

    async def _time_two_tokens(self, row: str, system: str, prompts: list[list[int]]) -> None:
        exchanges = [await self.ask(system, prompt) for prompt in prompts]
        self._add(row, system, [each.ttft for each in exchanges])
        self._add(second_token(row), system, [each.time_to_second_token for each in exchanges])

    async def _keep_busy(self, system: str, chance: random.Random, ttfts: list[float]) -> None:
        for _ in range(100):
            if len(ttfts) < 7:
                await self.ask(system, random_tokens(chance, 2048))

    def _add(self, row: str, system: str, seconds: list[float]) -> None:
        self._results.add(row + self._suffix, system, 1e3 * median(seconds))


class VllmBench:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def run(self, url: str, load: Steady, seed: int, salt: str) -> dict[str, float]:
        assert self._process.stdin and self._process.stdout
        flags = [f"--base-url={url}", f"--model={load.model.served_name}", f"--tokenizer={load.model.source}"]
        flags += ["--dataset-name=random", f"--random-input-len={load.tokens_in}", "--temperature=0"]
        flags += [f"--random-output-len={load.tokens_out}", f"--num-prompts={load.requests}"]
        flags += [f"--request-rate={load.per_second}", f"--seed={seed}", "--disable-tqdm"]
        flags += [f"--extra-body={json.dumps({'cache_salt': salt})}"]
        print(json.dumps(flags), file=self._process.stdin, flush=True)
        line = next((line for line in self._process.stdout if line.startswith('{"completed"')), "{}")
        figures: dict[str, float] = json.loads(line)
        if not figures or figures["failed"]:
            raise LabError(f"vllm bench serve failed against {url}; see {self._log}")
        return figures


@contextmanager
def vllm_bench(folder: Path) -> Iterator[VllmBench]:
    command, log = [str(PYTHON), "-m", "kvpush_lab_vllm.bench_client"], folder / "vllm-bench.log"
    env, pipe = engine_environment("lo") | {"HOME": str(folder), "PATH": os.defpath}, subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, env=env, text=True) as process,
    ):
        try:
            yield VllmBench(process, log)
        finally:
            process.kill()

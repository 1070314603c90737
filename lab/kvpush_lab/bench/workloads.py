"""The workloads on paced engines. A repeat gives every system the same prompts, under a cache salt of its own."""

import asyncio
import json
import os
import random
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from kvpush_lab.bench.results import ALWAYS_SPLIT, KVPUSH, NEVER_SPLIT, ONE_ENGINE, PULL, STOCK_PUSH, Results
from kvpush_lab.engines import Model, engine_environment
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.engine import PYTHON
from kvpush_lab.scenarios.load import End, Exchange, random_tokens, stream

MAIN_SYSTEMS = (ONE_ENGINE, PULL, STOCK_PUSH, KVPUSH)
LONG, CACHED = "TTFT ms: 2,048 new tokens", "TTFT ms: 2,048 cached and 20 new tokens"
FOLLOW_UP = "TTFT ms: a follow-up while prefill is busy"
STEADY_TTFT, STEADY_TPOT = "TTFT ms: 2 requests/s, 1,024 in, 64 out", "TPOT ms: 2 requests/s, 1,024 in, 64 out"
THRESHOLDS = (64, 128, 256, 512, 1024)


class Workloads:
    def __init__(self, session: aiohttp.ClientSession, urls: Mapping[str, str], results: Results, suffix: str) -> None:
        self._session, self._urls, self._results, self._suffix = session, urls, results, suffix

    async def ask(self, system: str, prompt: list[int], max_tokens: int = 1) -> Exchange:
        exchange = await stream(self._session, self._urls[system], Exchange(prompt, max_tokens, cache_salt=system))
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
            self._add(LONG, system, [(await self.ask(system, prompt)).ttft for prompt in prompts])
            self._add(CACHED, system, [(await self.ask(system, prompts[-1] + end)).ttft for end in endings])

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

    async def scatter(self, engine_urls: list[str], chance: random.Random) -> None:
        """Fragments the free list, by running requests that grow side by side and so take blocks in turn."""
        for url in engine_urls:
            growing = (Exchange(random_tokens(chance, 15), 100) for _ in range(64))
            await asyncio.gather(*(stream(self._session, url, exchange) for exchange in growing))

    def steady(self, client: "VllmBench", seed: int) -> None:
        for system in MAIN_SYSTEMS:
            figures = client.run(self._urls[system], seed)
            self._results.add(STEADY_TTFT + self._suffix, system, figures["median_ttft_ms"])
            self._results.add(STEADY_TPOT + self._suffix, system, figures["median_tpot_ms"])

    async def _keep_busy(self, system: str, chance: random.Random, ttfts: list[float]) -> None:
        for _ in range(100):
            if len(ttfts) < 7:
                await self.ask(system, random_tokens(chance, 2048))

    def _add(self, row: str, system: str, seconds: list[float]) -> None:
        self._results.add(row + self._suffix, system, 1e3 * median(seconds))


class VllmBench:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def run(self, url: str, seed: int) -> dict[str, float]:
        assert self._process.stdin and self._process.stdout
        flags = [f"--base-url={url}", f"--model={Model.PACED.served_name}", f"--tokenizer={Model.PACED.source}"]
        flags += ["--dataset-name=random", "--random-input-len=1024", "--random-output-len=64", "--temperature=0"]
        flags += ["--num-prompts=20", "--request-rate=2", f"--seed={seed}", "--disable-tqdm"]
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

"""Runs the benchmark's parts, one after another, each on processes of its own."""

import asyncio
import random
from collections.abc import Sequence
from pathlib import Path

import aiohttp

from kvpush_connector.contract import Role
from kvpush_lab.bench import Part
from kvpush_lab.bench.report import FRAGMENTED, SYNC, write_report
from kvpush_lab.bench.results import Results
from kvpush_lab.bench.router_cost import measure_routers
from kvpush_lab.bench.systems import start_systems
from kvpush_lab.bench.workloads import SHORT_STEPS, STEADY, Workloads, vllm_bench
from kvpush_lab.engines import Model
from kvpush_lab.progress import step
from kvpush_lab.stack import Stack, process_stack

ENGINE_PARTS = {
    Part.ENGINES: ("", Model.PACED, []),
    Part.SYNC_ENGINES: (SYNC, Model.PACED, ["--no-async-scheduling"]),
    Part.FRAGMENTED: (FRAGMENTED, Model.PACED, ["--block-size=16"]),
    Part.SHORT_STEPS: ("", Model.PACED_DEEP, []),
    Part.LONG_PROMPT: ("", Model.PACED_LONG, []),
}
SCATTERING_TOKENS = {Part.FRAGMENTED: 100, Part.SHORT_STEPS: 380}  # for each of 64 requests: nearly the whole cache


def run_bench(parts: Sequence[Part], repeats: int, output: Path) -> None:
    results = Results()
    for part in dict.fromkeys(Part.ENGINES if part is Part.ASYNC_ENGINES else part for part in parts):
        with process_stack() as stack:
            if part is Part.ROUTER:
                with step("Measure the routers, in front of mock engines"):
                    asyncio.run(measure_routers(stack, results, repeats))
            else:
                asyncio.run(_measure_engines(stack, part, results, repeats))
        table = write_report(results, output)  # after each part, so that a later failure loses nothing
    print(f"{table}\nThe JSON, this table and the plots are in {output}")


async def _measure_engines(stack: Stack, part: Part, results: Results, repeats: int) -> None:
    suffix, model, flags = ENGINE_PARTS[part]
    chance = random.Random(1)
    with vllm_bench(stack.folder) as client:
        with step(f"Start every system's engines{suffix}"):
            systems = start_systems(stack, model, flags)
        # A connection for each request: the steady workload leaves any that were kept idle for too long.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True), read_bufsize=2**20
        ) as session:
            workloads = Workloads(session, systems, results, suffix)
            await workloads.warm_up(chance)
            if tokens := SCATTERING_TOKENS.get(part):
                await workloads.scatter([engine.url for role in Role for engine in stack.engines[role]], tokens, chance)
            for repeat in range(repeats):
                with step(f"Repeat {repeat + 1} of {repeats}, of the part {part}"):
                    if part is Part.LONG_PROMPT:
                        await workloads.very_long(chance)
                        continue
                    if part not in SCATTERING_TOKENS:
                        await workloads.idle(chance)
                        await workloads.follow_ups(chance)
                    workloads.steady(client, SHORT_STEPS if part is Part.SHORT_STEPS else STEADY, seed=repeat)
                    if part is Part.ENGINES:
                        await workloads.threshold(chance)

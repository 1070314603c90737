"""Compares the router's CPU with vllm-router's, in front of mock engines. Both send the two legs of each request."""

import asyncio
from statistics import median

import aiohttp

from kvpush_connector.contract import Role
from kvpush_lab.bench.mock_engines import as_members, start_mock_engines
from kvpush_lab.bench.router_cost import cpu_microseconds
from kvpush_lab.bench.systems import start_vllm_router
from kvpush_lab.client import Scrape
from kvpush_lab.progress import step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Server, process_stack

MOST_RATIOS = {"request": 1.8, "event": 1.3, "chat_400_kb": 1.2}


def router_cost(rounds: int) -> Verdict:
    with process_stack() as stack:
        with step("Start the mock engines and the routers"):
            urls = start_mock_engines(stack)
            # A chance match of two prompts' hashes would have decode asked first, and a mock would then serve alone.
            ours = stack.start_router_for(as_members(urls), "--min-remote-prefill-tokens=0")
            theirs = start_vllm_router(stack, *(urls[role][0] for role in Role))
        with step(f"Measure the two in turn, {rounds} times"):
            costs = asyncio.run(_measure(ours, theirs, rounds))
        scrape = Scrape(ours.url)
        unsplit = scrape.total("kvpush_router_fallbacks_total") + scrape.total("kvpush_router_unsplit_requests_total")
    figures: dict[str, object] = {"unsplit_requests": unsplit}
    for what in MOST_RATIOS:
        figures[f"{what}_microseconds"] = round(median(each[what] for each, _ in costs))
        figures[f"{what}_ratios"] = ratios = [round(each[what] / other[what], 2) for each, other in costs]
        figures[f"{what}_vs_vllm_router"] = median(ratios)
    targets = {f"{what}_vs_vllm_router": ("<=", most) for what, most in MOST_RATIOS.items()}
    return Verdict(figures, {"unsplit_requests": ("==", 0)}, targets)


async def _measure(ours: Server, theirs: Server, rounds: int) -> list[list[dict[str, float]]]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return [[await cpu_microseconds(session, router) for router in (ours, theirs)] for _ in range(rounds)]

"""Compares a router's own cost in front of 256 by 256 mock engines with its cost in front of 2 by 2."""

import asyncio
import time
from statistics import median

import aiohttp

from kvpush_lab.bench.mock_engines import as_members, start_mock_engines
from kvpush_lab.bench.router_cost import cpu_per_request
from kvpush_lab.client import Scrape
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Server, mock_stack

SMALL, LARGE = 2, 256
ROUNDS, REQUESTS, CLIENTS = 5, 4000, 8
PROMPT_BYTES = {"split": 2048, "short": 200}
IDLE_SECONDS = 75  # long enough for the probes of idle pairs to begin


def large_fleet() -> Verdict:
    with mock_stack() as stack:
        with step("Start the mock engines and the routers"):
            urls = start_mock_engines(stack, LARGE)
            small = stack.start_router_for(as_members({role: each[:SMALL] for role, each in urls.items()}))
            large = stack.start_router_for(as_members(urls))
            warm_when_healthy = _warm_pairs(large)
            pairs = _warm_pairs_once_steady(large)
        with step(f"Leave them idle for {IDLE_SECONDS} s"):
            busiest = max(_share_of_a_core(large, IDLE_SECONDS / 5) for _ in range(5))
        with step("Send requests"):
            costs = {kind: asyncio.run(_costs(small, large, size)) for kind, size in PROMPT_BYTES.items()}
        fallbacks = Scrape(large.url).total("kvpush_router_fallbacks_total")
    ratios = {kind: [round(many / few, 2) for few, many in rounds] for kind, rounds in costs.items()}
    figures: dict[str, object] = {
        "pairs": pairs,
        "warm_pairs_when_healthy": warm_when_healthy,
        "idle_share_of_a_core": round(busiest, 3),
        "request_microseconds": [round(1e6 * median(each)) for each in zip(*costs["split"], strict=True)],
        "request_cost_ratios": ratios,
        "request_cost_ratio": max(map(median, ratios.values())),
        "fallbacks": fallbacks,
    }
    targets = {"request_cost_ratio": ("<=", 1.3), "idle_share_of_a_core": ("<=", 0.05)}
    return Verdict(figures, {"fallbacks": ("==", 0), "warm_pairs_when_healthy": (">=", LARGE)}, targets)


def _warm_pairs(router: Server) -> float:
    return Scrape(router.url).total("kvpush_router_pairs")


def _warm_pairs_once_steady(router: Server) -> float:
    counts = [-1.0]

    def is_steady() -> bool:
        counts.append(_warm_pairs(router))
        return counts[-1] == counts[-2]

    wait_until(is_steady, "the router to warm its pairs", interval=2)
    return counts[-1]


def _share_of_a_core(router: Server, seconds: float) -> float:
    before = router.daemon.cpu_seconds()
    time.sleep(seconds)
    return (router.daemon.cpu_seconds() - before) / seconds


async def _costs(small: Server, large: Server, prompt_bytes: int) -> list[list[float]]:
    """Measures the two in turn, so that both see the same machine."""
    async with aiohttp.ClientSession() as session:
        return [
            [await cpu_per_request(session, router, REQUESTS, CLIENTS, prompt_bytes, 1) for router in (small, large)]
            for _ in range(ROUNDS)
        ]

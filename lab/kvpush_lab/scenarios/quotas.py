"""Tenants with quotas flood a resource's two routers, on real pods, beside one that keeps within its own.

One flood goes to one router, and the other to both. Their excess would need several more engines, and the autoscaler
is on. A router is killed in the third minute, and its successor must learn what has been used.
"""

import asyncio
import itertools
import random
import signal
import time
from collections.abc import Sequence

import aiohttp

from kvpush_common import labels
from kvpush_lab import deploy
from kvpush_lab.bench.contest import ENGINE_FLAGS, MODEL
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.progress import step
from kvpush_lab.scenarios.apis import Api
from kvpush_lab.scenarios.chaos_load import WORDS
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, stream
from kvpush_lab.scenarios.stage import count_failures, deployed, with_tenants
from kvpush_lab.scenarios.verdict import Verdict

NAME, MINUTES, KILL_SECONDS = "quotas", 4, 150
TOKENS_PER_MINUTE, CONCURRENT_REQUESTS = 12_000, 3
ONE, BOTH, MODEST, PARALLEL = "one-router", "both-routers", "modest", "parallel"
# Requests a second. The floods ask for twenty times their quota, and the modest tenant for two thirds of its own.
RATES = {ONE: 12, BOTH: 12, MODEST: 0.4, PARALLEL: 6}
INVARIANTS = {
    **dict.fromkeys(("quota_error_on_one_router", "quota_error_on_both_routers"), ("<=", 0.1)),
    "most_concurrent_requests": ("==", CONCURRENT_REQUESTS),
    **dict.fromkeys(("refused_within_quota", "failed_requests", "engines_added", "shed_percent"), ("==", 0)),
}


def quotas(kubectl: Kubectl) -> Verdict:
    tenants = [{"name": name, "tokensPerMinute": TOKENS_PER_MINUTE} for name in (ONE, BOTH, MODEST)]
    tenants.append({"name": PARALLEL, "maxConcurrentRequests": CONCURRENT_REQUESTS})
    role = {"autoscaling": {"maxReplicas": 2}}
    resource = deploy.lab_resource(NAME, MODEL, ENGINE_FLAGS, router={"tenants": tenants}, prefill=role, decode=role)
    with deployed(kubectl, with_tenants(kubectl, resource, RATES)):
        routers = deploy.pod_urls(kubectl, NAME, labels.ROUTER_ROLE)
        with step(f"Flood for {MINUTES} minutes, and kill a router"):
            began = time.monotonic()
            sent = asyncio.run(_flood(list(routers.values()), Pod.find(kubectl, list(routers)[1]), began))
        status = kubectl.get("di", NAME)["status"]
        scaled = [
            it for it in kubectl.items("events") if (it["involvedObject"]["name"], it["reason"]) == (NAME, "ScaledUp")
        ]
    every = [each for exchanges in sent.values() for each in exchanges if each.status != 429]
    by_minute = {name: _shares_of_quota(sent[name], began) for name in (ONE, BOTH)}
    figures = {
        "shares_of_quota_by_minute": by_minute,
        "quota_error_on_one_router": round(max(abs(each - 1) for each in by_minute[ONE]), 3),
        "quota_error_on_both_routers": round(max(abs(each - 1) for each in by_minute[BOTH]), 3),
        "most_concurrent_requests": _most_streaming(sent[PARALLEL]),
        "refused": sum(map(len, sent.values())) - len(every),
        "refused_within_quota": sum(each.status == 429 for each in sent[MODEST]),
        # What was open on the killed router is lost with it, and nothing listens there for a moment.
        "failed_requests": count_failures(it for it in every if not -10 < it.began - began - KILL_SECONDS < 20),
        "engines_added": len(scaled),
        "shed_percent": status["measured"]["shedPercent"],
    }
    return Verdict(figures, INVARIANTS)


async def _flood(urls: Sequence[str], doomed: Pod, began: float) -> dict[str, list[Exchange]]:
    async def send(tenant: str) -> list[Exchange]:
        chance, tasks = random.Random(tenant), []
        for number in range(round(60 * MINUTES * RATES[tenant])):
            await asyncio.sleep(began + number / RATES[tenant] - time.monotonic())
            words = " ".join(chance.choices(WORDS, k=20 if tenant == PARALLEL else chance.randint(100, 400)))
            exchange = Exchange(words, chance.randint(10, 90), Api.CHAT, headers={"X-Api-Key": tenant})
            tasks.append(asyncio.create_task(stream(http, urls[0] if tenant == ONE else chance.choice(urls), exchange)))
        return await asyncio.gather(*tasks)

    asyncio.get_running_loop().call_later(KILL_SECONDS, doomed.signal, signal.SIGKILL)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True)) as http:
        return dict(zip(RATES, await asyncio.gather(*map(send, RATES)), strict=True))


def _shares_of_quota(exchanges: Sequence[Exchange], began: float) -> list[float]:
    """By the engines' counts. A flood takes each minute's tokens at its start, so the minutes are shifted a little."""
    tokens = [0] * MINUTES
    for each in exchanges:
        if (minute := int(each.began - began + 5) // 60) < MINUTES and each.end is End.COMPLETE:
            tokens[minute] += each.answer.prompt_tokens + each.answer.output_tokens
    return [round(each / TOKENS_PER_MINUTE, 3) for each in tokens]


def _most_streaming(exchanges: Sequence[Exchange]) -> int:
    changes = (change for it in exchanges if it.first_token for change in ((it.first_token, 1), (it.ended, -1)))
    return max(itertools.accumulate(step for _, step in sorted(changes)))

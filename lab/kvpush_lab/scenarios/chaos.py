"""Kills, freezes, restarts and cuts off the engines of a 2P2D deployment in turn, under checked load."""

import contextlib
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from kvpush_connector.contract import IDENTITY_ROUTE, Connector, Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import PACED_CACHE_BLOCKS, Model
from kvpush_lab.errors import LabError
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, background_load, random_tokens
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import Verdict, deployed

NAME = "chaos"
REQUESTS = 1000
FAULT_SECONDS = 15  # longer than the router's patience with a silent engine
FAULTS = ("freeze", "cut off", "cut one link", "kill", "restart")
PROMISES = ("wrong_answers", "hung_requests", "leaked_blocks", "unhealed_pairs", "failed_before_first_byte")
PAIRS = 4
HEALING_SECONDS = 60


@dataclass(frozen=True)
class Hit:
    engine: str
    began: float
    ended: float


def chaos(kubectl: Kubectl, connector: Connector) -> Verdict:
    two = {"replicas": 2}
    settings = {"kvTransfer": {"connector": connector}, "router": {"minRemotePrefillTokens": 0}}
    with deployed(kubectl, deploy.lab_resource(NAME, Model.PACED, (), prefill=two, decode=two, **settings)) as url:
        next_request, exchanges, hits, leaks = _requests(), list[Exchange](), [], Counter[str]()
        unhealed = 0
        for turn, fault in enumerate(FAULTS):
            for role in Role:
                with background_load(url, next_request, clients=6) as ended:
                    hits.append(_strike(kubectl, fault, role, turn, ended))
                exchanges += ended
                # Both are checked now, since a later restart would hide them.
                unhealed = max(unhealed, _count_unhealed_pairs(kubectl))
                _note_leaks(kubectl, leaks)
        with step(f"Go on to {REQUESTS} requests"), background_load(url, next_request, clients=6) as ended:
            wait_until(lambda: len(exchanges) + len(ended) >= REQUESTS, "the load to end", timeout=900)
        exchanges += ended
        _note_leaks(kubectl, leaks)

    ends = Counter(exchange.end for exchange in exchanges)
    interrupted = [exchange for exchange in exchanges if exchange.end in (End.BROKEN, End.CUT)]
    collateral = [exchange for exchange in interrupted if not any(_was_hit(exchange, hit) for hit in hits)]
    for exchange in [*collateral, *(each for each in exchanges if each.end in (End.FAILED, End.HUNG))][:10]:
        console.print(f"{exchange.end}: {exchange.served} {exchange.engine} {exchange.error}", markup=False)
    figures: dict[str, object] = {
        "connector": connector,
        "requests": len(exchanges),
        "wrong_answers": count_wrong_answers(exchanges),
        "hung_requests": ends[End.HUNG],
        "leaked_blocks": leaks.total(),
        "unhealed_pairs": unhealed,
        "failed_before_first_byte": ends[End.FAILED],
        "broken_streams": len(interrupted),
        "broken_streams_on_other_engines": len(collateral),
        "silent_cuts": ends[End.CUT],
        "fallbacks": sum(exchange.served.startswith("fallback") for exchange in exchanges),
        "slowest_first_token_seconds": round(max(exchange.ttft for exchange in exchanges), 1),
    }
    return Verdict(figures, dict.fromkeys((*PROMISES, "broken_streams_on_other_engines", "silent_cuts"), ("==", 0)))


def _requests() -> Callable[[], Exchange]:
    """Makes the load.

    Some prompts share a prefix, so that cached and pushed blocks mix, and some take several chunks.
    """
    chance = random.Random(1)
    prefixes = [[], [], *(random_tokens(chance, count) for count in (70, 200, 640))]
    lengths = (1, 40, 150, 300, 600, 1100)
    return lambda: Exchange(
        chance.choice(prefixes) + random_tokens(chance, chance.choice(lengths)), chance.randint(2, 24)
    )


def _strike(kubectl: Kubectl, fault: str, role: Role, turn: int, ended: list[Exchange]) -> Hit:
    pods = {each: Pod.find(kubectl, sorted(deploy.pod_urls(kubectl, NAME, each))[turn % 2]) for each in Role}
    pod = pods.pop(role)
    with step(f"{fault.capitalize()}: {pod.name}"):
        _wait_until_used(pod, ended)
        began = time.monotonic()
        if fault == "kill":
            pod.signal(signal.SIGKILL)
            wait_until(
                lambda: Pod.find(kubectl, pod.name).container_id != pod.container_id, "a new container", interval=1
            )
        elif fault == "restart":
            kubectl("delete", "pod", pod.name, "--grace-period=1")
        else:
            with pod.frozen() if fault == "freeze" else pod.cut_off(*pods.values() if fault == "cut one link" else ()):
                time.sleep(FAULT_SECONDS)
        hit = Hit("" if fault == "cut one link" else pod.name, began, time.monotonic())  # a link must break no stream
        wait_until(lambda: _all_serve(kubectl), "every engine to be back", timeout=400, interval=1)
    return hit


def _wait_until_used(pod: Pod, exchanges: list[Exchange]) -> None:
    """Waits until the engine has handoffs under way for the fault to hit.

    If an earlier fault has wedged it, this gives up and lets the fault come anyway.
    """
    seen = len(exchanges)
    with contextlib.suppress(LabError):
        wait_until(lambda: sum(pod.name in (e.prefill, e.engine) for e in exchanges[seen:]) >= 5, "traffic", timeout=45)


def _all_serve(kubectl: Kubectl) -> bool:
    routers = deploy.pod_urls(kubectl, NAME, "router").values()
    return all(client.try_json(f"{url}/health") == dict.fromkeys(Role, 2) for url in routers)


def _count_unhealed_pairs(kubectl: Kubectl) -> int:
    """Counts the pairs that some router still cannot use, well after the fault has ended."""
    routers = deploy.pod_urls(kubectl, NAME, "router").values()

    def unhealed() -> int:
        return PAIRS - round(min(client.Scrape(url).total("kvpush_router_pairs") for url in routers))

    with contextlib.suppress(LabError):
        wait_until(lambda: not unhealed(), "every pair to work", timeout=HEALING_SECONDS, interval=0.5)
    return unhealed()


def _note_leaks(kubectl: Kubectl, leaks: Counter[str]) -> None:
    """Records leaks: blocks that stay in use for longer than a lease, with no request under way."""
    urls = [url for role in Role for url in deploy.pod_urls(kubectl, NAME, role).values()]
    engines = {client.request_json(url + IDENTITY_ROUTE)["engine_id"]: url for url in urls}

    def in_use() -> Counter[str]:
        usage = {engine: client.Scrape(url).total("vllm:kv_cache_usage_perc") for engine, url in engines.items()}
        return Counter({engine: round(share * PACED_CACHE_BLOCKS) for engine, share in usage.items()})

    try:
        wait_until(lambda: not in_use() - leaks, "the caches to empty", timeout=40, interval=0.5)
    except LabError:
        for engine, blocks in (in_use() - leaks).items():
            quarantined = client.Scrape(engines[engine]).total("kvpush_quarantined_blocks")
            console.print(f"{engine} holds {blocks} more blocks, and has {quarantined:.0f} in quarantine", markup=False)
        leaks |= in_use()


def _was_hit(exchange: Exchange, hit: Hit) -> bool:
    return exchange.engine == hit.engine and exchange.began <= hit.ended and exchange.ended >= hit.began

"""Kills, hangs, drains and cuts off the engines of a 2P2D deployment under checked load, and then kills a router."""

import contextlib
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from kvpush_connector.contract import IDENTITY_ROUTE, Connector, Role
from kvpush_lab import client, deploy
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.engines import PACED_CACHE_BLOCKS, Model
from kvpush_lab.errors import LabError
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.chaos_faults import Blow, Fault, blows, struck
from kvpush_lab.scenarios.chaos_load import LONG_ANSWER_TOKENS, ChaosLoad
from kvpush_lab.scenarios.chaos_router import kill_a_router
from kvpush_lab.scenarios.faults import Pod
from kvpush_lab.scenarios.load import End, Exchange, background_load
from kvpush_lab.scenarios.reference import count_wrong_answers
from kvpush_lab.scenarios.stage import deployed
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_router.telemetry.metrics import FAILED_HANDOFF, RESUME_CAUSES

RESUMES = "kvpush_router_resumed_streams_total"
NAME = "chaos"
REQUESTS, MOVED_TOKENS, CLIENTS = 3000, 10_000, 8
FAULT_SECONDS = 18  # longer than a stream may wait after a hang, so that a thaw cannot be what ends the wait
DRAIN_SECONDS = 2
PAIRS = 4
# A quarter of the KV, in as many blocks. Over TCP the full size is slower to push than to compute, and is seldom split.
SMALL_HEADS = ('--hf-overrides={"head_dim": 32}', "--kv-cache-memory-bytes=256M")
HEALING_SECONDS = 60
NEVER = ("wrong_answers", "hung_requests", "leaked_blocks", "unhealed_pairs", "failed_before_first_byte")
INVARIANTS = {
    **dict.fromkeys((*NEVER, "broken_streams", "silent_cuts", "decode_faults_with_no_resume"), ("==", 0)),
    "requests": (">=", REQUESTS),
    "share_with_no_fallback": (">=", 0.9),
    "split_requests": (">=", REQUESTS // 10),
    "longest_resume_gap_seconds": ("<=", 15),
    "requests_lost_with_a_router": (">=", 1),  # or the kill hit nothing
    "seconds_of_failures_after_it": ("<=", 15),
}
TARGETS = {
    "longest_resume_gap_after_a_kill_seconds": ("<=", 2),
}


@dataclass(frozen=True)
class Turn:
    blows: list[Blow]
    engines: list[str]  # those that could not go on with their streams, if they had any
    began: float
    ended: float  # when every engine was back
    resumes: int

    @property
    def left_a_pair(self) -> bool:
        return len({blow.role for blow in self.blows}) == len(self.blows)

    @property
    def broke_a_stream(self) -> bool:
        return any(blow.role is Role.DECODE and blow.fault is not Fault.CUT_LINK for blow in self.blows)

    def longest_gap(self, exchanges: list[Exchange]) -> float:
        """The longest silence that a client saw, in the streams that those engines had."""
        hit = (e for e in exchanges if e.engine in self.engines and e.began <= self.ended and e.ended >= self.began)
        return max((exchange.longest_gap for exchange in hit), default=0)


def chaos(kubectl: Kubectl, connector: Connector) -> Verdict:
    role = {"replicas": 2, "drainTimeoutSeconds": DRAIN_SECONDS}
    settings = {"kvTransfer": {"connector": connector}, "model": {"servedNames": [Model.PACED.served_name]}}
    flags = ["--distributed-executor-backend=mp"]  # as with several GPUs, so that a worker can hang by itself
    resource = deploy.lab_resource(NAME, Model.PACED, [*flags, *SMALL_HEADS], prefill=role, decode=role, **settings)
    load, turns, leaks, unhealed = ChaosLoad(), list[Turn](), Counter[str](), 0
    with deployed(kubectl, resource) as url:
        for each in blows():
            with background_load(url, load.next_request, CLIENTS):
                turns.append(_take_turn(kubectl, each, load))
            console.print(f"  {turns[-1].resumes} resumed, with a gap of {turns[-1].longest_gap(load.sent):.1f} s")
            # Both are checked now, since a later restart would hide them.
            unhealed = max(unhealed, _count_unhealed_pairs(kubectl))
            _note_leaks(kubectl, leaks)
        with step(f"Go on to {REQUESTS} requests"), background_load(url, load.next_request, CLIENTS):
            wait_until(lambda: len(load.sent) >= REQUESTS, "the load to end", timeout=1200)
            if connector is Connector.KV_PUSH:
                with contextlib.suppress(LabError):  # the verdict then says so
                    wait_until(lambda: _count_moved(kubectl) >= MOVED_TOKENS, "more moves", timeout=300, interval=2)
        _note_leaks(kubectl, leaks)
        resumes, late_failures = _count_resumes(kubectl), _count_resumes(kubectl, causes=[FAILED_HANDOFF])
        moved_tokens = _count_moved(kubectl)
        kill = kill_a_router(kubectl, NAME, url)  # last, since that router's counters go with it
        _note_leaks(kubectl, leaks)

    figures = {"connector": connector, **_figures(load, turns, late_failures), "resumed_streams": resumes}
    figures |= {"wrong_answers": count_wrong_answers([*load.sent, *kill.exchanges]), **kill.figures}
    figures |= {"leaked_blocks": leaks.total(), "unhealed_pairs": unhealed, "moved_tokens": moved_tokens}
    moves = {"moved_tokens": (">=", MOVED_TOKENS)} if connector is Connector.KV_PUSH else {}
    return Verdict(figures, INVARIANTS | moves, TARGETS)


def _figures(load: ChaosLoad, turns: list[Turn], late_failures: int) -> dict[str, object]:
    """A stream whose handoff failed after its first token says `split` all the same, and counts as a fallback."""
    exchanges, ends = load.sent, Counter(exchange.end for exchange in load.sent)
    for exchange in [each for each in exchanges if each.end not in (End.COMPLETE, End.REFUSED)][:10]:
        console.print(
            f"{exchange.end}: {exchange.api} {exchange.served} {exchange.engine} {exchange.error}", markup=False
        )
    pairless = [turn for turn in turns if not turn.left_a_pair]
    splittable = [each for each in load.splittable if not any(t.began <= each.began <= t.ended for t in pairless)]
    harmed = sum(not each.served.startswith(("split", "local")) for each in splittable) + late_failures
    kills = [turn for turn in turns if not any(blow.fault.is_silent for blow in turn.blows)]
    return {
        "requests": len(exchanges),
        "malformed_requests": sum(bool(exchange.flaw) for exchange in exchanges),
        "hung_requests": ends[End.HUNG],
        "failed_before_first_byte": ends[End.FAILED],
        "broken_streams": ends[End.BROKEN] + ends[End.CUT],
        "silent_cuts": ends[End.CUT],
        "share_with_no_fallback": round(1 - harmed / len(splittable), 3),
        "split_requests": sum(exchange.served == "split" for exchange in exchanges),
        "fallbacks": sum(exchange.served.startswith("fallback") for exchange in exchanges),
        "decode_faults_with_no_resume": sum(turn.broke_a_stream and not turn.resumes for turn in turns),
        "longest_resume_gap_seconds": round(max(turn.longest_gap(exchanges) for turn in turns), 1),
        "longest_resume_gap_after_a_kill_seconds": round(max(turn.longest_gap(exchanges) for turn in kills), 2),
        "slowest_first_token_seconds": round(max(each.ttft for each in exchanges if each.is_streamed), 1),
    }


def _take_turn(kubectl: Kubectl, these: list[Blow], load: ChaosLoad) -> Turn:
    def find(role: Role, number: int) -> Pod:
        return Pod.find(kubectl, sorted(deploy.pod_urls(kubectl, NAME, role))[number])

    first, targets = these[0], [(blow.fault, find(blow.role, blow.engine)) for blow in these]
    peer = find(next(role for role in Role if role is not first.role), first.engine)
    title = ", and ".join(f"{fault} {pod.name}" for fault, pod in targets)
    with step(title[0].upper() + title[1:]):
        resumes = _count_resumes(kubectl)
        _wait_until_used(targets[0][1], first, load)
        began = time.monotonic()
        with struck(kubectl, targets, peer):
            if any(blow.fault.is_silent for blow in these):
                time.sleep(FAULT_SECONDS)
        for pod in (pod for fault, pod in targets if not fault.is_silent):
            wait_until(partial(pod.is_replaced, kubectl), "a new container", timeout=200, interval=1)
        wait_until(lambda: _all_serve(kubectl), "every engine to be back", timeout=400, interval=1)
    hit = [pod.name for fault, pod in targets if fault is not Fault.CUT_LINK]
    return Turn(these, hit, began, time.monotonic(), _count_resumes(kubectl) - resumes)


def _wait_until_used(pod: Pod, blow: Blow, load: ChaosLoad) -> None:
    """Waits until the engine has handoffs under way for the fault to hit, and on decode, a long stream just begun.

    If an earlier fault has wedged it, this gives up and lets the fault come anyway.
    """
    seen = len(load.sent)

    def is_used() -> bool:
        own = [each for each in load.sent[seen:] if pod.name in (each.prefill, each.engine)]
        answered = (each for each in own if each.engine == pod.name)  # a decode engine may also stand in for prefill
        long_streams = (each for each in answered if each.is_streamed and each.max_tokens == LONG_ANSWER_TOKENS)
        is_streaming = any(each.first_token and time.monotonic() - each.first_token < 0.5 for each in long_streams)
        return len(own) >= 5 and (is_streaming or blow.role is Role.PREFILL)

    with contextlib.suppress(LabError):
        wait_until(is_used, "traffic", timeout=90)


def _count_resumes(kubectl: Kubectl, causes: Collection[str] = tuple(RESUME_CAUSES.values())) -> int:
    return round(sum(page.total(RESUMES, cause=cause) for page in _scrape_routers(kubectl) for cause in causes))


def _count_moved(kubectl: Kubectl) -> int:
    return round(sum(page.total("kvpush_router_cached_tokens_total", use="moved") for page in _scrape_routers(kubectl)))


def _scrape_routers(kubectl: Kubectl) -> list[client.Scrape]:
    return [client.Scrape(url) for url in deploy.pod_urls(kubectl, NAME, "router").values()]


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

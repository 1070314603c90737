"""Replays agents' sessions on four real engines and two routers, against the same engines behind vllm-router.

The engines are paced to the 70B's profile. Two cores need prompts and answers that are several times shorter, so each
token is made as much slower, and a turn takes as long as a real one. New sessions keep arriving, and the caches are
cut to about what the live ones need.
"""

import contextlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.hardware import BLOCK_TOKENS
from kvpush_capacity.traces.requests import Trace, by_session
from kvpush_capacity.traces.sessions import trace_of
from kvpush_connector.contract import Role
from kvpush_lab.bench.replay import replay, served
from kvpush_lab.bench.systems import start_load_balancer
from kvpush_lab.client import Scrape
from kvpush_lab.errors import LabError
from kvpush_lab.hardware.paced_model import ProfiledModel
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.load import End, Exchange
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Server, Stack, process_stack
from kvpush_lab.traces.cuts import scaled_down, some_sessions
from kvpush_lab.traces.loads import FIRST_SESSION

SHORTER_PROMPTS, SHORTER_ANSWERS = 8, 4
CACHE_TOKENS, MOST_TOKENS = 400 * 1024, 200 * 1024  # at full size
HARDWARE = replace(Profile.LARGE.hardware, cache_tokens=CACHE_TOKENS, most_tokens=MOST_TOKENS + 4096).scaled_down(
    SHORTER_PROMPTS, SHORTER_ANSWERS
)
SESSIONS, TURNS, SESSIONS_PER_SECOND = 24, 9, 0.17
LONGEST_PAUSE_SECONDS, LONGEST_ANSWER_TOKENS = 10, 150
TTFT_SECONDS, UNSPLIT_MEETS = 8, 0.7  # the objective for each token is chosen so that it does
SESSIONS_FOR_DRAIN = 8
INVARIANTS = dict.fromkeys(("wrong_answers", "failed_requests", "leaked_blocks"), ("==", 0))
TARGETS = {
    "computed_vs_unsplit": ("<=", 1.0),
    "mean_turn_vs_unsplit": ("<=", 1.0),
    "p99_token_gap_vs_unsplit": ("<=", 0.5),
    "goodput_vs_unsplit": (">=", 1.2),
    "recomputed_share_after_drain": ("<=", 0.1),
}


def sessions_trace(path: Path | None, count: int = SESSIONS, turns: int = TURNS) -> Trace:
    whole = some_sessions(path, count, turns, MOST_TOKENS, FIRST_SESSION)
    sessions = [scaled_down(each, SHORTER_PROMPTS, SHORTER_ANSWERS, LONGEST_PAUSE_SECONDS) for each in whole]
    trace = trace_of(sessions, SESSIONS_PER_SECOND)
    return [replace(each, answer_tokens=min(each.answer_tokens, LONGEST_ANSWER_TOKENS)) for each in trace]


class Replay:
    """One system's answers to a trace."""

    def __init__(self, stack: Stack, name: str, trace: Trace, fronts: list[Server]) -> None:
        before = _computed_tokens(_engines(stack))
        with step(f"Replay {len(trace)} turns against {name}"):
            self.exchanges = replay(trace, [each.url for each in fronts])
        for each in fronts:
            each.daemon.kill()
        self.figures = {
            "computed": _computed_tokens(_engines(stack)) - before,
            "mean_turn": fmean(each.ended - each.began for each in self.exchanges),
            "p99_token_gap": float(np.percentile([gap for each in self.exchanges for gap in each.gaps], 99)),
        }
        console.print(f"  {self.figures} {Counter(each.served for each in self.exchanges)}", markup=False)

    def met(self, objectives: Objectives) -> float:
        return fmean(objectives.are_met(served(each)) for each in self.exchanges)


def agent_sessions(path: Path | None) -> Verdict:
    trace = sessions_trace(path)
    with process_stack() as stack:
        with step("Start the engines"):
            for role in [*Role] * 2:
                stack.start_engine(role, ProfiledModel(HARDWARE), flags=["--shutdown-timeout=60"])
            stack.wait_for_engines()
        with step("Drain an engine between two turns"):
            recomputed, drain_exchanges = _drain(stack, sessions_trace(path, SESSIONS_FOR_DRAIN, 3))
        unsplit = [
            Replay(stack, f"unsplit, {policy}", trace, [start_load_balancer(stack, _engines(stack), policy)])
            for policy in (Policy.STICKY, Policy.CACHE_AWARE)
        ]
        objectives = _objectives_for(unsplit)
        defaults = Replay(stack, "the defaults", trace, [stack.start_router() for _ in range(2)])
        routers = [stack.start_router(*objectives.router_flags) for _ in range(2)]
        with_objectives = Replay(stack, f"{objectives}", trace, routers)
        leaked = sum(map(_blocks_in_use, _engines(stack)))
    ours, unsplit_met = [defaults, with_objectives], max(each.met(objectives) for each in unsplit)
    pairs = [pair for each in ours for pair in zip(each.exchanges, unsplit[0].exchanges, strict=True)]
    figures: dict[str, object] = {
        f"{name}_vs_unsplit": round(value / min(each.figures[name] for each in unsplit), 3)
        for name, value in defaults.figures.items()
    }
    new_tokens = sum(span.tokens for span in {span for each in trace for span in each.spans})
    every = [*drain_exchanges, *(each for run in (*ours, unsplit[0]) for each in run.exchanges)]
    figures |= {
        "turns": len(trace),
        "unsplit_computed_vs_new_tokens": round(min(each.figures["computed"] for each in unsplit) / new_tokens, 3),
        "unsplit_met": round(unsplit_met, 3),
        "goodput_vs_unsplit": round(with_objectives.met(objectives) / unsplit_met, 3),
        "recomputed_share_after_drain": round(recomputed, 3),
        "wrong_answers": sum(a.end is b.end is End.COMPLETE and a.answer.text != b.answer.text for a, b in pairs),
        "failed_requests": sum(each.end is not End.COMPLETE for each in every),
        "leaked_blocks": leaked,
    }
    return Verdict(figures, INVARIANTS, TARGETS)


def _objectives_for(unsplit: list[Replay]) -> Objectives:
    """The tightest at which the better unsplit system meets them often enough."""
    candidates = (Objectives(TTFT_SECONDS, milliseconds / 1e3) for milliseconds in range(30, 1000))
    reached = (each for each in candidates if max(run.met(each) for run in unsplit) >= UNSPLIT_MEETS)
    return next(reached, Objectives(TTFT_SECONDS, 1))


def _drain(stack: Stack, trace: Trace) -> tuple[float, list[Exchange]]:
    """Returns the share of the drained sessions' own history that their next turns compute again."""
    routers, salt = [stack.start_router() for _ in range(2)], "drain"
    sessions = [[replace(each, at=0, pause=each.pause and 1) for _, each in turns] for turns in by_session(trace)]
    sessions, urls = [turns for turns in sessions if len(turns) == 3], [each.url for each in routers]
    exchanges = replay([each for turns in sessions for each in turns[:2]], urls, salt)
    homes = [each.engine for each in exchanges[1::2]]
    leaving = next(each for each in _engines(stack) if each.name == Counter(homes).most_common(1)[0][0])
    others = [each for each in _engines(stack) if each is not leaving]
    before = _computed_tokens(others)
    leaving.daemon.process.terminate()
    wait_until(lambda: leaving.daemon.process.poll() is not None, f"{leaving.name} to end", 70)
    drained = [turns for turns, home in zip(sessions, homes, strict=True) if home == leaving.name]
    exchanges += replay([replace(turns[2], pause=None) for turns in drained], urls, salt)
    everyones = set.intersection(*(set(turns[0].spans) for turns in sessions))
    kept = [span for turns in drained for span in set(turns[1].spans) & set(turns[2].spans)]
    new_tokens = sum(turns[2].prompt_tokens for turns in drained) - sum(span.tokens for span in kept)
    recomputed = max(0, _computed_tokens(others) - before - new_tokens)
    for each in routers:
        each.daemon.kill()
    leaving.start()
    stack.wait_for_engines()
    return recomputed / sum(span.tokens for span in kept if span not in everyones), exchanges


def _engines(stack: Stack) -> list[Server]:
    return [each for role in Role for each in stack.engines[role]]


def _computed_tokens(engines: list[Server]) -> float:
    return sum(Scrape(each.url).total("vllm:prompt_tokens_by_source_total", source="local_compute") for each in engines)


def _blocks_in_use(engine: Server) -> int:
    def share() -> float:
        return Scrape(engine.url).total("vllm:kv_cache_usage_perc")

    with contextlib.suppress(LabError):
        wait_until(lambda: not share(), "its cache to empty", 10)
    return round(share() * HARDWARE.cache_tokens / BLOCK_TOKENS)

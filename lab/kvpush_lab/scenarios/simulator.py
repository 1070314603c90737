"""Serves the same traces on real vLLM and in the simulator, both on the 70B's profile, and compares their goodput.

Two cores cannot run four engines at an H200's pace, so steps, pushes, arrivals, pauses and objectives are all stretched
alike. The work of CPUs and the routers' timers are not, on either side. Run it on an idle machine.
"""

from dataclasses import replace
from pathlib import Path

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import System, simulate
from kvpush_capacity.traces.requests import Trace, at_rate
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import Workload
from kvpush_lab.bench.contest import contest, count_differences
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.traces.cuts import slowed, some_requests, some_sessions

ENGINES, SLOW_MOTION, MOST_TOKENS = 4, 8, 2**17
HARDWARE = replace(Profile.LARGE.hardware.slowed(SLOW_MOTION), most_tokens=MOST_TOKENS)
OBJECTIVES = Objectives(SLOW_MOTION * 1.0, SLOW_MOTION * 0.022)
CHATS, CHATS_PER_SECOND = 600, 36
SESSIONS, SESSIONS_PER_SECOND, TURNS = 12, 0.6, 5
LONGEST_ANSWER_TOKENS, LONGEST_PAUSE_SECONDS = 400, 2  # or a run would mostly wait for its last request
INVARIANTS = dict.fromkeys(("wrong_answers", "failed_requests"), ("==", 0))
TARGETS = {"worst_goodput_error_points": ("<=", 10)}


def simulator(chat_path: Path | None, agents_path: Path | None) -> Verdict:
    chat = _shortened(at_rate(some_requests(chat_path, Workload.CHAT, 0, CHATS), CHATS_PER_SECOND))
    agents = _shortened(trace_of(some_sessions(agents_path, SESSIONS, TURNS, MOST_TOKENS), SESSIONS_PER_SECOND))
    with contest(ENGINES, OBJECTIVES, HARDWARE) as it:
        runs = {
            "chat": [
                it.unsplit(Policy.CACHE_AWARE, chat),
                *(it.split(each, chat) for each in (*it.fixed_splits, it.ours)),
            ],
            "agents": [it.unsplit(Policy.STICKY, agents), it.split(System(2, 2), agents)],
        }
    figures: dict[str, object] = {}
    for name, trace in (("chat", chat), ("agents", agents)):
        for run in runs[name]:
            computed_ratio = simulate(run.system, trace, HARDWARE).computed_tokens / run.computed_tokens
            figures[f"{name}, {run.system}"] = {
                "met": run.real.met,
                "simulated_met": run.simulated_met,
                "simulated_over_real_computed_tokens": round(computed_ratio, 3),
            }
    every = [run for each in runs.values() for run in each]
    figures |= {
        "worst_goodput_error_points": round(100 * max(abs(run.simulated_met - run.real.met) for run in every), 1),
        "wrong_answers": sum(count_differences(run, unsplit) for unsplit, *split in runs.values() for run in split),
        "failed_requests": sum(run.real.failed for run in every),
    }
    return Verdict(figures, INVARIANTS, TARGETS)


def _shortened(trace: Trace) -> Trace:
    cut = [
        replace(
            each,
            answer_tokens=min(each.answer_tokens, LONGEST_ANSWER_TOKENS),
            pause=each.pause and min(each.pause, LONGEST_PAUSE_SECONDS),
        )
        for each in trace
    ]
    return slowed(cut, SLOW_MOTION)

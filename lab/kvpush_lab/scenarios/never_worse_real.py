"""Serves two of `never_worse`'s cells on real vLLM, at the rate at which unsplit engines just meet the objectives.

The engines have the 70B's profile, in slow motion. Each ratio is given beside the simulator's for the same requests.
"""

from dataclasses import replace

from kvpush_capacity.goodput import Objectives
from kvpush_capacity.simulator.fleet import simulate
from kvpush_capacity.traces.requests import at_rate
from kvpush_lab.bench.contest import Contest, Run, count_differences, engines_for_a_contest
from kvpush_lab.bench.replay import served
from kvpush_lab.hardware.profiles import Profile
from kvpush_lab.scenarios.never_worse import TARGETS, Case, Figures, figures_of
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_lab.stack import Stack
from kvpush_lab.traces.loads import Files, Load, trace_for

SLOW_MOTION, MOST_TOKENS = 6, 16_384
HARDWARE = replace(Profile.LARGE.hardware.slowed(SLOW_MOTION), most_tokens=MOST_TOKENS)
CELLS = {Load.CODE: (2, 80), Load.CHAT: (4, 400)}  # the engines, and the requests
LONGEST_ANSWER_TOKENS = 300  # or a run would mostly wait for its last request
RATIOS = "mean_latency_vs_unsplit", "p90_ttft_vs_unsplit", "p99_ttft_vs_unsplit"
INVARIANTS = dict.fromkeys(("wrong_answers", "failed_requests"), ("==", 0))


def never_worse_real(files: Files) -> Verdict:
    with engines_for_a_contest(2, HARDWARE) as stack:
        cases = [Case(load, Profile.LARGE, engines, files) for load, (engines, _) in CELLS.items()]
        rows = {str(case): _serve(stack, case) for case in cases}
    worst = {name: max(each[name] for each in rows.values()) for name in (*RATIOS, *INVARIANTS)}
    return Verdict({**rows, **worst}, INVARIANTS, {name: TARGETS[name] for name in RATIOS})


def _serve(stack: Stack, case: Case) -> Figures:
    rate = case.unsplit_capacity()
    requests = trace_for(case.load, case.files, case.engines, MOST_TOKENS)[: CELLS[case.load][1]]
    cut = [replace(each, answer_tokens=min(each.answer_tokens, LONGEST_ANSWER_TOKENS)) for each in requests]
    trace = at_rate(cut, rate / SLOW_MOTION)
    objectives = Objectives(SLOW_MOTION * case.objectives.ttft_seconds, SLOW_MOTION * case.objectives.tpot_seconds)
    contest = Contest(stack, case.engines, objectives, HARDWARE)
    unsplit = [contest.unsplit(each.policy, trace) for each in case.baselines]
    runs = [*(contest.split(case.ours(each), trace) for each in (None, objectives)), *unsplit]

    def real(run: Run) -> Figures:
        return figures_of(list(map(served, run.exchanges)), trace, objectives)

    def simulated(run: Run) -> Figures:
        return figures_of(simulate(run.system, trace, HARDWARE).served, trace, objectives)

    figures = _ratios(*map(real, runs))
    figures |= {f"simulated_{name}": value for name, value in _ratios(*map(simulated, runs)).items()}
    return figures | {
        "wrong_answers": sum(count_differences(each, unsplit[0]) for each in runs[:2]),
        "failed_requests": sum(each.real.failed for each in runs),
    }


def _ratios(defaults: Figures, with_objectives: Figures, *unsplit: Figures) -> Figures:
    ours = {name: defaults[name] for name in ("mean_latency", "p90_ttft")} | {"p99_ttft": with_objectives["p99_ttft"]}
    return {f"{name}_vs_unsplit": round(it / min(each[name] for each in unsplit), 3) for name, it in ours.items()}

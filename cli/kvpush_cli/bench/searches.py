"""Decides which trials to run, in which order, and shows how far they have come."""

import time
from dataclasses import replace
from statistics import fmean, median

from rich.console import Console
from rich.text import Text

from kvpush_capacity.bench.protocol import Outcome, Run, System
from kvpush_capacity.bench.results import Repeat, sum_up
from kvpush_capacity.errors import CapacityError
from kvpush_capacity.rate_search import RateSearch
from kvpush_capacity.trial import draw_trial
from kvpush_cli.bench.remote import Remote
from kvpush_cli.bench.report import Report

# The first search starts from a guess. Each later one starts from a rate that was found, and takes smaller steps.
FIRST_STEP, LATER_STEP, PRECISION, MOST_STEPS = 1.7, 1.3, 1.15, 8
LONE_REQUESTS, LONE_ANSWER_TOKENS = 6, 24
GUESSED_BUSY_SHARE = 0.4  # of the engines' time, that prompts take at the first rate
MISCOUNT = 0.1


class Searches:
    def __init__(self, remote: Remote, report: Report, console: Console) -> None:
        self._remote, self._report, self._console = remote, report, console

    async def run(self, systems: list[System], repeats: int) -> None:
        """Systems take turns within each repeat, so that a drift of the machines meets them all alike."""
        found, rate, step = self._report.repeats, await self._first_rate(), FIRST_STEP
        for seed in range(repeats):
            this_round: dict[System, Repeat] = {}
            for system in systems:
                earlier = [each.search.good_rate for each in found.get(system, ()) if each.search.good_rate]
                repeat = this_round[system] = Repeat(RateSearch(median(earlier or [rate]), step, PRECISION, MOST_STEPS))
                while next_rate := repeat.search.next_rate:
                    await self._try(system, repeat, next_rate, seed, f"{seed + 1}/{repeats} {system}")
                rate, step = repeat.search.good_rate or rate, LATER_STEP
            for system in systems:  # only whole rounds can be compared
                found.setdefault(system, []).append(this_round[system])

    async def _first_rate(self) -> float:
        """Sends a few requests one by one. That also shows at once if the engines refuse them, or are too slow."""
        report = self._report
        trial = draw_trial(report.load, report.objectives, LONE_REQUESTS / report.seconds, report.seconds, 0)
        alone = [
            replace(each, at=0, answer_tokens=LONE_ANSWER_TOKENS, pause=0 if place else None)
            for place, each in enumerate(trial.requests)
        ]
        seen = (
            await self._run(Run(System.UNSPLIT, trial.history_for(report.endpoints), alone, None), "Warming up")
        ).seen
        if error := next((each for each in seen if not each.served), None):
            raise CapacityError(f"the engines do not answer the benchmark's chats: {error.error or 'they timed out'}")
        served = [each.served for each in seen if each.served]
        if (tpot := min(each.tpot for each in served)) > report.objectives.tpot_seconds:
            raise CapacityError(
                f"an idle engine takes {1e3 * tpot:.0f} ms a token, so no rate can meet the objective of"
                f" {1e3 * report.objectives.tpot_seconds:.0f}. Raise --tpot-objective-ms"
            )
        if (ttft := min(each.ttft for each in served)) > report.objectives.ttft_seconds:
            raise CapacityError(
                f"an idle engine takes {1e3 * ttft:,.0f} ms to a first token, so no rate can meet the objective of"
                f" {1e3 * report.objectives.ttft_seconds:,.0f}. Raise --ttft-objective-ms"
            )
        if (
            abs((counted := sum(it.prompt_tokens for it in seen) / sum(it.prompt_tokens for it in alone)) - 1)
            > MISCOUNT
        ):
            report.prompt_scale = counted
        by_prompts = GUESSED_BUSY_SHARE * report.endpoints / fmean(each.ttft for each in served)
        held = report.load.prompt_tokens * (
            report.load.answer_tokens * report.objectives.tpot_seconds + report.load.pause_seconds
        )
        return min(by_prompts, report.cache_tokens / held / 2) if report.cache_tokens else by_prompts

    async def _try(self, system: System, repeat: Repeat, rate: float, seed: int, title: str) -> None:
        report, title = self._report, f"{title}, {rate:.3g} requests/s"
        trial = draw_trial(report.load, report.objectives, rate, report.seconds, seed)
        outcome = await self._run(
            Run(system, trial.history_for(report.endpoints), trial.requests, trial.seconds), title
        )
        repeat.note(result := sum_up(trial, outcome, report.objectives))
        times = (
            f", p90 TTFT {result.p90_ttft_ms:,.0f} ms, TPOT {result.p90_tpot_ms:.1f} ms" if result.p90_ttft_ms else ""
        )
        self._console.print(Text(f"{title}: {result.met:.0%} of {result.requests} on time{times}"))

    async def _run(self, run: Run, title: str) -> Outcome:
        began = time.monotonic()
        with self._console.status(Text(title)) as status:
            return await self._remote.run(
                run, lambda stage: status.update(Text(f"{title}: {stage} ({time.monotonic() - began:.0f} s)"))
            )

"""What `kvpush verify` prints."""

from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvpush_common.plan import in_milliseconds
from kvpush_common.verify.checker import PairResult
from kvpush_common.verify.comparison import HIGHEST_LIMIT


@dataclass(frozen=True)
class Report:
    results: list[PairResult]
    possible_pairs: int
    seconds: float
    left_out: list[str]  # engines that are not ready, or that have no engine to pair with

    @property
    def passed(self) -> bool:
        return not any(result.fault for result in self.results)


def summarise(report: Report) -> dict[str, object]:
    return {
        "passed": report.passed,
        "pairsChecked": len(report.results),
        "pairsPossible": report.possible_pairs,
        "enginesLeftOut": report.left_out,
        "seconds": round(report.seconds, 1),
        "pairs": [
            {
                "prefill": result.prefill,
                "decode": result.decode,
                "passed": not result.fault,
                "fault": result.fault,
                "backend": result.backend,
                "provider": result.provider,
                "fixedSeconds": result.speed.fixed_seconds,
                "bytesPerSecond": result.speed.bytes_per_second,
                "difference": result.difference,
                "noise": result.noise,
                "limit": result.limit,
                "lengths": result.lengths,
                "wrongLengths": result.wrong_lengths,
                "skippedLengths": result.skipped_lengths,
                "layoutAssumed": result.is_layout_assumed,
            }
            for result in report.results
        ],
    }


def draw(report: Report) -> RenderableType:
    table = Table(box=None, pad_edge=False)
    for heading in ("PAIR", "BACKEND", "FIXED COST", "BANDWIDTH", "NOISE", "DIFFERENCE", "LIMIT", "RESULT"):
        table.add_column(heading, overflow="fold")
    for result in report.results:
        fixed, rate = result.speed.fixed_seconds, result.speed.bytes_per_second
        cells = (
            _pair(result),
            (result.backend or "-") + (f" over {result.provider}" if result.provider else ""),
            "-" if fixed is None else in_milliseconds(fixed, 1),
            "-" if rate is None else f"{rate / 1e9:.3g} GB/s",
            *("-" if value is None else f"{value:.2g}" for value in (result.noise, result.difference, result.limit)),
        )
        table.add_row(*map(Text, cells), Text("FAULT", "bold red") if result.fault else Text("ok", "green"))
    return Group(table, Text(), *map(Text, _notes(report)))


def _notes(report: Report) -> list[str]:
    results = report.results
    notes = [f"{_pair(result)}: {result.fault}" for result in results if result.fault]
    if lengths := sorted({length for result in results for length in result.lengths}):
        notes.append(f"Prompt lengths: {', '.join(map(str, lengths))}. Differences are in log probability.")
    if skipped := sorted({length for result in results for length in result.skipped_lengths}):
        why = "too long for the context, for half the cache, or for --max-prompt-tokens"
        notes.append(f"Left out, as {why}: {', '.join(map(str, skipped))}.")
    if any(result.is_layout_assumed for result in results):
        notes.append("Some engines do not say where their block and window edges are, so common ones were tried.")
    if any(result.limit == HIGHEST_LIMIT and not result.fault for result in results):
        notes.append("The noise is high, so only gross faults could be seen.")
    if report.left_out:
        notes.append(
            f"Not checked, as they are not ready or have no engine to pair with: {', '.join(report.left_out)}."
        )
    if len(results) < report.possible_pairs:
        notes.append(f"This is a sample of {len(results)} of {report.possible_pairs} pairs. See --max-pairs.")
    faults, pairs = sum(bool(result.fault) for result in results), f"{len(results)} pair{'s' * (len(results) != 1)}"
    verdict = f"Failed: {faults} of {pairs}" if faults else f"Passed: split answers match unsplit ones on {pairs}"
    return [*notes, f"{verdict} ({report.seconds:.0f} s)."]


def _pair(result: PairResult) -> str:
    return f"{result.prefill} → {result.decode}"

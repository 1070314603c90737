"""Shows a benchmark's figures as a table."""

from collections.abc import Callable

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from kvpush_capacity.bench.protocol import System
from kvpush_capacity.bench.results import Spread
from kvpush_cli.bench.report import Report
from kvpush_cli.bench.verdict import cautions, verdict

LEGEND = (
    "Each figure is the median of the repeats, with their range. A ratio is the geometric mean of each repeat's own."
    " Times are from the highest trial that passed, so each system's are at its own rate."
)


def rows(report: Report) -> list[list[str]]:
    """The first is the header, and each system has a column."""
    all_figures = list(map(report.figures, report.repeats))

    def row(title: str, name: str, show: Callable[[float], str]) -> list[str]:
        return [title, *(_spread(getattr(each, name), show) for each in all_figures)]

    def against_unsplit(system: System) -> str:
        it = None if system is System.UNSPLIT else report.compare(system, System.UNSPLIT)
        return f"{it.ratio:.2f}" + (" (one repeat)" if it.low is None else " (noise)" * it.is_noise) if it else "-"

    return [
        ["", *(each.capitalize() for each in report.repeats)],
        row("Highest good rate, requests/s", "good_rate", _three_digits),
        ["Over unsplit", *map(against_unsplit, report.repeats)],
        row("Million tokens a GPU-hour", "tokens_per_gpu_hour", lambda it: _three_digits(it / 1e6)),
        row("Of those, in answers", "answer_tokens_per_gpu_hour", lambda it: _three_digits(it / 1e6)),
        row("Median TTFT, ms", "median_ttft_ms", "{:,.0f}".format),
        row("p90 TTFT, ms", "p90_ttft_ms", "{:,.0f}".format),
        row("Median TPOT, ms", "median_tpot_ms", "{:.1f}".format),
        row("p90 TPOT, ms", "p90_tpot_ms", "{:.1f}".format),
        row("Requests that were split", "split", "{:.0%}".format),
    ]


def draw(report: Report) -> Group:
    header, *body = rows(report)
    table = Table(*header, box=box.SIMPLE_HEAD)
    for each in body:
        table.add_row(*each)
    notes = (Text(f"Note: {each}", "yellow") for each in cautions(report))
    return Group(table, Text(LEGEND, "dim"), *notes, Text(), Text(verdict(report), "bold"))


def _spread(spread: Spread | None, show: Callable[[float], str]) -> str:
    if spread is None:
        return "-"
    least, most = show(spread.least), show(spread.most)
    return show(spread.median) + f" ({least} to {most})" * (least != most)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"

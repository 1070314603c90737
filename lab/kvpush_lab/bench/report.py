"""Writes a run as JSON, a table and plots, and holds it against the targets."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from kvpush_lab.bench.results import ALWAYS_SPLIT, KVPUSH, ONE_ENGINE, PULL, STOCK_PUSH, Results
from kvpush_lab.bench.workloads import (
    CACHED,
    FOLLOW_UP,
    LONG,
    MAIN_SYSTEMS,
    SHORT_STEPS,
    STEADY_TPOT,
    STEADY_TTFT,
    VERY_LONG,
    second_token,
)
from kvpush_lab.scenarios.bounds import COMPARISONS

SYNC, FRAGMENTED = " (async scheduling off)", " (fragmented KV)"


@dataclass(frozen=True)
class Check:
    name: str
    figure: float
    target: str
    is_met: bool


def check_targets(results: Results) -> list[Check]:
    def ratio(row: str, one: str, other: str) -> Callable[[], float]:
        return lambda: results.of(row, one) / results.of(row, other)

    def excess(system: str) -> float:
        return results.of(LONG, system) - results.of(LONG, ONE_ENGINE)

    def dropped() -> float:
        return sum(results.of(f"Dropped of {count:,} open streams", KVPUSH) for count in (1000, 10_000))

    targets: list[tuple[str, Callable[[], float], str, float]] = [
        (
            "2,048 new: excess over one engine, kvpush / stock push",
            lambda: excess(KVPUSH) / excess(STOCK_PUSH),
            "<=",
            0.5,
        ),
        ("2,048 new: TTFT, pull / kvpush", ratio(LONG, PULL, KVPUSH), ">=", 1.6),
        ("2,048 new: TTFT, kvpush / one engine", ratio(LONG, KVPUSH, ONE_ENGINE), "<=", 1.08),
        ("2,048 new: second token, kvpush / one engine", ratio(second_token(LONG), KVPUSH, ONE_ENGINE), "<=", 1.2),
        ("16,384 new: TTFT, kvpush / one engine", ratio(VERY_LONG, KVPUSH, ONE_ENGINE), "<=", 1.03),
        ("Cached prefix, always split: TTFT, kvpush / one engine", ratio(CACHED, ALWAYS_SPLIT, ONE_ENGINE), "<=", 1.3),
        ("Cached prefix, always split: TTFT, pull / kvpush", ratio(CACHED, PULL, ALWAYS_SPLIT), ">=", 1.8),
        ("Cached prefix: TTFT, kvpush / one engine", ratio(CACHED, KVPUSH, ONE_ENGINE), "<=", 1.15),
        ("Follow-up: TTFT, pull / kvpush", ratio(FOLLOW_UP, PULL, KVPUSH), ">=", 3),
        ("Follow-up: TTFT, stock push / kvpush", ratio(FOLLOW_UP, STOCK_PUSH, KVPUSH), ">=", 1),
        ("Steady: TTFT, kvpush / stock push", ratio(STEADY_TTFT, KVPUSH, STOCK_PUSH), "<=", 0.65),
        ("Steady: TPOT, kvpush / stock push", ratio(STEADY_TPOT, KVPUSH, STOCK_PUSH), "<=", 1),
        ("Fragmented KV: TPOT, kvpush / pull", ratio(STEADY_TPOT + FRAGMENTED, KVPUSH, PULL), "<=", 0.7),
        ("Short steps: TPOT, kvpush / pull", ratio(SHORT_STEPS.row("TPOT"), KVPUSH, PULL), "<=", 0.7),
        ("Short steps: TPOT no worse than pull's", ratio(SHORT_STEPS.row("TPOT"), KVPUSH, PULL), "<=", 1),
        ("Short steps: descriptors", lambda: results.of(SHORT_STEPS.transfer_row("Descriptors"), KVPUSH), "<=", 2000),
        ("Router MiB with 1,000 streams", lambda: results.of("Router MiB with 1,000 open streams", KVPUSH), "<=", 150),
        ("Streams dropped", dropped, "==", 0),
    ]
    checks = []
    for name, measure, sign, target in targets:
        with contextlib.suppress(KeyError):  # its part was not run
            figure = round(measure(), 3)
            checks.append(Check(name, figure, f"{sign} {target:g}", COMPARISONS[sign](figure, target)))
    return checks


def write_report(results: Results, folder: Path) -> str:
    """Writes the files, and returns the table."""
    folder.mkdir(parents=True, exist_ok=True)
    checks = check_targets(results)
    document = {"engines": "paced, over TCP", "rows": results.rows, "targets": list(map(asdict, checks))}
    (folder / "results.json").write_text(json.dumps(document, indent=2))
    lines = ["The engines were paced, over TCP. Each figure is the median of the repeats (lowest to highest)."]
    systems: list[str] = []
    for row, figures in results.rows.items():
        if list(figures) != systems:
            systems = list(figures)
            lines += ["", f"| | {' | '.join(systems)} |", "|---" * (len(systems) + 1) + "|"]
        lines.append(f"| {row} | {' | '.join(map(_spread, figures.values()))} |")
    lines += ["", "| Target | Figure | Wanted | Met |", "|---|---|---|---|"]
    lines += [f"| {c.name} | {c.figure:g} | {c.target} | {'yes' if c.is_met else 'no'} |" for c in checks]
    table = "\n".join(lines) + "\n"
    (folder / "results.md").write_text(table)
    for name, suffix in (("engines", ""), ("sync-engines", SYNC)):
        if LONG + suffix in results.rows:
            _plot(results, suffix, folder / f"{name}.png")
    return table


def _spread(figures: list[float]) -> str:
    digits = 1 if max(figures) < 100 else 0
    middle, lowest, highest = (f"{pick(figures):,.{digits}f}" for pick in (median, min, max))
    return f"{middle} ({lowest} to {highest})" if len(figures) > 1 else middle


def _plot(results: Results, suffix: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row + suffix for row in (LONG, CACHED, FOLLOW_UP, STEADY_TTFT, STEADY_TPOT)]
    figure = Figure(figsize=(8, 9), layout="constrained")
    figure.suptitle("Paced engines, over TCP. Lower is better; whiskers span the repeats.", fontsize=10)
    for axes, row in zip(figure.subplots(len(rows)), rows, strict=True):
        figures = [results.rows[row][system] for system in MAIN_SYSTEMS]
        whiskers = [[median(f) - min(f) for f in figures], [max(f) - median(f) for f in figures]]
        colours = ["tab:blue" if system == KVPUSH else "0.7" for system in MAIN_SYSTEMS]
        axes.barh(MAIN_SYSTEMS, list(map(median, figures)), xerr=whiskers, color=colours)
        axes.invert_yaxis()
        axes.set_title(row, fontsize=10, loc="left")
    figure.savefig(path, dpi=100)

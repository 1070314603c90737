"""The benchmark's part that replays one trace."""

import json
from pathlib import Path

from rich.table import Table

from kvpush_capacity.balancer import Policy
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.traces.requests import Trace
from kvpush_lab.bench.contest import contest
from kvpush_lab.progress import console


def bench_trace(trace: Trace, engines: int, objectives: Objectives, output: Path) -> None:
    with contest(engines, objectives) as it:
        runs = [it.split(system, trace) for system in (it.ours, *it.fixed_splits)]
        runs += [it.unsplit(policy, trace) for policy in Policy]
    table = Table("System", "Met", "Simulated", "Goodput /s", "TTFT ms: median, p90", "TPOT ms", "Failed")
    for run in runs:
        real, simulated = run.real, f"{run.simulated_met:.0%}"
        ttfts = f"{real.median_ttft_ms:,.0f}, {real.p90_ttft_ms:,.0f}"
        table.add_row(
            run.name,
            f"{real.met:.0%}",
            simulated,
            f"{real.goodput:.2f}",
            ttfts,
            *map(str, (real.median_tpot_ms, real.failed)),
        )
    console.print(table)
    output.mkdir(parents=True, exist_ok=True)
    (output / "trace.json").write_text(json.dumps({run.name: run.figures() for run in runs}, indent=2))

"""The real writer against a model of EFA, for big models' shapes. The engine's Python runs `kvpush_lab_vllm.fabric`."""

import json

from rich.table import Table

from kvpush_lab import paths
from kvpush_lab.engines import engine_environment
from kvpush_lab.fetch.engine import PYTHON, fetch_engine
from kvpush_lab.processes import run
from kvpush_lab.progress import console, step
from kvpush_lab.scenarios.verdict import Verdict

INVARIANTS = {
    "bytes_sent_over_needed": ("<=", 1.05),
}
TARGETS = {
    "share_of_perfect_link": (">=", 0.8),
    "share_of_fitted_link": (">=", 0.5),
    "rate_vs_stock_push": (">=", 1.5),
    "measured_slowdown_of_half_speed_link": (">=", 1.7),
}
HEADINGS = "Shape", "Tokens", "Layout", "Piece, KiB", "GB/s", "Perfect", "Fitted", "To stock", "Sent", "Half speed"


def fabric(block_tokens: int | None) -> Verdict:
    """Each figure is the worst of all shapes and prompts."""
    fetch_engine()
    env = engine_environment("lo") | {"PYTHONPATH": str(paths.CHECKOUT / "connector")}
    env["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
    with step("Push eight shapes over modelled links"):
        printed = run(PYTHON, "-P", "-m", "kvpush_lab_vllm.fabric", block_tokens or 0, env=env)
    rows, table = [json.loads(line) for line in printed.splitlines()], Table(*HEADINGS, title="A model, and not EFA")
    for row in rows:
        table.add_row(*(f"{value:.2f}" if isinstance(value, float) else str(value) for value in row.values()))
    console.print(table)
    worst = {
        name: (min if sign == ">=" else max)(row[name] for row in rows)
        for name, (sign, _) in (INVARIANTS | TARGETS).items()
    }
    worst["least_bytes_sent_over_needed"] = min(row["bytes_sent_over_needed"] for row in rows)
    figures = {"modelled": True, **{name: round(value, 3) for name, value in worst.items()}}
    return Verdict(figures, INVARIANTS | {"least_bytes_sent_over_needed": (">=", 1)}, TARGETS)

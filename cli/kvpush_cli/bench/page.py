"""Shows a benchmark as one HTML page. Its plots are inline, and it loads nothing, so it can be sent as it is."""

import io
from datetime import UTC, datetime
from html import escape
from importlib.metadata import version
from typing import cast

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvpush_capacity.bench.protocol import System
from kvpush_capacity.rate_search import GOOD_SHARE
from kvpush_cli.bench.report import Report
from kvpush_cli.bench.table import LEGEND, rows
from kvpush_cli.bench.verdict import cautions, verdict

# Each differs in its shape too, for print and for readers who cannot tell the colours apart.
MARKS = {System.CONFIGURED: ("#0072b2", "o"), System.FIXED: ("#e69f00", "s"), System.UNSPLIT: ("#555555", "^")}
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
.verdict { font-size: 1.2rem; border-left: 4px solid #0072b2; background: #f0f6fa; padding: .8rem 1rem }
.note { border-left: 4px solid #e69f00; background: #fdf6e7; padding: .4rem 1rem }
.small { color: #555; font-size: .9rem }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { text-align: left; padding: .35rem .8rem; border-bottom: 1px solid #ddd }
tbody th { font-weight: normal }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 1rem }
svg { width: 100%; height: auto }
"""
METHOD = (
    "Every system had the same engines and, at each rate, the same streamed chats, from a pod in the cluster."
    " As configured is a copy of the resource's routers. Fixed roles keeps prompts on prefill and answers on decode."
    " Unsplit has each engine serve whole requests: a session stays on one engine, and any other request goes where its"
    " prefix is cached, or to the engine with the fewest open. The highest good rate lies between the last trial that"
    " passed and the first that failed."
)


def as_html(report: Report) -> str:
    header, *body = ([escape(cell) for cell in row] for row in rows(report))
    title, objectives = escape(f"kvpush bench: {report.inference.name}"), report.objectives
    plots = [
        _rates(report),
        _trials(report, "met", "Requests on time, %", 100 * GOOD_SHARE, 100),
        _trials(report, "p90_ttft_ms", "p90 time to the first token, ms", 1e3 * objectives.ttft_seconds),
        _trials(report, "p90_tpot_ms", "p90 time for each token, ms", 1e3 * objectives.tpot_seconds),
    ]
    made = f"{report.inference.spec.model.uri} on {report.inference.spec.engine.image}"
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,"><title>{title}</title><style>{STYLE}</style></head><body>
<h1>{title}</h1>
<p class="verdict">{escape(verdict(report))}</p>
{"".join(f'<p class="note">{escape(each)}</p>' for each in cautions(report))}
<p>{escape(report.method)}</p>
<div class="table"><table><thead><tr>{"".join(f"<th>{cell}</th>" for cell in header)}</tr></thead><tbody>
{"".join(f"<tr><th>{name}</th><td>{'</td><td>'.join(cells)}</td></tr>" for name, *cells in body)}
</tbody></table></div>
<p class="small">{escape(LEGEND)}</p>
<div class="plots">{"".join(plots)}</div>
<p class="small">Each mark is a trial, each line a repeat, and each dashed line an objective.</p>
<h2>Method</h2>
<p>{escape(METHOD)}</p>
<p class="small">{escape(made)}. Measured on {datetime.now(UTC):%Y-%m-%d} with kvpush {version("kvpush")}.</p>
</body></html>
"""


def _rates(report: Report) -> str:
    axes = _new_axes("Highest good rate, with each repeat's")
    for place, system in enumerate(report.repeats):
        rates = report.good_rates(system)
        axes.bar(place, report.figures(system).good_rate.median, color=MARKS[system][0], width=0.6)
        axes.plot([place] * len(rates), rates, "o", color="white", markeredgecolor="black")
    axes.set_xticks(range(len(report.repeats)), [each.capitalize() for each in report.repeats])
    axes.set_ylabel("Requests a second")
    return _as_svg(axes)


def _trials(report: Report, name: str, title: str, objective: float, scale: float = 1) -> str:
    axes = _new_axes(title)
    for system, repeats in report.repeats.items():
        for number, repeat in enumerate(repeats):
            points = sorted(
                (it.rate, scale * getattr(it, name)) for it in repeat.trials if getattr(it, name) is not None
            )
            (colour, marker), label = MARKS[system], None if number else system.capitalize()
            axes.plot([x for x, _ in points], [y for _, y in points], color=colour, marker=marker, label=label, lw=1)
    axes.axhline(objective, color="#c00000", linestyle="--", linewidth=1)
    axes.set(xlabel="Requests a second", xlim=(0, None), ylim=(0, None))
    axes.legend(frameon=False)
    return _as_svg(axes)


def _new_axes(title: str) -> Axes:
    axes = Figure((5.4, 3.5), layout="constrained").subplots()
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _as_svg(axes: Axes) -> str:
    svg, title = io.StringIO(), axes.get_title("left")
    with rc_context({"svg.hashsalt": title}):  # so that the ids of one plot are not another's
        cast(Figure, axes.figure).savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return f'<svg role="img" aria-label="{escape(title)}"{svg.getvalue().partition("<svg")[2]}'

"""What `kvpush status` shows, as plain data and as a drawing."""

from collections import defaultdict
from datetime import timedelta
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from kvpush_common.kinds import Manifest
from kvpush_common.plan import PairState, Plan, PlannedPair, in_milliseconds
from kvpush_connector.contract import Role
from kvpush_operator.manifests.meta import name_prefix

Summary = dict[str, Any]
STATE_STYLES = {"active": "green", "spare": "dim", "slow": "yellow", "failing": "red", "quarantined": "red"}
COLUMN_WIDTH = 22
MOST_LISTED = 40
MOST_RESTARTS = 5
ENGINE_FIGURES = {
    "STEP": ("stepMilliseconds", " ms"),
    "STREAMS": ("streams", ""),
    "CACHE USE": ("cacheUsePercent", "%"),
    "CACHE HITS": ("cacheHitPercent", "%"),
}


def summarise(resource: Manifest, plan: Plan | None, stale: Summary | None = None) -> Summary:
    metadata, plan = resource["metadata"], plan or Plan()
    return {
        "name": metadata["name"],
        "namespace": metadata["namespace"],
        "model": resource["spec"]["model"]["uri"],
        "policy": resource["spec"]["pairing"]["policy"],
        "status": resource.get("status", {}),
        "stale": stale,
        "planVersion": plan.version,
        "typicalTokens": plan.typical_tokens,
        "pairs": [{"prefill": p, "decode": d, **_figures(pair, plan)} for (p, d), pair in plan.pairs().items()],
    }


def _figures(pair: PlannedPair, plan: Plan) -> Summary:
    fixed, per_token = pair.fixed_seconds, pair.seconds_per_token
    return {
        "weight": pair.weight,
        "state": str(pair.state) if pair.state is not PairState.OK else "active" if pair.weight else "spare",
        "latencySeconds": round(pair.seconds(plan.typical_tokens), 6) if per_token else None,
        "fixedSeconds": fixed,
        "bytesPerSecond": round(rate) if (rate := plan.bytes_per_second(pair)) else None,
    }


def draw_list(summaries: list[Summary], with_namespaces: bool) -> RenderableType:
    headings = ("NAME", "READY", "PREFILL", "DECODE", "GOOD", "RESTARTS", "PROBLEM", "MODEL")
    table = Table(*["NAMESPACE"] * with_namespaces, *headings, box=None, pad_edge=False)
    for summary in summaries:
        status, stale = summary["status"], summary["stale"]
        true = {each["type"]: each["reason"] for each in status.get("conditions", ()) if each["status"] == "True"}
        measured, notices = status.get("measured", {}), (each["reason"] for each in status.get("notices", ()))
        cells = (
            *[summary["namespace"]] * with_namespaces,
            summary["name"],
            "Unknown" if stale else str("Ready" in true),
            *(status.get(role, {}).get("summary", "") for role in Role),
            f"{measured['goodPercent']}%" if measured.get("requests") else "-",
            str(status.get("restarts", {}).get("count", 0)),
            f"NoOperator for {timedelta(seconds=stale['ageSeconds'])}"
            if stale
            else true.get("Degraded") or next(notices, ""),
            summary["model"],
        )
        table.add_row(*map(Text, cells))
    return table


def draw(summary: Summary, width: int) -> RenderableType:
    status, pairs = summary["status"], summary["pairs"]
    facts = Table.grid(padding=(0, 2))
    for condition in status.get("conditions", ()):
        facts.add_row(*(Text(condition[field]) for field in ("type", "status", "reason", "message")))
    engines = (_counts(role, status[role]) for role in Role if role in status)
    parts: list[RenderableType] = [
        Text(f"{summary['namespace']}/{summary['name']}  {summary['model']}  {status.get('zone', '')}", "bold"),
        *([Text(_staleness(summary["stale"]), "bold red")] if summary["stale"] else []),
        Text("; ".join(engines) or "The operator has not reported on it yet."),
        *([Text("Commit {commit} of {uri}".format(**status["model"]))] if "model" in status else []),
        *map(Text, _following_the_load(status)),
        "",
        facts,
        "",
        *_starts_and_adapters(summary),
        *_notices_and_restarts(status),
        *_engines(summary),
    ]
    if not pairs:
        return Group(*parts, "There are no pairs yet.")
    heading = "Plan {planVersion}, policy {policy}. Push times are for {typicalTokens:.0f} tokens.".format(**summary)
    prefills, decodes = (sorted({pair[role] for pair in pairs}) for role in Role)
    fits = (len(decodes) + 1) * COLUMN_WIDTH <= width + COLUMN_WIDTH // 2
    table = _matrix(summary, prefills, decodes) if fits else _worst_first(summary)
    return Group(*parts, heading, table)


def _counts(role: Role, status: Summary) -> str:
    pods = f" of {status['podsPerEngine']} pods each" if "podsPerEngine" in status else ""
    endpoints = f", {status['readyEndpoints']} endpoints" if "readyEndpoints" in status else ""
    return f"{role} {status['summary']}{pods} ready, {status['updated']} up to date{endpoints}"


def _following_the_load(status: Summary) -> list[str]:
    scaling, moved = status.get("autoscaling", {}), status.get("movedWork")
    sentence = (
        "In the last minute, decode stood in for prefill on {standInPercent}% of requests, {toDecodePercent}% ran whole"
        " on decode, and {toPrefillPercent}% ran whole on prefill."
    )
    ended = (
        "Of the last minute's {requests} requests, {goodPercent}% were good, {latePercent}% were late, {shedPercent}%"
        " were shed, and {failedPercent}% failed."
    )
    cached = (
        "Of the tokens that had been sent before, {reusedPercent}% were reused, {movedPercent}% were moved between"
        " engines, and {recomputedPercent}% were computed again."
    )
    measured = defaultdict(int, status.get("measured", {}))
    was_sent_before = any(measured[f"{each}Percent"] for each in ("reused", "moved", "recomputed"))
    uses = cached.format_map(measured) if was_sent_before else None
    results = measured["requests"] and ended.format_map(measured)
    shares = moved and sentence.format_map(defaultdict(int, moved))
    return list(filter(None, [scaling.get("message"), scaling.get("limit"), results, uses, shares]))


def _staleness(stale: Summary) -> str:
    return f"{stale['reason']}, so this status is {timedelta(seconds=stale['ageSeconds'])} old, and may be wrong."


def _starts_and_adapters(summary: Summary) -> list[RenderableType]:
    rows = Table.grid(padding=(0, 2))
    for each in summary["status"].get("starting", ()):
        percent = f" {each['percent']}%" if "percent" in each else ""
        rows.add_row(_short(summary, each["pod"]), Text(f"Starting: {each['stage']}{percent}"))
    for each in summary["status"].get("adapters", ()):
        version = f"version {each['version']} on {each['loaded']} engines." if "version" in each else "not loaded."
        rows.add_row(Text(each["name"]), Text(f"Adapter, {version} {each.get('problem', '')}"))
    return [rows, ""] if rows.row_count else []


def _notices_and_restarts(status: Summary) -> list[RenderableType]:
    rows = Table.grid(padding=(0, 2))
    for notice in status.get("notices", ()):
        rows.add_row(Text(notice["reason"], "yellow"), Text(notice["message"]))
    restarts = status.get("restarts", {})
    for each in restarts.get("latest", [])[:MOST_RESTARTS]:
        rows.add_row(Text(each["at"], "yellow"), Text(f"{each['pod']} {each['cause']}"))
    if (earlier := restarts.get("count", 0) - MOST_RESTARTS) > 0:
        rows.add_row("", f"and {earlier} earlier restarts")
    return [rows, ""] if rows.row_count else []


def _engines(summary: Summary) -> list[RenderableType]:
    table = Table("ENGINE", *(Column(name, justify="right") for name in ENGINE_FIGURES), box=None, pad_edge=False)
    for engine in summary["status"].get("measured", {}).get("engines", ()):
        figures = (f"{engine[field]}{unit}" if field in engine else "-" for field, unit in ENGINE_FIGURES.values())
        table.add_row(_short(summary, engine["name"]), *figures)
    return [table, ""] if table.row_count else []


def _matrix(summary: Summary, prefills: list[str], decodes: list[str]) -> Table:
    cells = {(pair["prefill"], pair["decode"]): pair for pair in summary["pairs"]}
    table = Table("", *(Column(_short(summary, decode)) for decode in decodes), box=box.SQUARE, show_lines=True)
    for prefill in prefills:
        row = (_cell(cells[prefill, d], "\n") if (prefill, d) in cells else "" for d in decodes)
        table.add_row(_short(summary, prefill), *row)
    return table


def _worst_first(summary: Summary) -> Table:
    """Lists the pairs, worst first. It is used when the matrix is wider than the terminal."""
    order = list(STATE_STYLES)
    pairs = sorted(summary["pairs"], key=lambda pair: (-max(order.index(pair["state"]), 1), -pair["weight"]))
    table = Table("prefill", "decode", "", box=box.SIMPLE_HEAD)
    for pair in pairs[:MOST_LISTED]:
        table.add_row(_short(summary, pair["prefill"]), _short(summary, pair["decode"]), _cell(pair, "  "))
    if len(pairs) > MOST_LISTED:
        table.caption = f"and {len(pairs) - MOST_LISTED} more: use -o json"
    return table


def _cell(pair: Summary, separator: str) -> Text:
    latency, bandwidth = pair["latencySeconds"], pair["bytesPerSecond"]
    figures = [
        in_milliseconds(latency, 1) if latency else "not measured",
        f"{bandwidth / 1e9:.2f} GB/s" if bandwidth else "",
    ]
    return Text.assemble(
        (f"{pair['weight']:.0%} {pair['state']}", STATE_STYLES[pair["state"]]), separator, " ".join(figures).strip()
    )


def _short(summary: Summary, engine: str) -> Text:
    return Text(engine.removeprefix(f"{name_prefix(summary['name'])}-"))

"""Keeps scenarios' figures in `lab/results`, and makes the manual's page of results from them.

`lab/results/page.md` has the page's text. Two kinds of line in it stand for tables:

    {{ figures NAME more... }}     each figure of that record that has a bound, and those that are named
    {{ grid NAME columns... }}     a row for each of its figures that has parts. A column may be `part.of_a_part`
"""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec

from kvpush_lab import paths
from kvpush_lab.processes import run
from kvpush_lab.scenarios.bounds import Bounds, is_within

FOLDER, PAGE = paths.CHECKOUT / "lab" / "results", paths.CHECKOUT / "docs" / "results.md"
RECORD_VARIABLE = "KVPUSH_LAB_RECORD"  # names the record that a scenario writes


class Record(msgspec.Struct):
    command: str
    runs: list[dict[str, Any]]
    bounds: dict[str, tuple[str, float]] = {}
    code: str = ""  # the fingerprint of what they ran on


def save(file: Path, command: str, figures: Mapping[str, object], bounds: Bounds, code: str) -> None:
    """A run of the same command on the same code widens the record's ranges. Any other replaces the record."""
    before = _read(file) if file.exists() else None
    earlier = before.runs if before and (before.command, before.code) == (command, code) else []
    record = Record(command, [*earlier, dict(figures)], dict(bounds), code)
    file.write_bytes(msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n")


def fingerprint() -> str:
    """Of every file that Git would track, other than the manual's and these records."""
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=paths.CHECKOUT).splitlines()
    digest = hashlib.sha256()
    for name in sorted(name for name in names if not name.startswith(("docs/", "lab/results/"))):
        if (file := paths.CHECKOUT / name).is_file() and file.suffix != ".md":
            digest.update(name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]


def results_page(folder: Path = FOLDER) -> str:
    def table(line: re.Match[str]) -> str:
        kind, name, *names = line[1].split()
        return {"figures": _figures, "grid": _grid}[kind](_read(folder / f"{name}.json"), names)

    text = re.sub(r"^\{\{ (.*) \}\}$", table, (folder / "page.md").read_text(), flags=re.MULTILINE)
    return f"<!-- Generated from lab/results by `make generate`. -->\n{text}"


def _read(file: Path) -> Record:
    return msgspec.json.decode(file.read_bytes(), type=Record)


def _figures(record: Record, more: Sequence[str]) -> str:
    """A figure that has missed its bound in any run is bold."""
    zeros, rows = [], []
    for name in dict.fromkeys([*more, *record.bounds]):
        values, bound = [each[name] for each in record.runs if name in each], record.bounds.get(name)
        if bound == ("==", 0) and not any(values):
            zeros.append(f"`{name}`")
        else:
            mark = "**" * (bound is not None and not all(is_within(value, bound) for value in values))
            rows.append((f"`{name}`", f"{mark}{_range(values)}{mark}", f"{bound[0]} {bound[1]:,g}" if bound else ""))
    rows += [(", ".join(zeros), "0", "== 0")] if zeros else []
    return _table(record, ("Figure", "Result", "Bound"), rows)


def _grid(record: Record, columns: Sequence[str]) -> str:
    def cell(name: str, column: str) -> str:
        return _range([reduce(dict.__getitem__, column.split("."), each[name]) for each in record.runs])

    names = [name for name, value in record.runs[0].items() if isinstance(value, dict)]
    rows = [(name, *(cell(name, column) for column in columns)) for name in names]
    return _table(record, ("", *(f"`{column}`" for column in columns)), rows)


def _range(values: Sequence[float]) -> str:
    return " to ".join(f"{each:,.10g}" for each in dict.fromkeys((min(values), max(values))))


def _table(record: Record, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    runs = f"{len(record.runs)} runs" if len(record.runs) > 1 else "One run"
    lines = (f"| {' | '.join(row)} |" for row in (heads, ["---"] * len(heads), *rows))
    return f"{runs} of `{record.command}`:\n\n" + "\n".join(lines)

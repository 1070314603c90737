"""Runs the long tests and the scenarios as shards, one after another, and remembers which have passed on this code.

The results are kept in the repository, so a run that takes hours can go on on another machine. Each scenario also
leaves its figures there, and the manual's page of results is made from those.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from rich.table import Table

from kvpush_connector.compatibility import QUALIFIED_VERSIONS
from kvpush_lab import paths
from kvpush_lab.errors import LabError
from kvpush_lab.fetch.engine import VLLM_VERSION
from kvpush_lab.progress import console
from kvpush_lab.results import FOLDER, PAGE, RECORD_VARIABLE, fingerprint, results_page

LOGS, RESULTS = paths.LAB / "qualify", FOLDER / "qualify.json"
LAB_COMMAND = str(Path(sys.executable).with_name("kvpush-lab"))
# The public files that the published figures come from, by the option that takes each.
FILES = {
    "--chat": "azure-conv.csv",
    "--code": "azure-code.csv",
    "--agents": "agent-sessions.tar.xz",
    "--runs": "vllm-on-hopper.csv",
}
# Each scenario's arguments, by the name of its record. An option of FILES stands without its value.
SCENARIOS = {
    **{name: name for name in ("fabric", "bad-peer", "long-prompt", "chaos", "flood", "large-fleet", "router-cost")},
    **{name: name for name in ("rollout", "day-two", "node-loss", "wide", "autoscale", "gitops", "fleet", "gateway")},
    **{name: name for name in ("tenants", "quotas", "neighbours", "slow-request", "fast-links")},
    **{name: name for name in ("bad-revisions", "peer-start", "adapters")},
    "slow-link": "slow-link --repeats=5",
    "slow-link-busy": "slow-link --repeats=5 --busy",
    "pairing-at-scale": "pairing-at-scale --seeds=2",
    "never-worse": "never-worse --engines=2 --engines=8 --chat --code --agents",
    "never-worse-64": "never-worse --engines=64 --chat --code --agents",
    "never-worse-real": "never-worse-real --chat --code",
    "day": "day --hours=24 --chat --code --skip=3000",
    "agents": "agents --agents",
    "simulator": "simulator --chat --agents",
    "advice": "advice --chat",
    "sizing": "sizing --runs",
    "profiles": "profiles --runs",
}
# A backend changes only how bytes and notifications travel, and not what vLLM puts into them.
ON_EACH_BACKEND = ("handoff", "stock_connectors", "wide")
ON_ONE_VLLM = ("check_vllm", "ipv6", "objectives")  # these show nothing that another vLLM would change
# The oldest and the newest vLLM between them take both sides of every difference. Those in between only combine them.
ON_EVERY_VLLM = ("handoff", "http_surface", "offload", "resume")


@dataclass(frozen=True)
class Shard:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


class Result(msgspec.Struct):
    code: str  # the fingerprint of what it ran on
    has_passed: bool
    minutes: float
    missed: list[str]  # speed targets
    ended: datetime


def all_shards(data: Path | None) -> Iterator[Shard]:
    pytest = [sys.executable, "-m", "pytest"]
    files = {each.stem.removeprefix("test_"): each for each in sorted(paths.CHECKOUT.glob("tests/engines/test_*.py"))}

    def engine_tests(version: str, backend: str, names: Sequence[str], mark: str = "") -> Iterator[Shard]:
        variables = {"KVPUSH_LAB_VLLM": version, "KVPUSH_LAB_BACKEND": backend}
        return (
            Shard(f"{name} {version} {backend}", [*pytest, "-m", mark, str(files[name])], variables) for name in names
        )

    # `make test` runs the unmarked cases on this vLLM and backend.
    with_long_cases = [name for name, file in files.items() if "mark.qualify" in file.read_text()]
    yield from engine_tests(VLLM_VERSION, "LIBFABRIC", with_long_cases, "qualify")
    yield from engine_tests(VLLM_VERSION, "UCX", ON_EACH_BACKEND)
    oldest, *between = (each for each in QUALIFIED_VERSIONS if each != VLLM_VERSION)
    yield from engine_tests(oldest, "LIBFABRIC", [name for name in files if name not in ON_ONE_VLLM])
    for version in between:
        yield from engine_tests(version, "LIBFABRIC", ON_EVERY_VLLM)
    yield Shard("gpu-runner", [LAB_COMMAND, "test-gpu", "--device=interpreter"])
    for tier in ("api_server", "cluster", "release"):
        yield Shard(f"{tier} tests", [*pytest, "-m", "qualify", f"tests/{tier}"])
    yield from (scenario_shard(name, data) for name in SCENARIOS if data or name != "profiles")  # it is all data


def scenario_shard(name: str, data: Path | None) -> Shard:
    """Without its files, a scenario makes up its load. It then leaves the published figures as they are."""
    command, words = [LAB_COMMAND, "scenario"], SCENARIOS[name].split()
    for word in words:
        if word not in FILES:
            command.append(word)
        elif data:
            command += [word, str(data.absolute() / FILES[word])]
    is_as_published = data is not None or FILES.keys().isdisjoint(words)
    return Shard(f"scenario {name}", command, {RECORD_VARIABLE: name if is_as_published else ""})


def qualify(only: re.Pattern[str], data: Path | None, again: bool, only_shows: bool) -> bool:
    """Returns whether each of the chosen shards has passed on this code. With `only_shows`, that is not asked."""
    if data and (missing := [name for name in FILES.values() if not (data / name).is_file()]):
        raise LabError(f"{data} lacks {', '.join(missing)}")
    if not (shards := [each for each in all_shards(data) if only.search(each.name)]):
        raise LabError(f"no shard's name matches {only.pattern!r}: see `kvpush-lab qualify --list`")
    progress = Progress(LOGS, RESULTS, fingerprint())
    if not only_shows:
        try:
            progress.run(shards, again)
        finally:
            PAGE.write_text(results_page())
    _show(shards, progress)
    return only_shows or all(map(progress.has_passed, shards))


@dataclass(frozen=True)
class Progress:
    """A shard that is stopped halfway leaves its last result as it was."""

    logs: Path
    results: Path
    code: str

    def run(self, shards: Sequence[Shard], again: bool) -> None:
        """Those that passed most recently go last, so that a fix does not send a run back to its start."""
        self.logs.mkdir(parents=True, exist_ok=True)
        passed_at = {name: result.ended.timestamp() for name, result in self._all().items() if result.has_passed}
        to_run = [each for each in shards if again or not self.has_passed(each)]
        for shard in sorted(to_run, key=lambda each: passed_at.get(each.name, 0)):
            log, began = self.logs / f"{shard.name.replace(' ', '_')}.log", time.monotonic()
            console.print(f"… {shard.name}, with its output in {log}", markup=False, soft_wrap=True)
            has_passed = _run_to_its_end(shard, log) == 0
            missed = [line for line in log.read_text(errors="replace").splitlines() if line.startswith("Missed: ")]
            minutes = round((time.monotonic() - began) / 60, 1)
            result = Result(self.code, has_passed, minutes, missed, datetime.now(UTC))
            everything = msgspec.json.encode(dict(sorted((self._all() | {shard.name: result}).items())))
            self.results.write_bytes(msgspec.json.format(everything, indent=1) + b"\n")

    def _all(self) -> dict[str, Result]:
        return msgspec.json.decode(self.results.read_bytes(), type=dict[str, Result]) if self.results.exists() else {}

    def result(self, shard: Shard) -> Result | None:
        return self._all().get(shard.name)

    def has_passed(self, shard: Shard) -> bool:
        return (result := self.result(shard)) is not None and result.has_passed and result.code == self.code


def _run_to_its_end(shard: Shard, log: Path) -> int:
    """With CI set, a tier that the machine cannot run fails, and does not pass by being skipped."""
    variables = os.environ | {"CI": "true", "COLUMNS": "200", **shard.variables}
    with (
        log.open("wb") as output,
        subprocess.Popen(shard.command, cwd=paths.CHECKOUT, env=variables, stdout=output, stderr=output) as process,
    ):
        try:
            return process.wait()
        except BaseException:
            process.terminate()  # and not a kill, so that it removes its cluster
            process.wait()
            raise


def _show(shards: Sequence[Shard], progress: Progress) -> None:
    table = Table("Shard", "Result", "When", "Minutes", "Speed targets")
    for shard in shards:
        if result := progress.result(shard):
            word = ("passed" if result.has_passed else "FAILED") + ", on other code" * (result.code != progress.code)
            table.add_row(shard.name, word, f"{result.ended:%F %R}", str(result.minutes), "\n".join(result.missed))
        else:
            table.add_row(shard.name, "not run")
    console.print(table)

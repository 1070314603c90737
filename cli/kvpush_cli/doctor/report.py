"""Runs the checks, and prints what they find."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvpush_cli.doctor import capacity, checks, network_policy
from kvpush_cli.doctor.facts import gather_facts
from kvpush_cli.doctor.findings import Facts, Finding, Level, Unreadable
from kvpush_cli.doctor.needs import Needs
from kvpush_cli.documents import read_inferences
from kvpush_cli.exits import explain, fail
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, connect
from kvpush_operator.api.profiles import ProfileName
from kvpush_operator.api.resource import Inference, read_inference

STYLES = {Level.OK: "green", Level.WARNING: "yellow", Level.ERROR: "red"}


def run_doctor(filename: str | None, profile: ProfileName, namespace: str | None, as_json: bool) -> None:
    """Runs every check and prints the findings. Exits 1 if anything would keep the resource from serving."""
    try:
        reports = asyncio.run(_examine(read_inferences([filename]) if filename else [_smallest(profile)], namespace))
    except TRANSIENT_ERRORS as error:
        fail(explain(error))
    if as_json:
        print(to_json(reports))
    else:
        _draw(reports)
    if any(finding.level is Level.ERROR for findings in reports.values() for finding in findings):
        raise SystemExit(1)


def to_json(reports: dict[str, list[Finding]]) -> str:
    findings = [{"subject": subject, **asdict(each)} for subject, found in reports.items() for each in found]
    return json.dumps(findings, indent=2)


def _smallest(profile: ProfileName) -> Inference:
    spec = {"model": {"uri": "hf://any"}, "engine": {"image": "any"}, "hardware": {"profile": profile}}
    return read_inference({"metadata": {"name": f"smallest-{profile}"}, "spec": spec})


async def _examine(inferences: Sequence[Inference], namespace: str | None) -> dict[str, list[Finding]]:
    async with connect() as kube:
        return await examine(kube, [Needs(each, each.namespace or namespace or kube.namespace) for each in inferences])


async def examine(kube: Kube, all_needs: Sequence[Needs]) -> dict[str, list[Finding]]:
    """Returns the findings about the cluster, and about each resource."""
    facts = await gather_facts(kube, all_needs)
    reports = {
        "cluster": list(_collect(checks.kubernetes(facts), checks.crd(facts), network_policy.enforcement(facts)))
    }
    return reports | {f"{needs.namespace}/{needs.inference.name}": _judge(facts, needs) for needs in all_needs}


def _judge(facts: Facts, needs: Needs) -> list[Finding]:
    each = (checks.operator, checks.pod_security, checks.kueue, checks.references, checks.fabric, capacity.nodes)
    return list(_collect(*(check(facts, needs) for check in each)))


def _collect(*results: Iterator[Finding]) -> Iterator[Finding]:
    for result in results:
        try:
            yield from result
        except Unreadable as error:
            yield Finding("Not checked", Level.WARNING, str(error), "Run this as a user who may read that.")


def _draw(reports: dict[str, list[Finding]]) -> None:
    console = Console(highlight=False)
    for subject, findings in reports.items():
        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        for finding in findings:
            text = Text(finding.message + (f"\nFix: {finding.fix}" if finding.fix else ""))
            table.add_row(Text(finding.level.ljust(7), STYLES[finding.level]), Text(finding.check.ljust(13)), text)
        console.print(Text(subject, "bold"), table)

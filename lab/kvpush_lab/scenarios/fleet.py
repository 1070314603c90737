"""Measures the operator with many resources, on the real API server. No pod runs.

It measures twice: with the resources' children alone, and again once every pod has an object and pages to scrape.
"""

import asyncio
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, connect
from kvpush_common.open_files import allow_most_open_files
from kvpush_common.router_contract import REPORT_ROUTE
from kvpush_connector.contract import METRICS_ROUTE
from kvpush_lab import deploy
from kvpush_lab.cluster.control_plane import control_plane
from kvpush_lab.engines import Model
from kvpush_lab.fetch.conda import fetch_kubernetes
from kvpush_lab.operator_process import OperatorProcess
from kvpush_lab.pretend_pods import PretendPods, pod_address, pretend_pods
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios import fleet_pods
from kvpush_lab.scenarios.verdict import Verdict
from kvpush_operator.act.applier import KINDS_BY_NAME
from kvpush_operator.api.profiles import Backend
from kvpush_operator.api.resource import read_inference
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation

FEW, MANY = 50, 500
SINGLES = 15
NAMESPACE = "default"
QUIET_SECONDS = 10
IDLE_SECONDS = 60
PATIENCE_SECONDS = 900
INVARIANTS = {
    "rss_mib": ("<=", 300),
    "idle_writes_per_minute": ("==", 0),
}
TARGETS = {
    "median_ms_to_statefulsets": ("<=", 200),
    "seconds_to_converge": ("<=", 90),
    "growth_vs_linear": ("<=", 1.5),
}


def fleet(with_controllers: bool) -> Verdict:
    fetch_kubernetes()
    few, many = (_measure(count, with_controllers) for count in (FEW, MANY))
    suffixes = ("",) if with_controllers else ("", "_with_pods")
    for suffix in suffixes:
        growth = many[f"seconds_to_converge{suffix}"] / few[f"seconds_to_converge{suffix}"] / (MANY / FEW)
        many[f"growth_vs_linear{suffix}"] = round(growth, 2)
    bounds = ({name + suffix: it for name, it in each.items() for suffix in suffixes} for each in (INVARIANTS, TARGETS))
    return Verdict({**many, f"with_{FEW}": few}, *bounds)


def _measure(count: int, with_controllers: bool) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        control_plane(Path(folder), with_controllers=with_controllers) as admin,
        ExitStack() as stack,
    ):
        deploy.install_chart(admin)
        admin("wait", "--for=condition=Established", "crd", "--all")
        os.environ["KUBECONFIG"] = str(admin.kubeconfig)
        operator = OperatorProcess(admin).start()
        stack.callback(lambda: operator.daemon.kill())  # whichever is running by then
        wait_until(operator.leads, "the operator to lead", needs=[operator.daemon])
        with step(f"{count} resources"):
            figures = {"resources": count, **_figures(operator, asyncio.run(_converge(count)), "single")}
        if with_controllers:  # they have made pods of their own
            return figures
        with step(f"{count} resources, with pods"):
            allow_most_open_files()
            server = stack.enter_context(pretend_pods([pod_address(n) for n in range(count * fleet_pods.PODS_EACH)]))
            seconds = asyncio.run(_become_ready(count, server))
            began, before = time.monotonic(), server.requests.copy()
            with_pods = _figures(operator, seconds, "another")
            for name, route in (("scrapes", METRICS_ROUTE), ("reports", REPORT_ROUTE)):
                rounds = (server.requests[route] - before[route]) / (2 * count)  # each resource has two such pods
                with_pods[f"seconds_between_{name}"] = round((time.monotonic() - began) / rounds, 1)
        with step("Restart the operator, which then lists everything at once"):
            operator.restart()
            wait_until(lambda: operator.count_reconciles() >= count, "a pass over each", PATIENCE_SECONDS, interval=2)
            _wait_until_quiet(operator)
            with_pods["rss_mib"] = max(with_pods["rss_mib"], round(operator.daemon.peak_mib()))
        return figures | {f"{name}_with_pods": figure for name, figure in with_pods.items()}


def _figures(operator: OperatorProcess, seconds_to_converge: float, prefix: str) -> dict[str, float]:
    _wait_until_quiet(operator)
    writes, cpu_seconds = operator.count_writes(), operator.daemon.cpu_seconds()
    time.sleep(IDLE_SECONDS)
    idle_writes, idle_cpu = operator.count_writes() - writes, operator.daemon.cpu_seconds() - cpu_seconds
    return {
        "median_ms_to_statefulsets": round(statistics.median(asyncio.run(_add_one_at_a_time(prefix)))),
        "seconds_to_converge": round(seconds_to_converge, 1),
        "rss_mib": round(operator.daemon.peak_mib()),
        "idle_writes_per_minute": idle_writes * 60 / IDLE_SECONDS,
        "idle_cores": round(idle_cpu / IDLE_SECONDS, 2),
    }


def _wait_until_quiet(operator: OperatorProcess) -> None:
    """Waits until the operator stops writing. Controllers go on making pods after it is done, and it reports those."""
    counts = [-1]

    def is_quiet() -> bool:
        counts.append(operator.count_writes())
        return counts[-1] == counts[-2]

    wait_until(is_quiet, "the operator to fall quiet", PATIENCE_SECONDS, interval=QUIET_SECONDS)


async def _converge(count: int) -> float:
    """Times from creating the first resource until each has a status, and all of its children exist."""
    names = [f"model-{number}" for number in range(count)]
    children = build_children(read_inference(_resource(NAMESPACE)), Installation("any"))

    def all_reported(resources: dict[str, Manifest]) -> bool:
        return sum("endpoint" in each["status"] for each in resources.values()) == count

    async def all_exist(kind: str, each: int) -> bool:
        return len((await kube.list(KINDS_BY_NAME[kind], NAMESPACE, labelSelector=labels.INSTANCE))[0]) == each * count

    async with connect() as kube, asyncio.timeout(PATIENCE_SECONDS):
        began = await _time(kube, partial(_create, kube, names), kinds.INFERENCE, all_reported)
        while True:
            asked_at = time.monotonic()
            if all([await all_exist(*each) for each in Counter(child["kind"] for child in children).items()]):
                return asked_at - began


async def _become_ready(count: int, server: PretendPods) -> float:
    """Times from creating the first pod until every resource is Ready, and has a plan made from its metrics."""

    def all_ready(resources: dict[str, Manifest]) -> bool:
        statuses = (each["status"] for each in resources.values())
        return sum(bool(status.get("hasServed") and status.get("pairing")) for status in statuses) == count

    async with connect() as kube:
        pods = [
            pod for pod in await fleet_pods.build_pods(kube, NAMESPACE) if pod["metadata"]["name"].startswith("model-")
        ]
        fleet_pods.add_pages(server, pods)
        began = await _time(kube, partial(fleet_pods.create_pods, kube, NAMESPACE, pods), kinds.INFERENCE, all_ready)
        return time.monotonic() - began


async def _add_one_at_a_time(prefix: str) -> list[float]:
    milliseconds = []
    async with connect() as kube:
        for name in (f"{prefix}-{number}" for number in range(SINGLES)):
            create, own = partial(_create, kube, [name]), f"{labels.INSTANCE}={name}"
            began = await _time(kube, create, kinds.STATEFUL_SET, lambda made: len(made) == 2, labelSelector=own)
            milliseconds.append(1000 * (time.monotonic() - began))
            await asyncio.sleep(1)  # while its other children are made
    return milliseconds


def _resource(name: str) -> Manifest:
    unchecked = {"skipChecks": ["Handoff"]}  # no engine will run
    manifest = deploy.lab_resource(name, Model.PACED, (), Backend.LIBFABRIC, rollout=unchecked)
    return manifest | {"metadata": {"name": name, "namespace": NAMESPACE}}


async def _create(kube: Kube, names: list[str]) -> None:
    for name in names:
        await kube.create(kinds.INFERENCE, _resource(name))


async def _time(
    kube: Kube,
    act: Callable[[], Awaitable[None]],
    kind: kinds.Kind,
    is_done: Callable[[dict[str, Manifest]], bool],
    **selectors: str,
) -> float:
    """Acts, and waits until a watch shows what is awaited. Returns the time at which it began to act."""
    watching, done = asyncio.Event(), asyncio.Event()

    def on_change(objects: dict[str, Manifest]) -> None:
        (done if is_done(objects) else watching).set()

    async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as group:
        watch = group.create_task(kube.follow(kind, NAMESPACE, on_change, **selectors))
        await watching.wait()
        began = time.monotonic()
        await act()
        await done.wait()
        watch.cancel()
    return began

"""Measures the operator with many resources, on the real API server. No pod runs."""

import asyncio
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube, connect
from kvpush_lab import deploy
from kvpush_lab.cluster.control_plane import control_plane
from kvpush_lab.engines import Model
from kvpush_lab.fetch.conda import fetch_kubernetes
from kvpush_lab.operator_process import OperatorProcess
from kvpush_lab.processes import wait_until
from kvpush_lab.progress import step
from kvpush_lab.scenarios.stage import Verdict
from kvpush_operator.api.profiles import Backend

FEW, MANY = 50, 500
SINGLES = 15
NAMESPACE = "default"
QUIET_SECONDS = 10
IDLE_SECONDS = 60
PATIENCE_SECONDS = 900
TARGETS = {
    "median_ms_to_statefulsets": ("<=", 200),
    "seconds_to_converge": ("<=", 90),
    "growth_vs_linear": ("<=", 1.5),
    "rss_mib": ("<=", 300),
    "idle_writes_per_minute": ("==", 0),
}


def fleet(with_controllers: bool) -> Verdict:
    fetch_kubernetes()
    few, many = (_measure(count, with_controllers) for count in (FEW, MANY))
    growth = many["seconds_to_converge"] / few["seconds_to_converge"] / (MANY / FEW)
    return Verdict({**many, "growth_vs_linear": round(growth, 2), f"with_{FEW}": few}, TARGETS)


def _measure(count: int, with_controllers: bool) -> dict[str, float]:
    with (
        step(f"{count} resources"),
        tempfile.TemporaryDirectory() as folder,
        control_plane(Path(folder), with_controllers=with_controllers) as admin,
    ):
        deploy.install_chart(admin)
        admin("wait", "--for=condition=Established", "crd", "--all")
        os.environ["KUBECONFIG"] = str(admin.kubeconfig)
        operator = OperatorProcess(admin).start()
        try:
            wait_until(operator.leads, "the operator to lead", needs=[operator.daemon])
            seconds = asyncio.run(_converge(count))
            _wait_until_quiet(operator)
            writes = operator.count_writes()
            time.sleep(IDLE_SECONDS)
            idle_writes = operator.count_writes() - writes
            milliseconds = asyncio.run(_add_one_at_a_time())
            peak = operator.daemon.peak_mib()
        finally:
            operator.daemon.kill()
    return {
        "resources": count,
        "median_ms_to_statefulsets": round(statistics.median(milliseconds)),
        "seconds_to_converge": round(seconds, 1),
        "rss_mib": round(peak),
        "idle_writes_per_minute": idle_writes * 60 / IDLE_SECONDS,
    }


def _wait_until_quiet(operator: OperatorProcess) -> None:
    """Waits until the operator stops writing. Controllers go on making pods after it is done, and it reports those."""
    counts = [-1]

    def is_quiet() -> bool:
        counts.append(operator.count_writes())
        return counts[-1] == counts[-2]

    wait_until(is_quiet, "the operator to fall quiet", PATIENCE_SECONDS, interval=QUIET_SECONDS)


async def _converge(count: int) -> float:
    """Waits for every resource's status, which is written once all of its children have been applied."""

    def all_reported(resources: dict[str, Manifest]) -> bool:
        return sum("endpoint" in resource.get("status", ()) for resource in resources.values()) == count

    async with connect() as kube:
        return await _time(kube, [f"model-{number}" for number in range(count)], kinds.INFERENCE, all_reported)


async def _add_one_at_a_time() -> list[float]:
    milliseconds = []
    async with connect() as kube:
        for name in (f"single-{number}" for number in range(SINGLES)):
            own = f"kvpush.io/instance={name}"
            seconds = await _time(kube, [name], kinds.STATEFUL_SET, lambda made: len(made) == 2, labelSelector=own)
            milliseconds.append(1000 * seconds)
            await asyncio.sleep(1)  # while its other children are made
    return milliseconds


async def _time(
    kube: Kube, names: list[str], kind: kinds.Kind, is_done: Callable[[dict[str, Manifest]], bool], **selectors: str
) -> float:
    """Times from creating the first of those resources until a watch shows what is awaited."""
    watching, done = asyncio.Event(), asyncio.Event()

    def on_change(objects: dict[str, Manifest]) -> None:
        (done if is_done(objects) else watching).set()

    async with asyncio.timeout(PATIENCE_SECONDS), asyncio.TaskGroup() as group:
        watch = group.create_task(kube.follow(kind, NAMESPACE, on_change, **selectors))
        await watching.wait()
        began = time.monotonic()
        for name in names:
            resource = deploy.lab_resource(name, Model.PACED, (), Backend.LIBFABRIC)  # no engine will run
            await kube.create(kinds.INFERENCE, resource | {"metadata": {"name": name, "namespace": NAMESPACE}})
        await done.wait()
        watch.cancel()
        return time.monotonic() - began

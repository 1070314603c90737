"""Runs `kvpush bench` from top to bottom."""

import asyncio
import json
import math
import os
import re
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.text import Text

from kvpush_capacity.bench import protocol
from kvpush_capacity.bench.protocol import Setup, System
from kvpush_capacity.errors import CapacityError
from kvpush_capacity.traces.load import Load, read_load
from kvpush_capacity.trial import least_seconds, objectives_for
from kvpush_cli.bench.job import build_job, created, router_container
from kvpush_cli.bench.page import as_html
from kvpush_cli.bench.remote import Remote
from kvpush_cli.bench.report import Report, as_json
from kvpush_cli.bench.searches import Searches
from kvpush_cli.bench.table import draw
from kvpush_cli.bench.users import Users
from kvpush_cli.bench.verdict import cautions, verdict
from kvpush_cli.exits import CommandError, explain, fail
from kvpush_cli.running import Running, read_running, session_to
from kvpush_common import kinds
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, connect
from kvpush_common.router_contract import TENANT_NAME
from kvpush_connector.contract import Connector, Role
from kvpush_operator.api.resource import read_status
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests.router import router_name

USUAL_SECONDS, ENDPOINTS_FOR_A_CLIENT = 60, 8
TRIALS_IN_A_SEARCH, SECONDS_BETWEEN_TRIALS = 4, 3


@dataclass(frozen=True)
class Options:
    name: str
    namespace: str | None
    load: str
    ttft_ms: int | None
    tpot_ms: int | None
    repeats: int
    seconds: int | None
    clients: int | None
    while_serving: bool


def run_bench(options: Options, page: Path | None, prints_json: bool) -> None:
    """One that is stopped still reports the repeats that it has finished."""
    page = page or Path(f"kvpush-bench-{options.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}.html")
    if not (page.parent.is_dir() and os.access(page.parent, os.W_OK)):
        fail(f"cannot write {page}: choose another place with --page")
    bench, trouble = Bench(options), ""
    try:
        asyncio.run(bench.run(read_load(options.load)))
    except (CapacityError, CommandError, *TRANSIENT_ERRORS) as error:
        trouble = explain(error)
    except (KeyboardInterrupt, asyncio.CancelledError):
        trouble = "it was interrupted"
    if (report := bench.report) and report.repeats:
        report.stopped = trouble
        page.write_text(as_html(report), encoding="utf-8")  # first, since the terminal may be gone
        if prints_json:
            print(json.dumps({"verdict": verdict(report), "cautions": cautions(report), **as_json(report)}, indent=2))
        else:
            console = Console(highlight=False)
            console.width = console.width if console.is_terminal else 140
            console.print(draw(report))
        bench.console.print(Text(f"The report with plots is {page}"))
    if trouble:
        fail(f"the benchmark of {options.name} stopped: {trouble}" if report else trouble)


@dataclass
class Bench:
    options: Options
    report: Report | None = None
    console: Console = field(default_factory=lambda: Console(stderr=True, highlight=False, soft_wrap=True))

    async def run(self, load: Load) -> None:
        task, options = asyncio.current_task(), self.options
        assert task
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a second one does not cut the clean-up short
            if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        async with AsyncExitStack() as stack:
            kube = await stack.enter_async_context(connect())
            running = await read_running(kube, options.name, options.namespace)
            _check_steady(running)
            users = None if options.while_serving else await _no_users(stack, kube, running)
            searches = await self._start(stack, kube, running, load)
            try:
                async with asyncio.TaskGroup() as tasks:
                    watching = users and tasks.create_task(users.stop_when_they_come())
                    await searches.run(_systems(running.inference.spec), options.repeats)
                    if watching:
                        watching.cancel()
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _start(self, stack: AsyncExitStack, kube: Kube, running: Running, load: Load) -> Searches:
        options, spec, engines = self.options, running.inference.spec, running.engines
        if not (deployment := await kube.get(kinds.DEPLOYMENT, running.namespace, router_name(running.inference))):
            raise CapacityError(f"{options.name} has no routers. See: kvpush status {options.name}")
        gpus = {it.url: max(1, each.gpus / len(each.endpoints)) for each in engines for it in each.endpoints if it.url}
        template, urls = deployment["spec"]["template"], list(gpus)
        setup = Setup(
            urls,
            [each.replace("$(POD_NAMESPACE)", running.namespace) for each in router_container(template)["args"]],
            max(1, deployment["spec"]["replicas"]),
            _tenants(load) if spec.router.tenant_keys_secret_ref else [],
            options.clients or math.ceil(len(urls) / ENDPOINTS_FOR_A_CLIENT),
            gpus,
        )
        with self.console.status("Starting the pod that sends the load"):
            manifest = build_job(running.inference, template, setup.routers + setup.clients)
            job = await stack.enter_async_context(created(kube, manifest))
            http = session_to(kube, running.namespace, await job.running_pod(), protocol.PORT)
            remote = Remote(await stack.enter_async_context(http), job.why_it_ended)
            identities = await remote.set_up(setup)
        load = load.within(min((each.layout.max_tokens for each in identities if each.layout), default=2**31))
        objectives = objectives_for(load, spec.objectives, options.ttft_ms, options.tpot_ms)
        self.report = report = Report(
            running.inference,
            {role: sum(each.role is role for each in engines) for role in Role},
            sum(each.gpus for each in engines),
            len(urls),
            sum(each.kv_cache_tokens or 0 for each in identities),
            load,
            objectives,
            options.seconds or round(max(USUAL_SECONDS, least_seconds(load, objectives))),
            options.while_serving,
        )
        trials = options.repeats * len(_systems(spec)) * TRIALS_IN_A_SEARCH
        minutes = math.ceil(trials * (report.seconds + SECONDS_BETWEEN_TRIALS) / 60)
        self.console.print(Text(f"{report.method} It takes about {minutes} minutes. Ctrl-C stops it, and cleans up."))
        return Searches(remote, report, self.console)


def _check_steady(running: Running) -> None:
    name, status = running.inference.name, read_status(running.stored)
    is_current = status.observed_generation == running.stored["metadata"]["generation"]
    if not running.engines:
        raise CapacityError(
            f"{name} has no ready engine. If it sleeps, wake it with a request. See: kvpush status {name}"
        )
    if not (is_current and status.holds("Ready")) or status.holds("Progressing"):
        raise CapacityError(
            f"{name} is not ready, or its pods are changing, so wait for that. See: kvpush status {name}"
        )


async def _no_users(stack: AsyncExitStack, kube: Kube, running: Running) -> Users:
    ready = (pod for pod in running.pods if pod.is_router and pod.is_ready)
    routers = (session_to(kube, running.namespace, pod.name, pod.http_port) for pod in ready)
    users = Users([await stack.enter_async_context(each) for each in routers])
    await users.refuse_if_any()
    return users


def _systems(spec: Spec) -> list[System]:
    """Fixed roles are left out where they are what is configured, or where there is only one role."""
    differs = (
        spec.router.roles == "Flexible" and spec.kv_transfer.connector is Connector.KV_PUSH and not spec.has_one_role
    )
    return [each for each in System if differs or each is not System.FIXED]


def _tenants(load: Load) -> list[str]:
    """Each becomes a file's name."""
    named = {each.traced.tenant for each in load.requests}
    return sorted(each for each in named if re.fullmatch(TENANT_NAME, each) and len(each) < 254) or ["bench"]

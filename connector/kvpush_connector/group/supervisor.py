"""The first process of a pod whose engine is a group. It runs the pod's servers, and answers the kubelet's probes.

It exits without waiting for the servers that it kills, because the container's other processes end with it.
"""

import asyncio
import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from aiohttp import web
from msgspec.structs import replace
from yarl import URL

from kvpush_connector import compiling, contract
from kvpush_connector.contract import LaunchRefusal
from kvpush_connector.files.copier import Peers
from kvpush_connector.group.group_status import LOST_SECONDS, GroupStatus, Report
from kvpush_connector.group.rendezvous import ROUTE, Follower, Leader, Rendezvous
from kvpush_connector.group.servers import Server, plan_servers
from kvpush_connector.last_error import leave_termination_message
from kvpush_connector.shape import Shape

TICK_SECONDS = 0.5
MEETING_SECONDS = 600  # twice a kubelet's longest back-off, so that two pods that keep restarting still overlap
NOTICE_SECONDS = 30
EXIT_SECONDS = 10  # that a server may take after its drain
HEALTH_SECONDS, HEALTH_TIMEOUT_SECONDS, HEALTH_FAILURES = 2, 5, 3  # as in a lone pod's readiness probe


@dataclass(frozen=True)
class Settings:
    shape: Shape
    own: Report
    first_pod_host: str  # a host name, in which {pod} stands for the name of the engine's first pod
    http_port: int
    group_port: int
    drain_seconds: float


class Ended(Exception):
    """The engine has ended, and not by a drain."""


class Supervisor:
    def __init__(self, settings: Settings, command_for: Callable[[Server], list[str]]) -> None:
        self._settings, self._command_for, own = settings, command_for, settings.own
        first_pod, self._place = settings.shape.locate(own.pod)
        leader_url = _url(settings.first_pod_host.replace("{pod}", first_pod), settings.group_port)
        self._rendezvous: Rendezvous = (
            Follower(own, first_pod, leader_url) if self._place else Leader(own, settings.shape)
        )
        self._processes: list[tuple[Server, asyncio.subprocess.Process]] = []
        self._well: set[str] = set()  # the names of the servers that pass their health check
        self._problem: str | None = "it is starting"
        self._has_served = False
        self._stop_by: float | None = None

    async def run(self) -> int:
        """Returns the container's exit status."""
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        async with contextlib.AsyncExitStack() as stack:
            session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(use_dns_cache=False))
            self._session, self._tasks = await stack.enter_async_context(session), list[asyncio.Task[None]]()
            self._problem_file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvpush-")), "problem")
            self._write_problem()
            stack.push_async_callback((await self._listen()).cleanup)
            stack.callback(self._kill_everything)
            if isinstance(self._rendezvous, Follower):
                self._tasks.append(asyncio.create_task(self._rendezvous.attend(session)))
            try:
                if status := await self._meet():
                    await self._refuse_mixed_weights(status)
                    await self._start_servers(status)
                    await self._supervise()
            except Ended as error:
                print(f"kvpush: {error}", flush=True)
                return 1
            return 0

    async def _meet(self) -> GroupStatus | None:
        """Waits for the other pods, and on for as long as they get weights. Returns None if it is told to stop."""
        began = noticed_at = time.monotonic()
        percents: list[int | None] = []
        while not (status := self._rendezvous.status()) and not self._rendezvous.own.is_stopping:
            if time.monotonic() > began + MEETING_SECONDS:
                advice = "Check that those pods run, and that DNS and every port are open between an engine's pods"
                why = f"waited {MEETING_SECONDS} s for {self._rendezvous.awaited()}. {advice}"
                raise Ended(f"{LaunchRefusal.PODS_CANNOT_MEET}: {why}")
            if time.monotonic() > noticed_at + NOTICE_SECONDS:
                noticed_at = time.monotonic()
                print(f"kvpush: waiting for {self._rendezvous.awaited()}", flush=True)
                before, percents = percents, await asyncio.to_thread(self._percents_of_weights)
                began = noticed_at if sum(filter(None, percents)) > sum(filter(None, before)) else began
            await self._tick()
        return status

    def _percents_of_weights(self) -> list[int | None]:
        settings = self._settings
        names = settings.shape.pods_of_engine(settings.own.pod)
        hosts = [settings.first_pod_host.replace("{pod}", each) for each in names]
        with contextlib.closing(Peers(hosts, contract.files_port(), settings.own.pod)) as peers:
            return peers.percents() if contract.PEERS_VARIABLE in os.environ else []

    async def _refuse_mixed_weights(self, status: GroupStatus) -> None:
        """Each pod reads its source at another time, and the source may have changed in between."""
        own = self._rendezvous.own
        if other := next((report.pod for report in status.reports if report.weights != own.weights), None):
            await self._rendezvous.send()
            leave_termination_message(message := f"WeightsError: pods {own.pod} and {other} found different weights")
            raise Ended(f"{message}, so the whole engine restarts")

    async def _start_servers(self, status: GroupStatus) -> None:
        settings = self._settings
        for server in plan_servers(
            settings.shape, status.reports, self._place, settings.http_port, settings.group_port
        ):
            env = os.environ | server.env | {contract.GROUP_PROBLEM_VARIABLE: str(self._problem_file)}
            process = await asyncio.create_subprocess_exec(*self._command_for(server), env=env)
            self._processes.append((server, process))
            self._tasks.append(asyncio.create_task(self._wake_when_ended(process)))
            if server.port:
                self._tasks.append(asyncio.create_task(self._check_health(server.name, server.port)))

    async def _supervise(self) -> None:
        """Returns when the engine has drained, and raises Ended when it has failed."""
        rendezvous = self._rendezvous
        while True:
            serving = [(server, process) for server, process in self._processes if server.port]
            is_well = all(server.name in self._well for server, _ in serving)
            has_drained = all(process.returncode is not None for _, process in serving)
            is_compiling = compiling.is_compiling(compiling.Place.THIS_POD)
            rendezvous.own = replace(
                rendezvous.own, is_well=is_well, has_drained=has_drained, is_compiling=is_compiling
            )
            status = rendezvous.status()
            assert status
            if any(report.is_compiling and report.pod != rendezvous.own.pod for report in status.reports):
                compiling.note_compile(compiling.Place.ANOTHER_POD)
            if status.problem != self._problem:
                self._problem, self._has_served = status.problem, self._has_served or not status.problem
                self._write_problem()
            if status.is_stopping:
                await rendezvous.send()  # first, so that the others do not take what follows for a failure
                if self._stop_by is None:
                    self._begin_drain(status)
                if status.has_drained or rendezvous.left or status.lost or time.monotonic() >= (self._stop_by or 0):
                    return
            else:
                self._raise_if_failed(status)
            await self._tick()

    def _begin_drain(self, status: GroupStatus) -> None:
        if not self._rendezvous.own.is_stopping:
            stopped = next(report.pod for report in status.reports if report.is_stopping)
            print(f"kvpush: draining, because pod {stopped} of this engine is stopping", flush=True)
            leave_termination_message(f"{contract.ENDED_WITH_PEER} {stopped}, which was stopped")
        # An engine that has never served has nothing to finish, and a vLLM that is loading may ignore the signal.
        self._stop_by = time.monotonic() + (self._settings.drain_seconds + EXIT_SECONDS) * self._has_served
        for server, process in self._processes:
            if server.port and process.returncode is None:
                process.terminate()

    def _raise_if_failed(self, status: GroupStatus) -> None:
        if peer := self._rendezvous.left or status.lost:
            how = "ended" if self._rendezvous.left else f"was silent for {LOST_SECONDS} s"
            leave_termination_message(f"{contract.ENDED_WITH_PEER} {peer}, which {how}")
            raise Ended(f"pod {peer} {how}, so the whole engine restarts")
        for server, process in self._processes:
            if process.returncode is not None:
                raise Ended(f"{server.name} ended with status {process.returncode}, so the whole engine restarts")

    async def _tick(self) -> None:
        await self._rendezvous.send()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._rendezvous.changed.wait(), TICK_SECONDS)
        self._rendezvous.changed.clear()

    def _on_signal(self) -> None:
        self._rendezvous.own = replace(self._rendezvous.own, is_stopping=True)
        self._rendezvous.changed.set()

    def _write_problem(self) -> None:
        """Tells the API servers, which put it in their identities. A rename keeps them from reading half of it."""
        draft = self._problem_file.with_suffix(".new")
        draft.write_text(self._problem or "")
        draft.replace(self._problem_file)

    def _kill_everything(self) -> None:
        for task in self._tasks:
            task.cancel()
        for _, process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()

    async def _wake_when_ended(self, process: asyncio.subprocess.Process) -> None:
        await process.wait()
        self._rendezvous.changed.set()

    async def _check_health(self, name: str, port: int) -> None:
        url, failures = _url(self._settings.own.address, port) + "/health", 0
        while True:
            try:
                async with asyncio.timeout(HEALTH_TIMEOUT_SECONDS), self._session.get(url, raise_for_status=True):
                    failures = 0
                    self._well.add(name)
            except (aiohttp.ClientError, OSError):
                if (failures := failures + 1) >= HEALTH_FAILURES:
                    self._well.discard(name)
            await asyncio.sleep(HEALTH_SECONDS if name in self._well else TICK_SECONDS)

    async def _listen(self) -> web.AppRunner:
        """A headless pod has no API server, so this also answers the routers and Prometheus at its HTTP port."""

        async def health(request: web.Request) -> web.Response:
            return web.Response(status=503, text=self._problem) if self._problem else web.Response()

        async def alive(request: web.Request) -> web.Response:
            return await health(request) if self._stop_by is None else web.Response()

        async def no_identity(request: web.Request) -> web.Response:
            return web.Response(status=contract.NO_ENDPOINT_STATUS)

        async def no_metrics(request: web.Request) -> web.Response:
            return web.Response(text="")

        app, settings = web.Application(), self._settings
        routes = {"/health": health, contract.ALIVE_ROUTE: alive, contract.IDENTITY_ROUTE: no_identity}
        app.add_routes(web.get(path, handler) for path, handler in (routes | {"/metrics": no_metrics}).items())
        if isinstance(self._rendezvous, Leader):
            app.router.add_get(ROUTE, self._rendezvous.receive_follower)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        for port in (settings.group_port, *[settings.http_port] * settings.shape.is_headless(self._place)):
            await web.TCPSite(runner, settings.own.address, port).start()
        return runner


def _url(host: str, port: int) -> str:
    return str(URL.build(scheme="http", host=host, port=port))

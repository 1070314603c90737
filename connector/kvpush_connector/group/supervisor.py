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

from kvpush_connector import contract
from kvpush_connector.contract import LaunchRefusal
from kvpush_connector.group.meeting import ROUTE, Guest, Host, Meeting
from kvpush_connector.group.roll import LOST_SECONDS, Report, Roll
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
        host_url = _url(settings.first_pod_host.replace("{pod}", first_pod), settings.group_port)
        self._meeting: Meeting = Guest(own, first_pod, host_url) if self._place else Host(own, settings.shape)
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
            if isinstance(self._meeting, Guest):
                self._tasks.append(asyncio.create_task(self._meeting.attend(session)))
            try:
                if roll := await self._meet():
                    await self._start_servers(roll)
                    await self._supervise()
            except Ended as error:
                print(f"kvpush: {error}", flush=True)
                return 1
            return 0

    async def _meet(self) -> Roll | None:
        """Waits for the other pods. Returns None if this one is told to stop first."""
        began = noticed_at = time.monotonic()
        while not (roll := self._meeting.roll()) and not self._meeting.own.is_stopping:
            if time.monotonic() > began + MEETING_SECONDS:
                advice = "Check that those pods run, and that DNS and every port are open between an engine's pods"
                why = f"waited {MEETING_SECONDS} s for {self._meeting.awaited()}. {advice}"
                raise Ended(f"{LaunchRefusal.PODS_CANNOT_MEET}: {why}")
            if time.monotonic() > noticed_at + NOTICE_SECONDS:
                noticed_at = time.monotonic()
                print(f"kvpush: waiting for {self._meeting.awaited()}", flush=True)
            await self._tick()
        return roll

    async def _start_servers(self, roll: Roll) -> None:
        settings = self._settings
        for server in plan_servers(settings.shape, roll.reports, self._place, settings.http_port, settings.group_port):
            env = os.environ | server.env | {contract.GROUP_PROBLEM_VARIABLE: str(self._problem_file)}
            process = await asyncio.create_subprocess_exec(*self._command_for(server), env=env)
            self._processes.append((server, process))
            self._tasks.append(asyncio.create_task(self._wake_when_ended(process)))
            if server.port:
                self._tasks.append(asyncio.create_task(self._check_health(server.name, server.port)))

    async def _supervise(self) -> None:
        """Returns when the engine has drained, and raises Ended when it has failed."""
        meeting = self._meeting
        while True:
            serving = [(server, process) for server, process in self._processes if server.port]
            is_well = all(server.name in self._well for server, _ in serving)
            has_drained = all(process.returncode is not None for _, process in serving)
            meeting.own = replace(meeting.own, is_well=is_well, has_drained=has_drained)
            roll = meeting.roll()
            assert roll
            if roll.problem != self._problem:
                self._problem, self._has_served = roll.problem, self._has_served or not roll.problem
                self._write_problem()
            if roll.is_stopping:
                await meeting.send()  # first, so that the others do not take what follows for a failure
                if self._stop_by is None:
                    self._begin_drain(roll)
                if roll.has_drained or meeting.left or roll.lost or time.monotonic() >= (self._stop_by or 0):
                    return
            else:
                self._raise_if_failed(roll)
            await self._tick()

    def _begin_drain(self, roll: Roll) -> None:
        if not self._meeting.own.is_stopping:
            stopped = next(report.pod for report in roll.reports if report.is_stopping)
            print(f"kvpush: draining, because pod {stopped} of this engine is stopping", flush=True)
            leave_termination_message(f"{contract.ENDED_WITH_PEER} {stopped}, which was stopped")
        # An engine that has never served has nothing to finish, and a vLLM that is loading may ignore the signal.
        self._stop_by = time.monotonic() + (self._settings.drain_seconds + EXIT_SECONDS) * self._has_served
        for server, process in self._processes:
            if server.port and process.returncode is None:
                process.terminate()

    def _raise_if_failed(self, roll: Roll) -> None:
        if peer := self._meeting.left or roll.lost:
            how = "ended" if self._meeting.left else f"was silent for {LOST_SECONDS} s"
            leave_termination_message(f"{contract.ENDED_WITH_PEER} {peer}, which {how}")
            raise Ended(f"pod {peer} {how}, so the whole engine restarts")
        for server, process in self._processes:
            if process.returncode is not None:
                raise Ended(f"{server.name} ended with status {process.returncode}, so the whole engine restarts")

    async def _tick(self) -> None:
        await self._meeting.send()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._meeting.changed.wait(), TICK_SECONDS)
        self._meeting.changed.clear()

    def _on_signal(self) -> None:
        self._meeting.own = replace(self._meeting.own, is_stopping=True)
        self._meeting.changed.set()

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
        self._meeting.changed.set()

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
        if isinstance(self._meeting, Host):
            app.router.add_get(ROUTE, self._meeting.receive_guest)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        for port in (settings.group_port, *[settings.http_port] * settings.shape.is_headless(self._place)):
            await web.TCPSite(runner, settings.own.address, port).start()
        return runner


def _url(host: str, port: int) -> str:
    return str(URL.build(scheme="http", host=host, port=port))

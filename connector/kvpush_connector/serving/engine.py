"""What an API server can say about its own engine: who it is, how it is, and how far it has got with a request."""

import os
import time
from pathlib import Path

import msgspec

from kvpush_connector import compiling, contract
from kvpush_connector.contract import Connector, EngineName, Identity, Progress, Role, Topology
from kvpush_connector.control import Command, CoreStatus, GetStatus, command_core
from kvpush_connector.handoff.messages import PROTOCOL_VERSION
from kvpush_connector.internal_key import engines_key
from kvpush_connector.last_error import leave_termination_message
from kvpush_connector.lone_server import note_first_request
from kvpush_connector.receipt import Receipt
from kvpush_connector.serving.adapters import Adapters, asked_version
from kvpush_connector.serving.open_requests import OpenRequests
from kvpush_connector.serving.watcher import Watcher
from kvpush_connector.vllm_adapter.lora import Lora
from kvpush_connector.vllm_adapter.server import Server, is_qualified
from kvpush_connector.vllm_adapter.server_protocols import App
from kvpush_connector.weights import Weights, own_weights

PROBLEM_GRACE_SECONDS = 20  # a peer that thaws or is reported gone may cure it without a restart
STARVED = "quarantined KV blocks leave it no room to work; it needs a restart"
STUCK = "a rank is stuck inside NIXL, and can push nothing; it needs a restart"
HUNG = "it has work, and its steps do not advance; it needs a restart"
DRAINING = "it is shutting down"


class CoreSilent(Exception):
    """The engine's core does not answer."""


class Engine:
    def __init__(self, app: App) -> None:
        self._server, self._weights = Server(app), own_weights()
        _end_if_changed(self._weights)
        note_first_request()
        server = self._server
        self._has_our_connector = server.connector is Connector.KV_PUSH
        self._watcher = Watcher(app, server.connector, server.logs_requests) if is_qualified() else None
        self._heard_at, self.open_requests = time.monotonic(), OpenRequests()
        takes_adapters = server.has_lora and is_qualified() and contract.ADAPTERS_FILE_VARIABLE in os.environ
        self.adapters = Adapters(Lora(app, asked_version.get)) if takes_adapters else None
        if self._has_our_connector and contract.GROUP_PROBLEM_VARIABLE not in os.environ:  # or a supervisor does
            compiling.watch(compiling.a_child_compiles)

    @property
    def is_draining(self) -> bool:
        return self._watcher is not None and self._watcher.frontend.is_draining

    async def command(self, command: Command) -> CoreStatus:
        if not self._has_our_connector:
            return CoreStatus()  # a stock connector takes no commands
        if status := await command_core(*contract.side_channel(self._server.data_rank), command):
            self._heard_at = time.monotonic()
            return status
        # An engine of one rank runs it in the core's process, so a compile that holds Python's lock silences the core.
        is_excused = compiling.is_compiling() and time.monotonic() - self._heard_at < compiling.LONGEST_COMPILE_SECONDS
        if is_excused and isinstance(command, GetStatus):
            return CoreStatus(progress=Progress.QUEUED)
        raise CoreSilent("the engine's core does not answer")

    async def lasting_problem(self) -> str | None:
        """Returns a problem that only a restart will cure. vLLM's own /health passes on an engine that cannot work."""
        problems = _problems(await self.command(GetStatus()))
        return next((problem for problem, seconds in problems.items() if seconds > PROBLEM_GRACE_SECONDS), None)

    async def progress(self, handoff: str) -> Progress:
        if self._watcher and self._watcher.is_preparing(handoff):
            return Progress.QUEUED
        if self._has_our_connector:
            return (await self.command(GetStatus(handoff))).progress
        progress = self._server.progress_of(handoff)
        is_in_line = self._server.role is Role.PREFILL and self._watcher and self._watcher.is_working()
        return Progress.QUEUED if progress is Progress.WAITING and is_in_line else progress

    def receipt(self, request_id: str) -> Receipt | None:
        return self._watcher.receipt(request_id) if self._watcher else None

    async def identity(self, with_load: bool = False, cache_version: int | None = None) -> Identity:
        status = await self.command(GetStatus(None, with_load, cache_version))
        server, problems = self._server, _problems(status)
        (host, port), key = contract.side_channel(server.data_rank), engines_key()
        stoppage = DRAINING if self.is_draining else _group_problem()
        return Identity(
            engine_id=server.engine_id,
            role=server.role,
            connector=server.connector,
            side_channel_host=host,
            side_channel_port=port,
            tensor_parallel_size=server.ranks,
            pairing_key=os.environ.get(contract.PAIRING_KEY_VARIABLE, ""),
            kv_cache_tokens=server.kv_cache_tokens,
            max_requests=server.max_requests,
            topology=_topology(),
            problem=next(iter(problems), stoppage),
            backend=server.backend,
            fabric_provider=os.environ.get("FI_PROVIDER") if server.backend == "LIBFABRIC" else None,
            layout=server.layout,
            is_draining=self.is_draining,
            is_hung=HUNG in problems,
            keeps_journals=self._has_our_connector,
            stores_responses=server.stores_responses,
            pipeline_parallel_size=server.stages,
            group=EngineName(os.environ.get(contract.GROUP_NAME_VARIABLE, "")) or None,
            protocol_version=PROTOCOL_VERSION if self._has_our_connector else None,
            load=status.load,
            can_stand_in=self._has_our_connector and contract.can_stand_in(server.role),
            http=server.http_options,
            serves_alone=bool(problems) and HUNG not in problems and not stoppage,
            key_fingerprint=key.fingerprint if key else "",
            has_sliding_window=server.has_sliding_window,
            weights=self._weights.fingerprint,
            commit=self._weights.commit,
            cache=status.cache,
            moves_prefixes=status.moves_prefixes,
            has_tier=status.has_tier,
            answer_flags=server.answer_flags,
            adapters=self.adapters.report() if self.adapters else (),
        )


def _end_if_changed(weights: Weights) -> None:
    """Ends the engine before its first request, if its fingerprint may not be that of what it has loaded."""
    if source := weights.changed_source():
        leave_termination_message(message := f"WeightsError: the files at {source} changed while they were loading")
        print(f"kvpush: {message}", flush=True)
        os._exit(1)


def _problems(status: CoreStatus) -> dict[str, float]:
    """Returns what keeps the engine from working, with how many seconds each problem has lasted."""
    durations = {HUNG: status.hung_seconds, STARVED: status.starved_seconds, STUCK: status.stuck_seconds}
    return {problem: seconds for problem, seconds in durations.items() if seconds is not None}


def _group_problem() -> str | None:
    """Returns the supervisor's word on the rest of the engine, without which this endpoint cannot take a step."""
    file = os.environ.get(contract.GROUP_PROBLEM_VARIABLE)
    return (Path(file).read_text() or None) if file else None


def _topology() -> Topology:
    """Reads the topology anew each time, since the operator can supply it only after the pod has a node."""
    try:
        return msgspec.json.decode(Path(os.environ[contract.TOPOLOGY_FILE_VARIABLE]).read_bytes(), type=Topology)
    except (KeyError, OSError, msgspec.DecodeError):
        return Topology()

"""An ASGI middleware that adds kvpush's routes to vLLM's API server, with any connector."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import generate_latest

from kvpush_connector import contract
from kvpush_connector.contract import Connector, ContainerEnded, Identity, Progress, Topology
from kvpush_connector.control import Command, CoreStatus, GetStatus, Release, command_core
from kvpush_connector.metrics import PUSH_METRICS
from kvpush_connector.vllm_adapter.server import Server

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

PROBLEM_GRACE_SECONDS = 20  # a peer that thaws or is reported gone may cure it without a restart
STARVED = "quarantined KV blocks leave it no room to work; it needs a restart"
STUCK = "a rank is stuck inside NIXL, and can push nothing; it needs a restart"


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class EngineRoutes:
    def __init__(self, app: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        try:
            if path == contract.METRICS_ROUTE:
                return await _send(send, 200, b"text/plain; version=0.0.4", generate_latest(PUSH_METRICS))
            if path.startswith("/kvpush/"):
                return await _respond(send, 200, await _answer(Server(scope["app"]), scope["method"], path, receive))
            if path == "/health":
                await _check_health(Server(scope["app"]))
        except HttpError as error:
            return await _respond(send, error.status, {"error": str(error)})
        return await self.app(scope, receive, send)


async def _answer(server: Server, method: str, path: str, receive: Receive) -> object:
    if (method, path) == ("GET", contract.IDENTITY_ROUTE):
        return _identity(server, next(iter(await _problems(server)), None))
    if method == "GET" and path.startswith(contract.PROGRESS_ROUTE):
        return await _progress(server, path.removeprefix(contract.PROGRESS_ROUTE))
    if method == "POST" and path.startswith(contract.RELEASE_ROUTE):
        return await _command(server, Release(path.removeprefix(contract.RELEASE_ROUTE)))
    if (method, path) == ("POST", contract.GONE_ROUTE):
        try:
            return await _command(server, msgspec.json.decode(await _read_body(receive), type=ContainerEnded))
        except msgspec.DecodeError as error:
            raise HttpError(400, str(error)) from error
    raise HttpError(404, "no such route")


async def _check_health(server: Server) -> None:
    """Fails /health for a problem that has lasted. vLLM's own check passes on an engine that cannot work."""
    for problem, seconds in (await _problems(server)).items():
        if seconds > PROBLEM_GRACE_SECONDS:
            raise HttpError(503, problem)


async def _problems(server: Server) -> dict[str, float]:
    """Returns what keeps the engine from working, with how many seconds each problem has lasted."""
    status = await _command(server, GetStatus())
    durations = {STARVED: status.starved_seconds, STUCK: status.stuck_seconds}
    return {problem: seconds for problem, seconds in durations.items() if seconds is not None}


async def _command(server: Server, command: Command) -> CoreStatus:
    if server.connector is not Connector.KV_PUSH:
        return CoreStatus()  # a stock connector takes no commands
    if status := await command_core(*contract.side_channel(), command):
        return status
    raise HttpError(503, "the engine's core does not answer")


async def _progress(server: Server, handoff: str) -> Progress:
    if server.connector is Connector.KV_PUSH:
        return (await _command(server, GetStatus(handoff))).progress
    return server.progress_of(handoff)


def _identity(server: Server, problem: str | None) -> Identity:
    host, port = contract.side_channel()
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
        problem=problem,
        backend=server.backend,
        fabric_provider=os.environ.get("FI_PROVIDER") if server.backend == "LIBFABRIC" else None,
        layout=server.layout,
    )


def _topology() -> Topology:
    """Reads the topology anew each time, since the operator can supply it only after the pod has a node."""
    try:
        return msgspec.json.decode(Path(os.environ[contract.TOPOLOGY_FILE_VARIABLE]).read_bytes(), type=Topology)
    except (KeyError, OSError, msgspec.DecodeError):
        return Topology()


async def _read_body(receive: Receive) -> bytes:
    body = b""
    while len(body) < 4096:
        part = await receive()
        body += part.get("body", b"")
        if not part.get("more_body"):
            break
    return body


async def _respond(send: Send, status: int, body: object) -> None:
    await _send(send, status, b"application/json", msgspec.json.encode(body))


async def _send(send: Send, status: int, content_type: bytes, body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", content_type)]})
    await send({"type": "http.response.body", "body": body})

"""An ASGI middleware that adds kvpush's routes to vLLM's API server, with any connector."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import generate_latest

from kvpush_connector import contract
from kvpush_connector.contract import Connector, ContainerEnded, Identity, Progress, Role, Topology
from kvpush_connector.control import Ask, Command, Release, Reply, command_core
from kvpush_connector.metrics import PUSH_METRICS

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

CHOKED_GRACE_SECONDS = 20  # a peer that thaws or is reported gone frees the blocks without a restart
CHOKED = "quarantined KV blocks leave it no room to work; it needs a restart"


class Refusal(Exception):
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
                return await _respond(send, 200, await _answer(scope["app"].state, scope["method"], path, receive))
            if path == "/health":
                await _check_health(scope["app"].state)
        except Refusal as refusal:
            return await _respond(send, refusal.status, {"error": str(refusal)})
        return await self.app(scope, receive, send)


async def _answer(state: Any, method: str, path: str, receive: Receive) -> object:
    if (method, path) == ("GET", contract.IDENTITY_ROUTE):
        is_choked = (await _command(state, Ask())).choked_seconds is not None
        return _identity(state.vllm_config, CHOKED if is_choked else None)
    if method == "GET" and path.startswith(contract.PROGRESS_ROUTE):
        return await _progress(state, path.removeprefix(contract.PROGRESS_ROUTE))
    if method == "POST" and path.startswith(contract.RELEASE_ROUTE):
        return await _command(state, Release(path.removeprefix(contract.RELEASE_ROUTE)))
    if (method, path) == ("POST", contract.GONE_ROUTE):
        try:
            return await _command(state, msgspec.json.decode(await _read_body(receive), type=ContainerEnded))
        except msgspec.DecodeError as error:
            raise Refusal(400, str(error)) from error
    raise Refusal(404, "no such route")


async def _check_health(state: Any) -> None:
    """vLLM's own check passes on an engine that is wedged."""
    if ((await _command(state, Ask())).choked_seconds or 0) > CHOKED_GRACE_SECONDS:
        raise Refusal(503, CHOKED)


async def _command(state: Any, command: Command) -> Reply:
    if _connector(state.vllm_config) is not Connector.KV_PUSH:
        return Reply()  # a stock connector takes no commands
    if reply := await command_core(*contract.side_channel(), command):
        return reply
    raise Refusal(503, "the engine's core does not answer")


async def _progress(state: Any, handoff: str) -> Progress:
    if _connector(state.vllm_config) is Connector.KV_PUSH:
        return (await _command(state, Ask(handoff))).progress
    for request_id, request in state.engine_client.output_processor.request_states.items():
        if handoff in request_id:
            return Progress.WAITING if request.is_prefilling else Progress.GENERATING
    return Progress.UNKNOWN


def _connector(vllm_config: Any) -> Connector:
    return Connector(vllm_config.kv_transfer_config.kv_connector.removesuffix("Connector"))


def _identity(vllm_config: Any, problem: str | None) -> Identity:
    transfer, (host, port) = vllm_config.kv_transfer_config, contract.side_channel()
    return Identity(
        engine_id=transfer.engine_id,
        role=Role.of(transfer.kv_role),
        connector=_connector(vllm_config),
        side_channel_host=host,
        side_channel_port=port,
        tensor_parallel_size=vllm_config.parallel_config.tensor_parallel_size,
        pairing_key=os.environ.get(contract.PAIRING_KEY_VARIABLE, ""),
        kv_cache_tokens=getattr(vllm_config.cache_config, "kv_cache_size_tokens", None),
        max_requests=vllm_config.scheduler_config.max_num_seqs,
        topology=_topology(),
        problem=problem,
    )


def _topology() -> Topology:
    """Read on each request: the operator can fill the file only after the pod is bound to a node."""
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

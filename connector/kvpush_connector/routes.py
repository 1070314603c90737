"""An ASGI middleware that adds kvpush's routes to vLLM's API server, with any connector."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec

from kvpush_connector import contract
from kvpush_connector.contract import Connector, Identity, Progress, Role, Topology

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]


class EngineRoutes:
    def __init__(self, app: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"] if scope["type"] == "http" else ""
        if path == contract.IDENTITY_ROUTE:
            await _respond(send, 200, _identity(scope["app"].state.vllm_config))
        elif path.startswith(contract.PROGRESS_ROUTE):
            await _respond(send, 200, _progress(scope["app"].state, path.removeprefix(contract.PROGRESS_ROUTE)))
        else:
            await self.app(scope, receive, send)


async def _respond(send: Send, status: int, body: object) -> None:
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]})
    await send({"type": "http.response.body", "body": msgspec.json.encode(body)})


def _identity(vllm_config: Any) -> Identity:
    transfer = vllm_config.kv_transfer_config
    return Identity(
        engine_id=transfer.engine_id,
        role=Role.PREFILL if transfer.kv_role == Role.PREFILL.kv_role else Role.DECODE,
        connector=Connector(transfer.kv_connector.removesuffix("Connector")),
        side_channel_host=os.environ.get("VLLM_NIXL_SIDE_CHANNEL_HOST", "localhost"),
        side_channel_port=int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", "5600")),
        tensor_parallel_size=vllm_config.parallel_config.tensor_parallel_size,
        pairing_key=os.environ.get(contract.PAIRING_KEY_VARIABLE, ""),
        kv_cache_tokens=getattr(vllm_config.cache_config, "kv_cache_size_tokens", None),
        max_requests=vllm_config.scheduler_config.max_num_seqs,
        topology=_topology(),
    )


def _progress(state: Any, handoff_id: str) -> Progress:
    for request_id, request in state.engine_client.output_processor.request_states.items():
        if handoff_id in request_id:
            return Progress.WAITING if request.is_prefilling else Progress.GENERATING
    return Progress.UNKNOWN


def _topology() -> Topology:
    """Read on each request: the operator can fill the file only after the pod is bound to a node."""
    try:
        return msgspec.json.decode(Path(os.environ[contract.TOPOLOGY_FILE_VARIABLE]).read_bytes(), type=Topology)
    except (KeyError, OSError, msgspec.DecodeError):
        return Topology()

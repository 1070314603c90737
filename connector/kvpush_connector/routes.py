"""An ASGI middleware that guards vLLM's API server and adds kvpush's routes to it, with any connector."""

import msgspec
from prometheus_client import generate_latest

from kvpush_connector import contract
from kvpush_connector.adapter_report import ADAPTER_HEADER
from kvpush_connector.asgi import AsgiApp, Receive, Scope, Send
from kvpush_connector.cache_report import VERSION_HEADER, HandOver
from kvpush_connector.contract import ContainerEnded
from kvpush_connector.control import Command, Release
from kvpush_connector.journal import FAULT_HEADER, Fault
from kvpush_connector.load_report import LOAD_QUERY
from kvpush_connector.metrics import PUSH_METRICS
from kvpush_connector.serving.access import REFUSAL, is_probe, may_enter
from kvpush_connector.serving.adapters import asked_version
from kvpush_connector.serving.engine import CoreSilent, Engine

GENERATING_ROUTES = (  # how their paths end
    *("/completions", "/v1/responses", "/v1/messages", "/invocations", "/completions/batch"),
    *("/v1/decisions", "/v1/systemone", "/generative_scoring"),
)
COMMANDS: dict[str, type[Command]] = {contract.GONE_ROUTE: ContainerEnded, contract.HAND_OVER_ROUTE: HandOver}
MOST_COMMAND_BYTES = 2**16
ADAPTER_NAME = ADAPTER_HEADER.lower().encode()


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class EngineRoutes:
    def __init__(self, app: AsgiApp) -> None:
        self.app = app
        self._engine: Engine | None = None  # vLLM builds its middleware before its engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and not may_enter(scope):
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})
            if not is_probe(scope):
                return await _respond(send, 403, {"error": {"message": REFUSAL, "type": "Forbidden", "code": 403}})
            scope = {**scope, "path": "/health", "raw_path": b"/health", "query_string": b""}
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        engine = self._engine = self._engine or Engine(scope["app"])
        method, path = scope["method"], scope["path"]
        try:
            if path == contract.METRICS_ROUTE:
                return await _send(send, 200, b"text/plain; version=0.0.4", generate_latest(PUSH_METRICS))
            if path.startswith("/kvpush/"):
                return await _respond(send, 200, await _answer(engine, scope, receive))
            if path == "/health" and (problem := await engine.lasting_problem()):
                raise HttpError(503, problem)
        except CoreSilent as error:
            return await _respond(send, 503, {"error": str(error)})
        except HttpError as error:
            return await _respond(send, error.status, {"error": str(error)})
        if engine.is_draining and method == "POST" and path.endswith(GENERATING_ROUTES):
            # vLLM would take the request, and answer it with an empty 200.
            return await _refuse(send, "This engine is shutting down.", Fault.DRAINING)
        if engine.adapters:
            # It is set for every request, since the next on this connection inherits the context.
            asked_version.set(version := dict(scope["headers"]).get(ADAPTER_NAME, b"").decode("latin-1"))
            if version and not engine.adapters.holds(version):
                return await _refuse(send, "This engine does not have that version of the adapter.", Fault.DECLINED)
        return await engine.open_requests.serve(self.app, scope, receive, send)


async def _answer(engine: Engine, scope: Scope, receive: Receive) -> object:
    method, path = scope["method"], scope["path"]
    if (method, path) == ("GET", contract.IDENTITY_ROUTE):
        version = dict(scope["headers"]).get(VERSION_HEADER.lower().encode(), b"")[:18]
        with_load = scope.get("query_string") == LOAD_QUERY.encode()
        return await engine.identity(with_load, int(version) if version.isdigit() else None)
    if method == "GET" and path.startswith(contract.PROGRESS_ROUTE):
        return await engine.progress(path.removeprefix(contract.PROGRESS_ROUTE))
    if (method, path) == ("GET", contract.OPEN_REQUESTS_ROUTE):
        return engine.open_requests.sent_bytes
    if method == "GET" and path.startswith(contract.RECEIPT_ROUTE):
        return engine.receipt(path.removeprefix(contract.RECEIPT_ROUTE))
    if method == "POST" and path.startswith(contract.RELEASE_ROUTE):
        return await engine.command(Release(path.removeprefix(contract.RELEASE_ROUTE)))
    if method == "POST" and path in COMMANDS:
        try:
            return await engine.command(msgspec.json.decode(await _read_body(receive), type=COMMANDS[path]))
        except msgspec.DecodeError as error:
            raise HttpError(400, str(error)) from error
    raise HttpError(404, "no such route")


async def _read_body(receive: Receive) -> bytes:
    body = b""
    while len(body) < MOST_COMMAND_BYTES:
        part = await receive()
        body += part.get("body", b"")
        if not part.get("more_body"):
            break
    return body


async def _refuse(send: Send, why: str, fault: Fault) -> None:
    await _respond(send, 503, {"error": {"message": why, "type": "ServiceUnavailable", "code": 503}}, fault)


async def _respond(send: Send, status: int, body: object, fault: Fault | None = None) -> None:
    await _send(send, status, b"application/json", msgspec.json.encode(body), fault)


async def _send(send: Send, status: int, content_type: bytes, body: bytes, fault: Fault | None = None) -> None:
    headers = [(b"content-type", content_type), *([(FAULT_HEADER.encode(), fault.encode())] if fault else [])]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})

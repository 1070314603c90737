"""Watches the requests that routers send to one API server, and moves them away when a drain is about to time out."""

import asyncio
import time
from collections import OrderedDict
from contextlib import aclosing
from contextvars import ContextVar

from kvpush_connector import journal
from kvpush_connector.asgi import Receive, Scope, Send
from kvpush_connector.contract import Connector
from kvpush_connector.journal import Watch
from kvpush_connector.receipt import CLIENT_ID_HEADER, Receipt
from kvpush_connector.serving.request import WatchedRequest, log
from kvpush_connector.vllm_adapter.frontend import Frontend, Submission
from kvpush_connector.vllm_adapter.server_protocols import App, Outputs

DRAIN_MARGIN_SECONDS = 1  # at the timeout vLLM kills its core, and leaves the open requests with no answer
QUIET_SECONDS = 30  # an engine that has requests and no output for this long is not counted as working
RECEIPTS_KEPT = 4096

_current: ContextVar[WatchedRequest | None] = ContextVar("kvpush_request", default=None)


class Watcher:
    def __init__(self, app: App, connector: Connector, logs_requests: bool) -> None:
        """Call it on the server's event loop."""
        self._keeps_journals = connector is Connector.KV_PUSH  # a stock connector cannot give its core the tokens
        self.frontend, self._logs_requests = Frontend(app, connector is Connector.KV_PUSH), logs_requests
        self._requests: dict[WatchedRequest, bytes] = {}  # each with the id that the router gave it
        self._receipts = OrderedDict[bytes, Receipt]()  # of the latest to end, by that id
        self._loop, self._active_at = asyncio.get_running_loop(), time.monotonic()
        self._handle = self.frontend.hook(self._serve, self._follow, self._submit, self._on_drain)

    def is_preparing(self, request_id: str) -> bool:
        """Whether the server has the request, and has yet to give it to the core. It may be tokenizing it."""
        wanted = request_id.encode()
        return any(each == wanted and not request.core_ids for request, each in self._requests.items())

    def receipt(self, request_id: str) -> Receipt | None:
        """A router asks for it when its client has left early, which may be before this server has noticed."""
        wanted = request_id.encode()
        open_ones = (request.receipt for request, each in self._requests.items() if each == wanted)
        return self._receipts.get(wanted) or next(open_ones, None)

    def is_working(self) -> bool:
        """Guesses from the outputs whether the engine's steps advance. Only our own connector can ask the core."""
        return time.monotonic() - self._active_at < QUIET_SECONDS

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope.get("headers", ()))
        asked = headers.get(journal.WATCH_HEADER.lower().encode())
        if asked is None:
            return await self._handle(scope, receive, send)
        wants_journal = self._keeps_journals and asked == Watch.JOURNAL.encode()
        request = WatchedRequest(self.frontend, send, wants_journal, scope["path"].endswith("/responses"))
        if not self._requests:
            self._active_at = time.monotonic()
        self._requests[request], token = headers.get(b"x-request-id", b""), _current.set(request)
        if self._logs_requests and (client_id := headers.get(CLIENT_ID_HEADER.lower().encode())):
            ids = (each.decode("latin-1") for each in (client_id, self._requests[request]))
            log.info("kvpush: the client's request %r is %r here", *ids)
        try:
            await self._handle(scope, receive, request.send)
        except Exception:
            if not request.is_answered:
                await request.handler_failed()
                raise
            # If this were raised, the server would close a connection that the router may be reusing already.
            log.exception("kvpush: vLLM has answered a request with an error")
        finally:
            self._receipts[self._requests.pop(request)] = request.receipt
            if len(self._receipts) > RECEIPTS_KEPT:
                self._receipts.popitem(last=False)
            _current.reset(token)

    def _follow(self, outputs: Outputs) -> Outputs:
        request = _current.get()
        if request is None:
            return outputs
        return request.follow(outputs if self._keeps_journals else self._note_activity(outputs))

    async def _note_activity(self, outputs: Outputs) -> Outputs:
        async with aclosing(outputs):
            async for output in outputs:
                self._active_at = time.monotonic()
                yield output

    async def _submit(self, submission: Submission) -> None:
        if request := _current.get():
            await request.submit(submission)

    def _on_drain(self, seconds: float) -> None:
        """Runs in another thread."""
        delay = max(0, seconds - DRAIN_MARGIN_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.call_later, delay, self._end_requests)

    def _end_requests(self) -> None:
        """Ends each request with the fault `draining`, so that its router takes it to another engine."""
        self.frontend.abort([core_id for request in self._requests for core_id in request.core_ids])

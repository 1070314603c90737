"""Passes an engine's answer to the client, as bytes. A slow reader holds the engine back, not the router's memory."""

import logging
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from kvpush_router import usage
from kvpush_router.errors import EngineUnreachable, error_json
from kvpush_router.legs import EVENT_END, Reply
from kvpush_router.metrics import Metrics
from kvpush_router.tries import Try

log = logging.getLogger(__name__)


async def relay(request: web.Request, attempt: Try, reply: Reply, metrics: Metrics) -> web.StreamResponse:
    headers = {"Content-Type": reply.content_type, "X-Request-Id": attempt.call.client_id, **attempt.headers}
    if reply.rest is None:
        body = reply.head
        if usage.mentions_cache(body) and (figures := await attempt.prefill_usage()):
            body = usage.correct_json(body, figures)
        return web.Response(status=reply.status, body=body, headers=headers)

    response = web.StreamResponse(status=reply.status, headers=headers)
    try:
        writer = await response.prepare(request)
        assert writer
        await _stream(writer.write, attempt, reply)
    except EngineUnreachable as error:
        log.warning("stream broken", extra={"request_id": attempt.call.client_id, "error": str(error)})
        metrics.broken_streams.inc()
        name = b"event: error\n" if attempt.call.body.endpoint.named_events else b""
        data = error_json(502, "The engine was lost in the middle of the answer.")
        await response.write(name + b"data: " + data + EVENT_END)
    return response


async def _stream(write: Callable[[bytes], Awaitable[None]], attempt: Try, reply: Reply) -> None:
    """Sends whole events only, so that an error event can follow at any point."""
    assert reply.rest
    read, events, held = reply.rest.content.readany, reply.head, b""
    async with attempt.legs.fleet.talking_to(attempt.engine) as contact:
        while events:
            contact.heard_at = time.monotonic()
            if held or not events.endswith(EVENT_END):
                whole, end, held = (held + events).rpartition(EVENT_END)
                events = whole + end
            if usage.HINT in events and usage.mentions_cache(events) and (figures := await attempt.prefill_usage()):
                events = usage.correct_events(events, figures)
            try:
                await write(events)
            except ConnectionError:
                return  # the client left, which is no fault of the engine
            events = await read()
    if held:
        await write(held)

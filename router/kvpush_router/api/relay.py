"""Passes an engine's answer to the client, as bytes. Only an answer or event with cache figures in it is parsed.

Nothing is buffered, so a slow reader slows its engine's stream and costs the router no memory.
"""

import logging

import msgspec
from aiohttp import web

from kvpush_router.api.codecs.base import Codec, Json
from kvpush_router.api.errors import error_json
from kvpush_router.api.request import ApiRequest
from kvpush_router.execution.attempt import Attempt
from kvpush_router.execution.generation import Generation
from kvpush_router.execution.sse import EVENT_END, Event
from kvpush_router.fleet.monitor import EndpointUnreachable
from kvpush_router.metrics import Metrics

log = logging.getLogger(__name__)


def served_headers(attempt: Attempt) -> dict[str, str]:
    """Returns the headers that tell a client how its request was served."""
    if reason := attempt.unsplit_reason:
        how = {"X-KVPush-Served": f"{'fallback' if reason.is_fallback else 'local'}; reason={reason}"}
    else:
        assert attempt.prefill
        how = {"X-KVPush-Served": "split", "X-KVPush-Prefill": attempt.prefill.engine}
    return how | {"X-KVPush-Engine": attempt.endpoint.engine}


async def relay(http: web.Request, request: ApiRequest, generation: Generation, metrics: Metrics) -> web.StreamResponse:
    attempt, response, codec = generation.attempt, generation.response, request.codec
    headers = {"Content-Type": response.content_type, "X-Request-Id": request.client_id, **served_headers(attempt)}
    cache_field = codec.cache_field
    if response.stream is None:
        body = response.head
        if cache_field in body and (usage := await attempt.prefill_usage()):
            body = _with_usage(codec, body, usage)
        return web.Response(status=response.status, body=body, headers=headers)

    stream = web.StreamResponse(status=response.status, headers=headers)
    writer = await stream.prepare(http)
    assert writer

    async def write(events: bytes) -> None:
        if cache_field in events and (usage := await attempt.prefill_usage()):
            events = _events_with_usage(codec, events, usage)
        await writer.write(events)

    try:
        await generation.stream_to(write)
    except EndpointUnreachable as error:
        log.warning("stream broken", extra={"request_id": request.client_id, "error": str(error)})
        metrics.broken_streams.inc()
        data = error_json(502, "The engine was lost in the middle of the answer.")
        await stream.write(Event(codec.error_event_name, data).encode())
    return stream


def _with_usage(codec: Codec, data: bytes, prefill_usage: Json) -> bytes:
    try:
        answer = msgspec.json.decode(data, type=Json)
    except msgspec.DecodeError:
        return data
    codec.correct_usage(answer, prefill_usage)
    return msgspec.json.encode(answer)


def _events_with_usage(codec: Codec, events: bytes, prefill_usage: Json) -> bytes:
    def correct(event: bytes) -> bytes:
        before, marker, data = event.partition(b"data: ")
        return before + marker + _with_usage(codec, data, prefill_usage) if codec.cache_field in data else event

    return EVENT_END.join(map(correct, events.split(EVENT_END)))

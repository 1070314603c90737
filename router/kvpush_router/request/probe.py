"""Sends a probe: synthetic requests that take the same path through a pair as users' requests do."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable

import msgspec

from kvpush_common import router_contract
from kvpush_router.codecs.api_request import ApiRequest
from kvpush_router.codecs.routes import COMPLETIONS
from kvpush_router.fleet.pairs import Pair
from kvpush_router.fleet.probe_schedule import probe_sizes
from kvpush_router.request.attempt import Context
from kvpush_router.request.handoff import Handoff
from kvpush_router.request.http_exchange import ConnectionFailed
from kvpush_router.request.strategies import STRATEGIES
from kvpush_router.scheduling.blame import reason_for
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import EndpointFailed, HandedOff, HandoffFailed
from kvpush_router.scheduling.placement import Reason, Split

log = logging.getLogger(__name__)


async def send_probe(context: Context, pair: Pair, on_room: Callable[[], None]) -> bool:
    """Sends its requests in turn, and returns false if a handoff fails.

    An error that is the request's own counts as a pass. An engine that rejects the request itself cannot be
    probed, which is no reason to keep users away from it.
    """
    placement = Split(pair)
    for request in map(_probe_request, probe_sizes(pair)):
        reservation = Reservation(placement, request.facts.tokens, on_room)
        handoff = STRATEGIES[pair.decode.connector](context, request, placement, reservation, None)
        try:
            match await handoff.run():
                case HandoffFailed(Reason.UNSPLITTABLE):
                    pass
                case HandoffFailed() | EndpointFailed() as failure:
                    reason = reason_for(failure, pair)
                    context.metrics.count_probe(pair, reason)
                    about = {"prefill": pair.prefill.name, "engine": pair.decode.name, "reason": reason}
                    log.warning("probe failed", extra=about)
                    return False
                case HandedOff(is_timed):
                    context.metrics.count_probe(pair, router_contract.OK)
                    pair.health.record_push(request.facts.tokens, is_timed, time.monotonic())
            await _let_legs_end(handoff, context.settings.handoff_seconds)
        finally:
            handoff.close()
    return True


def _probe_request(tokens: int) -> ApiRequest:
    """Returns a request for one token. Its prompt is random ids, which every vocabulary has and no cache holds."""
    prompt = random.choices(range(100, 1000), k=tokens)
    return ApiRequest.of(COMPLETIONS, msgspec.json.encode({"prompt": prompt, "max_tokens": 1, "stream": True}))


async def _let_legs_end(handoff: Handoff, most_seconds: float) -> None:
    """Waits for both legs to end by themselves, so that neither engine counts an abort."""
    if handoff.response and handoff.response.rest and handoff.legs.prefill:
        with contextlib.suppress(ConnectionFailed, TimeoutError):
            async with asyncio.timeout(most_seconds):
                while await handoff.response.rest.read():
                    pass
        await asyncio.wait([handoff.legs.prefill], timeout=most_seconds)

"""Sends a probe: synthetic requests that take the same path through a pair as users' requests do."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from kvpush_common import router_contract
from kvpush_router.execution.attempt import Context
from kvpush_router.execution.handoff import Handoff
from kvpush_router.execution.request import Request
from kvpush_router.execution.strategies import STRATEGIES
from kvpush_router.fleet.liveness import ConnectionFailed
from kvpush_router.fleet.pairs import Pair
from kvpush_router.scheduling.blame import reason_for
from kvpush_router.scheduling.load import Reservation
from kvpush_router.scheduling.outcome import EndpointFailed, HandedOff, HandoffFailed
from kvpush_router.scheduling.placement import Split

log = logging.getLogger(__name__)


async def send_probe(context: Context, pair: Pair, requests: Iterable[Request], on_room: Callable[[], None]) -> bool:
    """Sends the requests in turn, and returns false if a handoff fails.

    An error that is the request's own counts as a pass. An engine that rejects the request itself cannot be
    probed, which is no reason to keep users away from it.
    """
    placement = Split(pair)
    for request in requests:
        reservation = Reservation(placement, request.facts.tokens, on_room)
        handoff = STRATEGIES[pair.decode.connector](context, request, placement, reservation, None)
        try:
            match await handoff.run():
                case HandoffFailed() | EndpointFailed() as failure:
                    reason = reason_for(failure)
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


async def _let_legs_end(handoff: Handoff, most_seconds: float) -> None:
    """Waits for both legs to end by themselves, so that neither engine counts an abort."""
    if handoff.response and handoff.response.rest and handoff.legs.prefill:
        with contextlib.suppress(ConnectionFailed, TimeoutError):
            async with asyncio.timeout(most_seconds):
                while await handoff.response.rest.read():
                    pass
        await asyncio.wait([handoff.legs.prefill], timeout=most_seconds)

"""Gets a request its first placement, after a wait in the queue if there is no room."""

import asyncio
import contextlib
import time

from kvpush_router.errors import NoRoom, NotAwake, QueueFull
from kvpush_router.fleet.monitor import Fleet
from kvpush_router.scheduling.placement import Busy, Late, Placement
from kvpush_router.scheduling.request import RequestState
from kvpush_router.scheduling.scheduler import Scheduler


async def admit(request: RequestState, size: int, scheduler: Scheduler, fleet: Fleet, most_seconds: float) -> Placement:
    """`size` is that of the request's body. Raises a Refusal."""

    def place() -> Placement:
        snapshot = fleet.snapshot(now := time.monotonic())
        placement = scheduler.schedule(request, snapshot, now)
        scheduler.charge(request, snapshot)
        return placement

    if not scheduler.must_queue(request):
        with contextlib.suppress(Busy):
            return place()
    queue, woken = scheduler.queue, asyncio.Event()
    queue.join(waiter := scheduler.waiter_for(request, size, woken.set))
    try:
        async with asyncio.timeout(most_seconds):
            while await woken.wait() and not waiter.is_shed:
                woken.clear()
                try:
                    if queue.is_turn_of(waiter.tenant):  # which may have changed since it was woken
                        return place()
                except Late:
                    queue.note_late(waiter)
                except Busy:
                    pass
        raise QueueFull
    except TimeoutError:
        raise (NotAwake if fleet.snapshot(time.monotonic()).is_asleep else NoRoom)(most_seconds) from None
    finally:
        queue.leave(waiter)

"""A simulated request's wait in a real scheduler's queue."""

from collections.abc import Callable
from functools import partial

from kvpush_capacity.simulator.events import Events
from kvpush_router.errors import Refusal
from kvpush_router.fleet.snapshot import SnapshotCache
from kvpush_router.scheduling.handle import RequestHandle
from kvpush_router.scheduling.placement import Placement
from kvpush_router.scheduling.request import RequestFacts
from kvpush_router.scheduling.scheduler import Scheduler


def submit(
    facts: RequestFacts,
    scheduler: Scheduler,
    snapshots: SnapshotCache,
    events: Events,
    on_decided: Callable[[RequestHandle, Placement | Refusal], None],
) -> None:
    """Asks at once, again whenever the request is woken, and last at its deadline. `on_decided` is called once."""
    is_waiting = True

    def ask() -> None:
        nonlocal is_waiting
        if not is_waiting:
            return
        try:
            decision: Placement | Refusal | None = handle.next(snapshots.at(events.now), events.now)
        except Refusal as refusal:
            decision = refusal
        if decision is not None:
            is_waiting = False
            on_decided(handle, decision)

    handle = scheduler.submit(facts, snapshots.at(events.now), events.now, partial(events.after, 0, ask))
    ask()
    if is_waiting:
        events.at(handle.waits_until, ask)

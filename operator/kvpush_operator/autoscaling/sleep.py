"""Decides when an idle model stops its engines, and when it starts them again."""

import math
from collections.abc import Collection

from kvpush_common.router_contract import Demand
from kvpush_operator.api.status import Wakefulness

LONGEST_START_SECONDS = 1800  # engines that take longer are not kept for clients that have all left


class Sleep:
    """Its clocks are in memory. A new leader starts them again, which can only put off sleep."""

    def __init__(self, now: float) -> None:
        self._asked_at = -math.inf  # when a router last had a request
        self._looked_at = self._starting_at = self._begun_at = now
        self._has_served = False

    def next_state(
        self, state: Wakefulness, routers: Collection[Demand | None], is_serving: bool, idle_seconds: int, now: float
    ) -> Wakefulness:
        """`is_serving` says that each role which should have engines has one that serves."""
        times = (now - each.idle_seconds for each in routers if each and each.idle_seconds is not None)
        self._asked_at = max([self._asked_at, *times])
        last_look, self._looked_at = self._looked_at, now
        if state is Wakefulness.ASLEEP:
            self._has_served, self._starting_at, self._begun_at = False, now, now
            return Wakefulness.WAKING if self._asked_at > min(last_look, now - idle_seconds) else state
        # Idle time counts only once the engines serve. A client that gave up during their start may come back.
        if not self._has_served:
            self._has_served, self._starting_at = is_serving, min(now, self._begun_at + LONGEST_START_SECONDS)
        if state is Wakefulness.WAKING and is_serving:
            return Wakefulness.AWAKE
        all_have_answered = bool(routers) and all(routers)  # one that has not may have requests
        is_idle = now - max(self._asked_at, self._starting_at) >= idle_seconds
        return Wakefulness.ASLEEP if all_have_answered and is_idle else state

"""Decides when an idle model stops its engines, and when it starts them again."""

import math
from collections.abc import Collection

from kvpush_common.router_contract import Demand
from kvpush_operator.api.status import Wakefulness


class Sleep:
    """Its clocks are in memory. A new leader starts them again, which can only put off sleep."""

    def __init__(self, now: float) -> None:
        self._asked_at = -math.inf  # when a router last had a request
        self._looked_at = self._unsettled_at = now

    def next_state(
        self,
        state: Wakefulness,
        routers: Collection[Demand | None],
        is_up: bool,
        is_rolling: bool,
        idle_seconds: int,
        now: float,
    ) -> Wakefulness:
        times = (now - each.idle_seconds for each in routers if each and each.idle_seconds is not None)
        self._asked_at = max([self._asked_at, *times])
        last_look, self._looked_at = self._looked_at, now
        # Idle time counts only while the engines are up: a client that gave up during their start may come back, and
        # sleep would hide a model that cannot start. In a rollout, it would delete the revision that is known to work.
        if state is not Wakefulness.AWAKE or is_rolling or not is_up:
            self._unsettled_at = now
        if state is Wakefulness.ASLEEP:
            return Wakefulness.WAKING if self._asked_at > min(last_look, now - idle_seconds) else state
        if state is Wakefulness.WAKING:
            return Wakefulness.AWAKE if is_up else state
        all_have_answered = bool(routers) and all(routers)  # one that has not may have requests
        is_idle = now - max(self._asked_at, self._unsettled_at) >= idle_seconds
        return Wakefulness.ASLEEP if all_have_answered and is_idle else state

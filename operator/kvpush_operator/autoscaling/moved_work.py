"""Sums up, once a minute, how the routers have placed requests to meet the objectives."""

from collections import Counter
from collections.abc import Mapping

from kvpush_common.router_contract import Demand
from kvpush_operator.api.status import MovedWorkStatus

PERIOD_SECONDS = 60  # so that a busy resource's status is not written all the time
PARTS = {
    "to_decode_percent": "whole_on_decode",
    "to_prefill_percent": "whole_on_prefill",
    "stand_in_percent": "on_stand_ins",
    "late_percent": "late_requests",
}


class MovedWork:
    def __init__(self, now: float) -> None:
        self._routers: dict[str, Demand] = {}
        self._counts, self._since = Counter[str](), now

    def update(self, routers: Mapping[str, Demand | None], now: float) -> MovedWorkStatus | None:
        """Returns the figures at the end of each period, and None in between."""
        answers = {uid: demand for uid, demand in routers.items() if demand}
        for uid in answers.keys() & self._routers.keys():
            for name in ("placed_requests", *PARTS.values()):  # a restarted container counts from 0 again
                self._counts[name] += max(0, getattr(answers[uid], name) - getattr(self._routers[uid], name))
        self._routers = answers
        if now - self._since < PERIOD_SECONDS:
            return None
        counts, self._counts, self._since = self._counts, Counter(), now
        placed = max(1, counts["placed_requests"])
        return MovedWorkStatus(**{field: min(100, round(100 * counts[name] / placed)) for field, name in PARTS.items()})

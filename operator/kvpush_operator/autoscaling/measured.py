"""Sums up, for the status, how the last minute's requests were placed and ended, and how each engine is doing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from kvpush_common.router_contract import Demand
from kvpush_connector.contract import Identity
from kvpush_connector.step_time import StepTimeModel
from kvpush_operator.api.status import EngineStatus, MeasuredStatus, MovedWorkStatus

PERIOD_SECONDS = 60  # so that a busy resource's status is not written all the time
PLACEMENTS = {
    "to_decode_percent": "whole_on_decode",
    "to_prefill_percent": "whole_on_prefill",
    "stand_in_percent": "on_stand_ins",
}
RESULTS = {f"{result}_percent": f"{result}_requests" for result in ("good", "late", "shed", "failed")}
CACHE_USES = {
    "reused_percent": "reused_tokens",
    "moved_percent": "moved_prefix_tokens",
    "recomputed_percent": "recomputed_tokens",
}


class LastMinute:
    def __init__(self, now: float) -> None:
        self._routers: dict[str, tuple[Demand, float]] = {}  # by pod uid, with when each was read
        self._counts, self._since = Counter[str](), now

    def update(self, routers: Mapping[str, Demand | None], now: float) -> tuple[MeasuredStatus, MovedWorkStatus] | None:
        """Returns the figures at the end of each period, and None in between."""
        answers = {uid: (demand, now) for uid, demand in routers.items() if demand}
        for uid in answers.keys() & self._routers.keys():
            for name in ("placed_requests", *PLACEMENTS.values(), *RESULTS.values(), *CACHE_USES.values()):
                # A restarted container counts from 0 again.
                self._counts[name] += max(0, getattr(answers[uid][0], name) - getattr(self._routers[uid][0], name))
        # A router that misses a reading is usually an overloaded one, whose requests must still count.
        self._routers = {uid: last for uid, last in self._routers.items() if now - last[1] < PERIOD_SECONDS} | answers
        if now - self._since < PERIOD_SECONDS:
            return None
        counts, self._counts, self._since = self._counts, Counter(), now
        ended = sum(counts[name] for name in RESULTS.values())
        results = {field: _percent(counts[name], ended) for field, name in RESULTS.items()}
        moved = {field: _percent(counts[name], counts["placed_requests"]) for field, name in PLACEMENTS.items()}
        sent_before = sum(counts[name] for name in CACHE_USES.values())
        uses = {field: _percent(counts[name], sent_before) for field, name in CACHE_USES.items()}
        measured = MeasuredStatus.model_validate({"requests": ended, **results, **uses})
        return measured, MovedWorkStatus(late_percent=measured.late_percent, **moved)


def engine_status(name: str, endpoints: Sequence[Identity | None]) -> EngineStatus:
    reports = [(each.load, each.kv_cache_tokens or 0) for each in endpoints if each and each.load]
    if not reports:
        return EngineStatus(name=name)
    loads, room = [load for load, _ in reports], sum(tokens for _, tokens in reports)
    # The least step is known once there have been many. The first few include warm-ups, and would look like a fault.
    timed = ((each, each.load) for each in endpoints if each and each.load and each.load.least_step_seconds)
    steps = [StepTimeModel.of(each, load).step_seconds(load.streams) for each, load in timed]
    return EngineStatus(
        name=name,
        step_milliseconds=round(1e3 * min(max(steps), 3600), 1) if steps else None,  # siblings keep the slowest's pace
        streams=min(sum(each.streams for each in loads), 2**31),
        cache_use_percent=_percent(sum(each.held_tokens for each in loads), room) if room > 0 else None,
        cache_hit_percent=_percent(1 - fmean(each.uncached_share for each in loads), 1),
    )


def _percent(part: float, whole: float) -> int:
    return round(100 * min(part, whole) / whole) if whole else 0

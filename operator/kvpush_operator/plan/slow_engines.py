"""Tells an engine that is slow in itself from one that is only busy, and from a slow link."""

from collections.abc import Collection

from kvpush_common.plan import Plan
from kvpush_operator.api.status import EngineStatus, MeasuredStatus
from kvpush_operator.plan.observed import Observed

MUCH_SLOWER = 2.5


def slow_engines(observed: Observed, measured: MeasuredStatus | None) -> dict[str, str]:
    """Describes each engine whose steps are much slower than those of its like that have at least as much to do."""
    kinds: dict[str, object] = {each.name: (each.role, each.shape) for each in observed.serving_engines}
    timed = [each for each in (measured.engines if measured else ()) if each.step_milliseconds and each.name in kinds]
    slow = {}
    for it in timed:
        rivals = [e for e in timed if e is not it and kinds[e.name] == kinds[it.name] and _is_as_busy(e, it)]
        theirs = min((each.step_milliseconds or 0 for each in rivals), default=0)
        if theirs and (its := it.step_milliseconds or 0) > MUCH_SLOWER * theirs:
            slow[it.name] = f"takes {its:.0f} ms for a step, and an engine with as much to do takes {theirs:.0f}"
    return slow


def explains_slow_pairs(engines: Collection[str], observed: Observed, plan: Plan) -> bool:
    """An engine that stalls is late to take its writes, so its links seem slow."""
    theirs = {end.name for each in observed.serving_engines if each.name in engines for end in each.endpoints}
    links = (pair for pair, planned in plan.pairs().items() if planned.slowdown > 1)
    return bool(theirs) and theirs.issuperset(plan.slow_engines) and not any(map(theirs.isdisjoint, links))


def _is_as_busy(other: EngineStatus, engine: EngineStatus) -> bool:
    has_as_much_context = (other.cache_use_percent or 0) >= (engine.cache_use_percent or 0)
    return has_as_much_context and (other.streams or 0) >= (engine.streams or 0)

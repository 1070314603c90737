"""Says when a request should rather wait here, where it can still go anywhere and waiting is fair.

Load reports count every router's requests, so these limits hold over all routers. A tenant that is owed service waits
for none of them, or it would have to race the other routers. It also goes ahead of what waits on an engine.
"""

import math
from operator import attrgetter

from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.scheduling.latency_model import Option
from kvpush_router.scheduling.load import FEW
from kvpush_router.scheduling.load_estimate import LoadEstimate
from kvpush_router.scheduling.placement import Busy, WaitsApart
from kvpush_router.scheduling.score import Choice
from kvpush_router.settings import Settings

DISPATCH_SECONDS = 2  # of prompts that an endpoint may have waiting, without tenants
OBJECTIVE_SHARE = 0.5  # of the first token's objective. The rest is kept for the tenants that are owed service
ROOM_AHEAD_SECONDS = 1.2  # a prompt is computed while room for it is being freed, or that room would stand empty
SPARE_SHARE = 1 / 8  # of a cache. With that much free, it has room for most requests
SPARED_ONE_IN = 8  # of the decode endpoints


class Filters:
    def __init__(self, settings: Settings) -> None:
        self._ttft_seconds, self._long_wait_seconds = settings.ttft_seconds or 0, settings.long_wait_seconds

    def allowed(self, choice: Choice) -> list[Option]:
        """Raises Busy."""
        closed = _spared_from(choice)
        options = [each for each in choice.seen if closed.isdisjoint(each.placement.endpoints)] or choice.seen
        if choice.request.is_owed:
            return options
        try:
            return self._within_dispatch_limit(choice, options)
        except Busy:
            if closed:  # other requests can still go there
                raise WaitsApart from None
            raise

    def check_room(self, choice: Choice, best: Option) -> None:
        """Raises if the best option has no room yet. A worse one could cost a session its cache, so none is taken.

        One whose room is about to come is sent ahead. With tenants it keeps its turn here instead, since a tenant that
        is owed service would find every cache full. One with a longer wait must not hold up others that would fit. Once
        it has waited long it is sent all the same, and its endpoint then admits no other until it fits.
        """
        is_soon = best.room_seconds <= ROOM_AHEAD_SECONDS
        if not best.room_seconds or choice.request.is_owed or (is_soon and not choice.request.facts.tenant):
            return
        if is_soon or not any(_has_spare_room(each.answering.estimate, 0) for each in choice.seen):
            raise Busy
        if choice.now - choice.request.arrived_at < self._long_wait_seconds:
            raise WaitsApart

    def _within_dispatch_limit(self, choice: Choice, options: list[Option]) -> list[Option]:
        """An engine serves in order of arrival, so a request is sent only while some has little left to compute.

        It may then wait longer where its prompt is cached. With tenants the limit is as short as reports allow.
        """
        has_tenants, homes = bool(choice.request.facts.tenant), choice.request.affinity.homes
        limit = self._dispatch_limit(choice)
        if all(each.computing.backlog_seconds > limit for each in options):
            raise Busy
        if not has_tenants:
            return options
        return [it for it in options if it.computing.backlog_seconds <= limit or it.placement.endpoints[0] in homes]

    def _dispatch_limit(self, choice: Choice) -> float:
        if choice.request.facts.tenant:
            return max(OBJECTIVE_SHARE * self._ttft_seconds, choice.seconds_to_next_report)
        return max(self._ttft_seconds, DISPATCH_SECONDS, choice.seconds_to_next_report)


def _spared_from(choice: Choice) -> set[Endpoint]:
    """Returns the endpoints that a tenant's costly request must keep off, so that another's never waits for it to end.

    They are the same for every router. If each left some endpoint free by its load reports, two could fill the last
    ones at the same moment. Many sequences also look small when they come, and then fill a cache for minutes.
    """
    facts, tokens = choice.request.facts, choice.model.tokens
    if not (facts.tenant and choice.seen):
        return set()
    cache_tokens = choice.seen[0].answering.estimate.cache_tokens
    answer_tokens = facts.sequences * (facts.most_answer_tokens or math.inf)
    has_many = facts.sequences > FEW and answer_tokens > SPARE_SHARE * cache_tokens
    if not has_many and tokens <= 2 * SPARE_SHARE * cache_tokens:
        return set()
    spared = sorted(choice.snapshot.for_unsplit.endpoints, key=attrgetter("name"))[::-SPARED_ONE_IN]
    estimates = {each: choice.model.estimates.of_streams(each) for each in spared}
    return {each for each, it in estimates.items() if has_many or (it and not _has_spare_room(it, tokens))}


def _has_spare_room(estimate: LoadEstimate, more_tokens: float) -> bool:
    is_nearly_full = estimate.held_tokens + more_tokens > (1 - SPARE_SHARE) * estimate.cache_tokens
    return estimate.streams < estimate.slots and not is_nearly_full

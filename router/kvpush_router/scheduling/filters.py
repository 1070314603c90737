"""Rules out the options that a request should rather wait for here, where it can still be moved and waiting is fair.

Load reports count every router's requests, so these limits hold over all routers. A tenant that is owed service does
not wait for its moment, or it would have to race the other routers. It also goes ahead of what waits on an engine.
"""

from kvpush_router.scheduling.latency_model import Option
from kvpush_router.scheduling.score import Choice
from kvpush_router.settings import Settings

OBJECTIVE_SHARE = 0.5  # of the first token's objective. The rest is kept for the tenants that are owed service
ROOM_AHEAD_SECONDS = 1.2  # a prompt is computed while room for it is being freed, or that room would stand empty


class Filters:
    def __init__(self, settings: Settings) -> None:
        self._has_objectives, self._ttft_seconds = settings.has_objectives, settings.ttft_seconds or 0

    def allow(self, choice: Choice, option: Option) -> bool:
        return self._gets_room_soon(choice, option) and self._is_within_dispatch_limit(choice, option)

    def _gets_room_soon(self, choice: Choice, option: Option) -> bool:
        """With objectives no wait for room is planned. The usual placement stays, for a request that is overdue."""
        if self._has_objectives:
            return not option.room_seconds or option.placement is choice.usual
        return choice.request.is_owed or option.room_seconds <= ROOM_AHEAD_SECONDS

    def _is_within_dispatch_limit(self, choice: Choice, option: Option) -> bool:
        """An engine serves in order of arrival. So a tenant's prompt goes only where little is left to compute."""
        if not choice.request.facts.tenant or choice.request.is_owed:
            return True
        return option.backlog_seconds <= max(OBJECTIVE_SHARE * self._ttft_seconds, choice.seconds_to_next_report)

"""One address that the router polls, and when its next poll is due."""

import math
from dataclasses import dataclass

from kvpush_common.router_contract import Contact
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Liveness

POLL_SECONDS = 1.0
RETRY_SECONDS = 0.25
POLLS_PER_SECOND = 32  # of all the members that no request is waiting on, so a large fleet costs no more than this


@dataclass(eq=False)
class Member:
    """Its times are by the responsive clock."""

    url: str
    liveness: Liveness
    endpoint: Endpoint | None = None  # none until it has answered
    is_polling: bool = False
    polled_at: float = -math.inf  # when its last poll ended
    has_answered: bool = False  # its last poll
    is_headless: bool = False  # its pod only lends ranks to another's endpoint, which answers for their health
    stagger: float = 1.0  # shortens its first pause, so that members which joined together are not polled together

    @property
    def contact(self) -> Contact:
        if not self.has_answered:
            return Contact.SILENT
        return Contact.SERVING if self.is_headless or (self.endpoint and self.endpoint.usable) else Contact.UNWELL

    def is_due(self, members: int, now: float) -> bool:
        """A member that keeps requests waiting is polled each second. The others share `POLLS_PER_SECOND`."""
        if self.is_polling:
            return False
        pause = POLL_SECONDS if self.has_answered else RETRY_SECONDS
        if self.liveness.waits and (not self.has_answered or now - self.liveness.heard_at >= pause):
            return now - self.polled_at >= pause
        return now - self.polled_at >= max(pause, self.stagger * members / POLLS_PER_SECOND)

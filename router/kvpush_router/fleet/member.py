"""One address that the router polls, and when its next poll is due."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvpush_common.router_contract import Contact
from kvpush_router.fleet.endpoint import Endpoint
from kvpush_router.fleet.liveness import Liveness

POLL_SECONDS = 1.0
RETRY_SECONDS = 0.25
LENDING_SECONDS = 120
POLLS_PER_SECOND = 32  # of all the members that no request is waiting on, so a large fleet costs no more than this
LOAD_POLL_SECONDS, LOAD_POLLS_PER_SECOND = 0.25, 128  # the same, for members that report their load


def load_poll_seconds(members: int) -> float:
    return max(LOAD_POLL_SECONDS, members / LOAD_POLLS_PER_SECOND)


@dataclass(eq=False)
class Member:
    """Its times are by the responsive clock."""

    url: str
    liveness: Liveness
    credentials: Mapping[str, str] = field(default_factory=dict, repr=False)
    endpoint: Endpoint | None = None  # none until it has answered
    is_polling: bool = False
    polled_at: float = -math.inf  # when its last poll ended
    has_answered: bool = False  # its last poll
    last_error: type[Exception] | None = None  # so that a run of polls which fail alike is logged once
    is_headless: bool = False  # its pod only lends ranks to another's endpoint, which answers for their health
    cache_version: int = 0  # of its endpoint's last cache report
    unlisted_at: float | None = None
    stagger: float = 1.0  # shortens its first pause, so that members which joined together are not polled together

    @property
    def contact(self) -> Contact:
        if not self.has_answered:
            return Contact.SILENT
        return Contact.SERVING if self.is_headless or (self.endpoint and self.endpoint.usable) else Contact.UNWELL

    def is_needed(self, now: float) -> bool:
        """One that is no longer listed stays while it has requests, or may still hand its sessions over."""
        if self.unlisted_at is None:
            return True
        may_lend = self.endpoint and self.endpoint.lends and now < self.unlisted_at + LENDING_SECONDS
        return bool(may_lend or (self.endpoint and self.endpoint.requests))

    def is_due(self, members: int, now: float) -> bool:
        """A member that keeps requests waiting is polled each second. The others share `POLLS_PER_SECOND`.

        One that reports its load is polled more often.
        """
        if self.is_polling:
            return False
        reports_load = self.has_answered and self.endpoint and self.endpoint.identity and self.endpoint.identity.load
        if reports_load and now - self.polled_at >= self.stagger * load_poll_seconds(members):
            return True
        pause = POLL_SECONDS if self.has_answered else RETRY_SECONDS
        is_in_use = self.endpoint and self.endpoint.requests
        if is_in_use and (not self.has_answered or now - self.liveness.heard_at >= pause):
            return now - self.polled_at >= pause
        return now - self.polled_at >= max(pause, self.stagger * members / POLLS_PER_SECOND)

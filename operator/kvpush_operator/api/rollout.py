"""The spec's `rollout`, and what the status says of revisions. Each docstring is what `kubectl explain` shows."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from kvpush_connector.contract import Role
from kvpush_operator.api.base import Bool, Int, Part

CountOrPercent = Annotated[Int, Field(ge=0)] | Annotated[str, Field(max_length=4, pattern=r"^(100|[1-9]?[0-9])%$")]


class Check(StrEnum):
    PREFLIGHT = "Preflight"
    ANSWERS = "Answers"
    HANDOFF = "Handoff"
    CANARY = "Canary"
    CRASHES = "Crashes"


class Canary(Part):
    percent: Annotated[Int, Field(ge=1, le=99)] = 10
    """The share of new sessions that the new revision gets. It has that share of the engines, rounded up."""
    seconds: Annotated[Int, Field(ge=1, le=604_800)] = 600
    """The least time for which it is compared. It goes on until there have been enough requests to tell."""


class Rollout(Part):
    max_surge: CountOrPercent = 0
    """Engines above the desired count during a rollout, for each role: a number, or a percentage rounded up."""
    max_unavailable: CountOrPercent = 1
    """Engines that a rollout may take out of service, for each role: a number, or a percentage rounded down."""
    canary: Canary | None = None
    """Compares a new revision with the old on users' requests, by errors, crashes, TTFT and TPOT."""
    paused: Bool = False
    """No further engine is replaced, and a canary keeps its share. A revision that fails is still taken back."""
    skip_checks: Annotated[list[Literal["Preflight", "Answers", "Handoff", "Crashes"]], Field(max_length=4)] = []
    """Checks that a new revision need not pass. Name one that refuses a revision which you know to be good."""


class Failure(Part):
    check: Check
    """The check that it failed."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause and the next step, for people."""
    edit: str
    """A hash of the spec at that time, less its counts. Once that changes, it is tried again."""


class Revision(Part):
    number: int
    """Rises with each revision, and with each new try."""
    prefill: str
    """The hash in the names of its prefill pods."""
    decode: str
    """The same for decode."""
    spec: str
    """The parts of the spec that shape its engines, as JSON."""
    created_at: str | None = None
    """When the operator first saw it."""
    passed: list[Check] = []
    """The checks that it has passed, or was not held to."""
    canary_since: str | None = None
    """When it first had all of its canary's share."""
    is_good: bool = False
    """It has passed every check, and has served. A later revision that fails goes back to it."""
    is_complete: bool = False
    """It has replaced all older engines."""
    failure: Failure | None = None
    """Set if it has failed a check."""

    def of(self, role: Role) -> str:
        return self.prefill if role is Role.PREFILL else self.decode


class RolloutState(StrEnum):
    CHECKING = "Checking"
    PAUSED = "Paused"
    REPLACING = "Replacing"
    COMPLETE = "Complete"
    HELD_BACK = "HeldBack"


class RolloutStatus(Part):
    revision: int
    """The number of the revision that the spec asks for."""
    state: RolloutState
    """Checking, Paused, Replacing, Complete or HeldBack."""
    check: Check | None = None
    """The check that it has yet to pass, or has failed."""
    message: str
    """The same, for people."""

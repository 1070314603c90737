"""The resource's status."""

from typing import Literal

from kvpush_operator.api.base import Part


class Condition(Part):
    type: str
    """Ready, Progressing or Degraded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word for programs."""
    message: str
    """The cause and the next step, for people."""
    observed_generation: int | None = None
    """The generation of the resource that this describes."""
    last_transition_time: str | None = None
    """When the status last changed."""


class RoleStatus(Part):
    desired: int
    """Engines asked for."""
    ready: int
    """Engines that can serve, of any revision."""
    updated: int
    """Engines that can serve, and have the current revision."""
    summary: str
    """Ready over desired, for `kubectl get`."""
    selector: str
    """The label selector of this role's pods."""
    revision: str
    """The revision that the spec asks for."""


class Status(Part):
    observed_generation: int | None = None
    """The generation of the resource that this status describes."""
    conditions: list[Condition] = []
    """Ready: requests are served. Progressing: a change is under way. Degraded: something needs attention."""
    prefill: RoleStatus | None = None
    """The prefill engines."""
    decode: RoleStatus | None = None
    """The decode engines."""
    endpoint: str | None = None
    """The API's address inside the cluster."""
    zone: str | None = None
    """The zone that the engines run in."""
    pairing_key: str | None = None
    """A hash of what prefill and decode must share. Only engines with equal keys are paired."""

    def condition(self, type: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type), None)

    def holds(self, type: str) -> bool:
        return any(condition.type == type and condition.status == "True" for condition in self.conditions)

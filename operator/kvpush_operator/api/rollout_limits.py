"""Turns `rollout.maxSurge` and `rollout.maxUnavailable` into numbers of engines."""

import math

from kvpush_connector.contract import Role
from kvpush_operator.api.spec import Spec

BOTH_ROLES = "engines"  # the name of the disruption budget that the roles share when each has one engine


def resolve_limits(desired: int, max_surge: int | str, max_unavailable: int | str) -> tuple[int, int]:
    """Rounds percentages as a Deployment does. If both limits come to 0, one engine may be unavailable."""
    surge = max_surge if isinstance(max_surge, int) else math.ceil(desired * int(max_surge[:-1]) / 100)
    unavailable = max_unavailable if isinstance(max_unavailable, int) else desired * int(max_unavailable[:-1]) // 100
    return surge, unavailable if surge or unavailable else 1


def may_evict(spec: Spec, role: Role) -> int:
    """A drain may evict `rollout.maxUnavailable` engines at once, and always one. Of several, one always stays."""
    _, unavailable = resolve_limits(spec.desired(role), spec.rollout.max_surge, spec.rollout.max_unavailable)
    return max(1, min(unavailable, spec.desired(role) - 1))

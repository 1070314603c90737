"""Turns `rollout.maxSurge` and `rollout.maxUnavailable` into numbers of engines."""

import math


def resolve_limits(desired: int, max_surge: int | str, max_unavailable: int | str) -> tuple[int, int]:
    """Rounds percentages as a Deployment does. If both limits come to 0, one engine may be unavailable."""
    surge = max_surge if isinstance(max_surge, int) else math.ceil(desired * int(max_surge[:-1]) / 100)
    unavailable = max_unavailable if isinstance(max_unavailable, int) else desired * int(max_unavailable[:-1]) // 100
    return surge, unavailable if surge or unavailable else 1

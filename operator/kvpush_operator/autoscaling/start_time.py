"""Learns how long a resource's engines take to start, from the pods that it has."""

from collections.abc import Iterable
from datetime import datetime
from statistics import median_low

from kvpush_operator.views.pods import Pod

USUAL_START_SECONDS, LONGEST_START_SECONDS = 240, 1800


def start_seconds(pods: Iterable[Pod]) -> float | None:
    """The time from creation to Ready, which includes waiting for a node.

    A pod that has been unready since shows only its latest change, so times that are too long to believe are left out.
    """
    ends = (
        (pod.metadata.creation_timestamp, pod.readiness_changed_at)
        for pod in pods
        if pod.is_ready and not pod.is_router
    )
    times = ((datetime.fromisoformat(ready) - datetime.fromisoformat(made)).total_seconds() for made, ready in ends)
    believable = [seconds for seconds in times if seconds <= LONGEST_START_SECONDS]
    return median_low(believable) if believable else None

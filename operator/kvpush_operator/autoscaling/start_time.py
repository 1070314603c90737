"""Learns how long a resource's engines take to start, from the pods that it has."""

from collections.abc import Sequence
from datetime import datetime
from statistics import median_low

from kvpush_operator.manifests.engines import MODEL_LOAD_SECONDS
from kvpush_operator.views.pods import Pod

USUAL_START_SECONDS = 240
LONGEST_START_SECONDS = MODEL_LOAD_SECONDS + 1800  # all that the startup probe allows, after a node and an image


def start_seconds(pods: Sequence[Pod]) -> float | None:
    """The time from creation to Ready, which includes waiting for a node.

    A pod that has been unready since shows only its latest change. So those that have restarted are left out, and so
    are times that are too long to believe.
    """
    ready = (pod for pod in pods if pod.is_ready and not pod.is_router)
    first_runs = (pod for pod in ready if not any(each.restart_count for each in pod.status.container_statuses))
    times = (_between(pod.metadata.creation_timestamp, pod.readiness_changed_at) for pod in first_runs)
    believable = [seconds for seconds in times if seconds <= LONGEST_START_SECONDS]
    return median_low(believable) if believable else None


def longest_load_seconds(pods: Sequence[Pod], now: str) -> float:
    """For how long an engine has been loading. A start takes at least that, even if earlier ones found a warm cache."""
    return max((_between(since, now) for pod in pods if (since := pod.loading_since)), default=0)


def _between(earlier: str, later: str) -> float:
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()

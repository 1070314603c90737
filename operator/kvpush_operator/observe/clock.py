"""The time, as Kubernetes writes it. Planners are given it, and read no clock."""

from datetime import UTC, datetime


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

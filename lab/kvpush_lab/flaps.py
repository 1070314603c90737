"""Counts how often an autoscaler took back what it had just done."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from kvpush_connector.contract import Role


class Change(NamedTuple):
    at: float
    role: Role
    before: int
    after: int


def count_flaps(changes: Sequence[Change], within_seconds: float) -> int:
    """A flap is a change of a role's count that goes the other way from its last, that soon after it."""
    return sum(
        (first.after > first.before) != (second.after > second.before) and second.at - first.at < within_seconds
        for role in Role
        for first, second in itertools.pairwise(change for change in changes if change.role is role)
    )

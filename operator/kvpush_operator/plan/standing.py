"""What a rule says of one condition, before the status gives it a type and a time."""

from typing import NamedTuple


class Standing(NamedTuple):
    holds: bool
    reason: str
    message: str

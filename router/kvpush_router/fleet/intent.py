"""What the operator tells the routers, by labels on the engines' Services."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvpush_connector.contract import Role


@dataclass(frozen=True)
class Intent:
    # Why engines are missing on purpose, if they are.
    is_suspended: bool = False
    is_asleep: bool = False  # or waking: the operator stopped the engines for want of requests
    has_one_role: bool = False  # the other is to have no engines, so serving unsplit is no fault
    # How far the engines of a new revision are trusted, by URL.
    unverified: frozenset[str] = frozenset()  # no KV may reach or leave these
    shares: Mapping[str, int] = field(default_factory=dict)  # of new sessions, in percent. With 0 it is a last resort
    canary: str = ""  # the name under which to count, if there is one
    canary_roles: frozenset[Role] = frozenset()  # the other role's engines serve both sides


SERVING = Intent()

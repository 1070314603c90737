"""The order in which the model router tries the resources that serve one model. It does no I/O."""

import hashlib
import math
import random
from collections.abc import Sequence

AVOID_SECONDS = 5  # after a failure. Then one request tries it again


class Backends:
    def __init__(self) -> None:
        self._avoided_until: dict[str, float] = {}

    def in_order(self, urls: Sequence[str], conversation: int | None, now: float) -> list[str]:
        """A conversation has one order on every replica, so it stays where it is cached."""
        key = random.getrandbits(64) if conversation is None else conversation

        def rank(url: str) -> tuple[bool, bytes]:
            return self._avoided_until.get(url, -math.inf) > now, hashlib.blake2s(f"{key} {url}".encode()).digest()

        first, *others = sorted(urls, key=rank)
        if first in self._avoided_until:
            self.note_failure(first, now)  # until this request shows otherwise
        return [first, *others]

    def note_failure(self, url: str, now: float) -> None:
        self._avoided_until[url] = now + AVOID_SECONDS

    def note_answer(self, url: str) -> None:
        self._avoided_until.pop(url, None)

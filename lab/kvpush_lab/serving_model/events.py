"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Events:
    def __init__(self) -> None:
        self.now, self._order = 0.0, itertools.count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def run_until(self, is_over: Callable[[], bool]) -> None:
        while self._due and not is_over():
            self.now, _, action = heapq.heappop(self._due)
            action()

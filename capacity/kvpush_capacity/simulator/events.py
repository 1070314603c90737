"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Events:
    def __init__(self) -> None:
        self.now, self._order = 0.0, itertools.count()
        self._due: list[tuple[float, int, Callable[[], object]]] = []

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now + seconds, action)

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, next(self._order), action))

    def run_for(self, seconds: float) -> None:
        end = self.now + seconds
        self.run_until(lambda: self._due[0][0] > end)
        self.now = end

    def run_until(self, is_over: Callable[[], bool]) -> None:
        while self._due and not is_over():
            self.now, _, action = heapq.heappop(self._due)
            action()

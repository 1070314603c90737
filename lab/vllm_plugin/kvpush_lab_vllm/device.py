"""A stand-in for a GPU's stream of work, which runs behind the thread that launches it.

The CPU computes each step at once. The paced model then books the time that a GPU would need, and the step's output is
held back until that time has passed. So with async scheduling, the next step is launched while this one "runs".
"""

import threading
import time
from collections.abc import Callable


class Device:
    def __init__(self) -> None:
        self.launched_at = 0.0  # of the current step, so that preparing its inputs counts as part of it
        self.output_ready_at = 0.0
        self.idle_at = 0.0
        self._late_work: Callable[[], None] | None = None
        self._lock = threading.Lock()
        self._awaited: list[Callable[[], None]] = []

    def book_step(self, seconds: float) -> None:
        self.output_ready_at = self.idle_at = max(self.launched_at, self.idle_at) + seconds

    def book_late_work(self, seconds: float, work: Callable[[], None]) -> None:
        """Books work that ends after the step's output is ready, as a drafter's does, and does it only then."""
        self.idle_at += seconds
        self._late_work = work
        threading.Timer(self.idle_at - time.monotonic(), self._finish, [work]).start()

    def wait_for_other_stream(self, due_at: float, finish: Callable[[], None]) -> None:
        """Orders later work and events after something that ends then. The thread that launches them does not wait."""
        self.idle_at = max(self.idle_at, due_at)
        self._awaited.append(finish)

    def finish_awaited(self) -> None:
        """Call it before a forward pass, which the CPU computes at once."""
        while self._awaited:
            self._awaited.pop(0)()

    def finish_late_work(self) -> None:
        """Does the late work now, because something that a GPU would queue behind it needs the result."""
        if work := self._late_work:
            self._finish(work)

    def _finish(self, work: Callable[[], None]) -> None:
        with self._lock:
            if self._late_work is work:
                work()
                self._late_work = None


DEVICE = Device()


class Event:
    """Like a CUDA event: it has happened once all the work that was booked before it has ended."""

    def record(self) -> None:
        self._due = DEVICE.idle_at

    def synchronize(self) -> None:
        time.sleep(max(0.0, self._due - time.monotonic()))
        self.query()

    def query(self) -> bool:
        if time.monotonic() < self._due:
            return False
        if self._due == DEVICE.idle_at:
            DEVICE.finish_late_work()
        return True

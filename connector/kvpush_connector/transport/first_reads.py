"""Makes sure that a peer answers on every rail, before any write goes to it.

EFA has a handshake of its own on each rail. It holds 16 operations, for all peers together, until theirs have come, and
NIXL retries a 17th for ever in its only thread. So a peer gets one small read at a time, from each of its ranks in
turn. A read, unlike a write, can harm no block if it ends late.

NIXL can lose a read's error, and that read then never ends. So an overdue read is tried again, ever more rarely.
"""

from collections import deque
from collections.abc import Callable, Iterable

from kvpush_connector.transport.agent import Transfer, TransferState

MOST_UNANSWERED = 15  # of EFA's 16
MOST_FOR_RETRIES = 8  # the rest are kept for new peers
FIRST_RETRY_SECONDS, RETRY_GROWTH = 15, 4


class ReadFailed(Exception):
    pass


class FirstReads:
    def __init__(self, post_to_each_rank: Iterable[Callable[[], Transfer]]) -> None:
        self._ranks = deque(post_to_each_rank)  # those that have yet to answer
        self._unanswered: list[Transfer] = []  # the reads from the first of them
        self._overtaken: list[Transfer] = []  # by a later one, so EFA no longer holds them. Their handles are kept
        self._posted_at, self._has_failed = 0.0, False

    def count_unanswered(self) -> int:
        """Polls the reads, and returns how many of EFA's places they may hold."""
        states = [(read, read.poll()) for read in self._unanswered]
        self._unanswered = [read for read, state in states if state is TransferState.RUNNING]
        if any(state is TransferState.DONE for _, state in states):
            self._overtaken, self._unanswered = self._overtaken + self._unanswered, []
            self._ranks.popleft()
        else:
            self._has_failed |= len(self._unanswered) < len(states)
        return len(self._unanswered)

    def is_running(self) -> bool:
        self._overtaken = [read for read in self._overtaken if read.poll() is TransferState.RUNNING]
        return bool(self.count_unanswered() or self._overtaken)

    def advance(self, unanswered_in_all: int, now: float) -> bool:
        """Posts a read if one is due, and returns whether every rank has answered. Call `count_unanswered` first."""
        if self._has_failed:
            self._has_failed = False
            raise ReadFailed
        if tries := len(self._unanswered):
            is_due = now > self._posted_at + FIRST_RETRY_SECONDS * RETRY_GROWTH ** (tries - 1)
            may_post = is_due and unanswered_in_all < MOST_FOR_RETRIES
        else:
            may_post = bool(self._ranks) and unanswered_in_all < MOST_UNANSWERED
        if may_post:
            self._unanswered.append(self._ranks[0]())
            self._posted_at = now
        return not self._ranks

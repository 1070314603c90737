"""One rank's writes to one peer: which slice goes next, and what has become of those that were posted.

A write arrives as a job, and is posted one slice at a time, as far as this link's share of the send queue allows. The
job ends when it has nothing left to post and nothing in flight. A failure drops its unposted slices, but the job still
waits for those in flight, because they may yet land.

The link is stalled when slices are in flight and none has ended for a while. It then posts nothing but a small trial.
If a later slice lands, the overdue ones count as lost: they stop holding up the link, but their jobs never end.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

from kvpush_connector.handoff.effects import Write, count_blocks
from kvpush_connector.handoff.messages import Outcome, Peer
from kvpush_connector.handoff.prefill import STALLED_SECONDS
from kvpush_connector.transport.agent import Agent, Transfer, TransferState
from kvpush_connector.transport.rank_channel import WriteResult
from kvpush_connector.transport.slices import Rate, Slice, Unposted

log = logging.getLogger("vllm.kvpush")

# Enough to keep the link full while another thread holds Python's lock, and few for a short prompt to wait behind.
MAX_SLICES_IN_FLIGHT = 8
SLICES_IN_A_SHARE = 4  # so that a link whose pieces are small still has three in flight when one lands
SHARE_OF_ROOM = 4  # a link takes a quarter of what the others leave, so a dozen that hang still leave room for one more
UNSEEN_SHARE = 1 / 4  # of a slice's time, that an ordinary post and the gap between two polls account for
LONGEST_QUEUED_SECONDS = 120  # by then the fabric has given a write up, whether or not NIXL has told us


@dataclass(eq=False)
class Job:
    """One write, from its order to its result."""

    write: Write
    after_step: int | None
    ordered_at: float
    result: WriteResult
    has_unposted: bool = True
    unposted: Unposted | None = None  # made once the peer is connected, since only then are its shapes known
    in_flight: int = 0

    def fail(self, failure: Outcome) -> None:
        self.has_unposted = False
        self.result.failure = self.result.failure or failure


@dataclass(eq=False)
class PostedSlice:
    job: Job
    slice: Slice
    transfers: list[Transfer]  # those that have not ended
    number: int
    posted_at: float
    polled_at: float | None = None  # the writer's first round after the post, by when that had surely been made
    running_at: float = 0.0  # when it was last seen to be running


class Link:
    def __init__(self, peer: Peer, agent: Agent) -> None:
        self.peer, self._agent = peer, agent
        self.jobs: list[Job] = []
        self.in_flight: list[PostedSlice] = []
        self.advanced: set[str] = set()  # handoffs that have made progress, until the writer has reported them
        self.has_failed = False  # since it was connected
        self.is_gone = False
        self.moved_at = 0.0  # when a slice last ended, or the link was last found idle
        self._numbers, self._newest_landed = itertools.count(1), 0
        self._has_written, self._rate = False, Rate()
        self._carried_until = 0.0  # when the last slice is taken to have landed

    def add(self, write: Write, after_step: int | None, now: float) -> None:
        result = WriteResult(write.handoff, write.number, blocks=(0,) * len(write.target))
        self.jobs.append(job := Job(write, after_step, now, result))
        if self.is_gone or not count_blocks(write.target):
            job.fail(Outcome.WRITE_FAILED)

    def stop(self, handoff: str) -> None:
        for job in self.jobs:
            if job.write.handoff == handoff:
                job.has_unposted = False

    def fail_unposted(self, failure: Outcome, ordered_by: float) -> None:
        for job in self.jobs:
            if job.has_unposted and job.ordered_at <= ordered_by:
                job.fail(failure)

    def forget_peer(self) -> None:
        """Ends every write, since the peer's memory is gone and nothing can land. The handles are still polled."""
        self.is_gone = True
        for job in self.jobs:
            job.fail(Outcome.PEER_GONE)

    def reset(self) -> None:
        """Starts afresh after the connection has been closed."""
        self.has_failed = self._has_written = False

    def queue_entries(self, now: float) -> int:
        """Returns how many send-queue entries the link holds. A lost or very old slice is taken to have left."""
        young = (posted for posted in self.in_flight if now - posted.posted_at < LONGEST_QUEUED_SECONDS)
        return 0 if self.is_gone else sum(p.slice.descriptors for p in young if not self._is_lost(p, now))

    def post_next(self, room: int, queue_size: int, is_computed: Callable[[int], bool], now: float) -> bool:
        """Posts one slice, if one is ready and fits, and returns whether to call again.

        `room` is what the other links leave of the send queue. Handoffs take turns, so that a short prompt does not
        wait behind a long one.
        """
        is_stalled = now - self.moved_at > STALLED_SECONDS and any(not self._is_lost(p, now) for p in self.in_flight)
        job = self._next_job(is_computed, is_stalled)
        if job is None:
            return False
        recent = sum(now - posted.posted_at <= STALLED_SECONDS for posted in self.in_flight)
        held, share = self.queue_entries(now), room // SHARE_OF_ROOM
        most = 0 if is_stalled else share // SLICES_IN_A_SHARE  # a trial is one block
        if recent >= (1 if is_stalled else MAX_SLICES_IN_FLIGHT) or (recent and held + most > share):
            return False
        try:
            job.unposted = job.unposted or Unposted(
                job.write.source, job.write.target, self._agent.block_shapes(self.peer)
            )
        except ValueError as error:
            log.warning("kvpush: cannot write to %r: %s", self.peer.engine_id, error)
            job.fail(Outcome.WRITE_FAILED)
            return True
        next_slice = job.unposted.next_slice(self._rate.slice_bytes, most)
        # With nothing else under way, one block may go past the share. One that fills half of the queue by itself
        # would never find room, so it is let in, and NIXL posts it as the queue drains.
        needed = next_slice.descriptors
        fits = held + needed <= share if recent else held + min(needed, queue_size // 2) <= room
        if not fits:
            return False
        job.unposted.take(next_slice)
        job.has_unposted = job.unposted.blocks > 0
        self._post(job, next_slice, now)
        handoff = job.write.handoff
        self.jobs.sort(key=lambda each: each.write.handoff == handoff)
        return True

    def poll(self, now: float) -> bool:
        """Polls the slices in flight, and returns whether any has ended."""
        ended = []
        for posted in self.in_flight:
            posted.polled_at = posted.polled_at or now
        for posted in self.in_flight:
            if self._has_ended(posted):
                ended.append(posted)
                continue
            posted.running_at = now
            if now - posted.posted_at < 0.05:
                break  # later ones are unlikely to have ended, and each call gives up the GIL
        for posted in ended:
            self.in_flight.remove(posted)
            self._account_for(posted, now)
        if any(not posted.job.result.failure for posted in ended):
            # A handoff that only waits its turn on a moving link is not stalled. One that has been overtaken is.
            overtaken = {p.job.write.handoff for p in self.in_flight if p.number < self._newest_landed}
            self.advanced |= {job.write.handoff for job in self.jobs} - overtaken
        return bool(ended)

    def take_results(self) -> list[WriteResult]:
        ended = [job for job in self.jobs if not job.has_unposted and (self.is_gone or not job.in_flight)]
        self.jobs = [job for job in self.jobs if job not in ended]
        return [job.result for job in ended]

    def _next_job(self, is_computed: Callable[[int], bool], is_stalled: bool) -> Job | None:
        """Returns the job to post from. On a stalled link, that must be one ordered after the stall began.

        Otherwise a frozen peer would draw more and more of the send queue.
        """
        for job in self.jobs:
            waited_through_it = is_stalled and job.ordered_at <= self.moved_at + STALLED_SECONDS
            if job.has_unposted and not waited_through_it and (job.after_step is None or is_computed(job.after_step)):
                return job
        return None

    def _post(self, job: Job, next_slice: Slice, now: float) -> None:
        if all(self._is_lost(posted, now) for posted in self.in_flight):
            self.moved_at = now
        job.result.is_first |= not self._has_written
        self._has_written = True
        try:
            transfers, is_whole = self._agent.post(self.peer, next_slice.source, next_slice.target, job.write.notify)
        except Exception:
            log.exception("kvpush: cannot write to %r", self.peer.engine_id)
            transfers, is_whole = [], False
        if not is_whole:
            self._fail(job)
        job.in_flight += 1
        self.in_flight.append(PostedSlice(job, next_slice, transfers, next(self._numbers), now))

    def _has_ended(self, posted: PostedSlice) -> bool:
        result = posted.job.result
        for transfer in list(posted.transfers):
            state = transfer.poll()
            if state is not TransferState.RUNNING:
                posted.transfers.remove(transfer)
            if state is TransferState.FAILED:
                self._fail(posted.job)
            elif state is TransferState.DONE:
                result.size += transfer.size
                result.descriptors += transfer.descriptors
                result.post_seconds += transfer.post_seconds
        return not posted.transfers

    def _account_for(self, posted: PostedSlice, now: float) -> None:
        job, result = posted.job, posted.job.result
        job.in_flight -= 1
        seconds, self.moved_at = self._time_on_link(posted, now), now
        result.seconds += seconds
        if not result.failure:
            self._rate.add(posted.slice.size, seconds)
            result.blocks = tuple(n + len(group) for n, group in zip(result.blocks, posted.slice.target, strict=True))
            self._newest_landed = max(self._newest_landed, posted.number)
            self.advanced.add(job.write.handoff)

    def _time_on_link(self, posted: PostedSlice, now: float) -> float:
        """Returns how long an ended slice had the link, without the time for which the writer did not look.

        Another thread can keep Python's lock for longer than a whole push takes. The polls only bound the slice's time,
        and if they leave much of it unseen, it is taken to have gone at the link's usual rate.
        """
        began = max(posted.posted_at, self._carried_until)
        seen = posted.running_at - max(posted.polled_at or now, began)
        seconds = now - began
        if seconds - seen > UNSEEN_SHARE * seconds:
            seconds = min(seconds, max(seen, self._rate.seconds_for(posted.slice.size)))
        self._carried_until = max(began + seconds, posted.running_at)
        return seconds

    def _fail(self, job: Job) -> None:
        if not job.result.failure:
            log.warning("kvpush: a write to %r failed", self.peer.engine_id)
        self.has_failed = True
        job.fail(Outcome.WRITE_FAILED)

    def _is_lost(self, posted: PostedSlice, now: float) -> bool:
        """Whether the slice is long overdue while a later one has landed. NIXL has most likely dropped its error."""
        return posted.number < self._newest_landed and now - posted.posted_at > STALLED_SECONDS

"""A rank's writer, on an agent that is like LIBFABRIC: it has one send queue, and writes that cannot be stopped."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpush_connector.handoff.effects import Write
from kvpush_connector.handoff.messages import Outcome, Peer
from kvpush_connector.transport import connections, slices
from kvpush_connector.transport.agent import BlockShape, TransferState
from kvpush_connector.transport.rank_channel import Forget, Post, Stop
from kvpush_connector.transport.writer import ANSWER_SECONDS, SEND_QUEUE_ENTRIES, Writer
from kvpush_connector.vllm_adapter.transfers import NixlTransfer
from kvpush_lab.processes import wait_until

SHAPE = BlockShape(size=2**19, descriptors=32)
SLICE = 16  # blocks: what a link that is neither slow nor fast takes at once


@dataclass(eq=False)
class FakeTransfer:
    peer: str
    handoff: str
    descriptors: int
    state: TransferState = TransferState.RUNNING
    size = post_seconds = 0

    def poll(self):
        return self.state


class Rank:
    """It is the writer's agent, and drives the writer on a clock of its own."""

    def __init__(self, keeps_connections=True):
        self.keeps_connections, self.peer_slots_used = keeps_connections, 0
        self.writer = Writer(self, lambda step: step <= self.computed_steps)
        self.now, self.computed_steps, self.numbers = 0.0, 0, itertools.count(1)
        self.shape, self.queue_entries, self.left_the_queue, self.has_blocked = SHAPE, SEND_QUEUE_ENTRIES, set(), False
        self.posted, self.removed, self.results, self.reads = [], [], {}, []
        self.read_ending = TransferState.DONE
        self.silent_at, self.thaw = {}, threading.Event()  # by peer, the part of its handshake that hangs

    def fetch_metadata(self, peer, to_write):
        if self.silent_at.get(peer.engine_id) == "metadata":
            self.thaw.wait()

        def add():
            self.peer_slots_used += 1

        return add

    def await_handshake(self, engine_id):
        if self.silent_at.get(engine_id) == "fabric":
            self.thaw.wait()

    def first_reads(self, engine_id):
        def read():
            state = TransferState.RUNNING if self.silent_at.get(engine_id) == "a rail" else self.read_ending
            self.reads.append(FakeTransfer(engine_id, "", 1, state))
            self.has_blocked |= sum(each.state is TransferState.RUNNING for each in self.reads) > 16
            return self.reads[-1]

        return [read] * 2  # the peer's ranks

    def remove_peer(self, engine_id):
        assert not self.running(engine_id)
        assert not any(each.peer == engine_id and each.state is TransferState.RUNNING for each in self.reads)
        self.removed.append(engine_id)

    def block_shapes(self, peer):
        return [self.shape]

    def post(self, peer, source, target, notify):
        self.posted.append(FakeTransfer(peer.engine_id, notify, len(target[0]) * self.shape.descriptors))
        queued = (each for each in self.running() if each not in self.left_the_queue)
        self.has_blocked |= sum(each.descriptors for each in queued) > self.queue_entries
        return [self.posted[-1]], True

    def running(self, peer=None):
        return [each for each in self.posted if each.state is TransferState.RUNNING and peer in (None, each.peer)]

    def order(self, handoff, peer, blocks=SLICE, after_step=None):
        places = (tuple(range(blocks)),)
        write = Write(handoff, next(self.numbers), Peer(peer, "host", 1, 1), places, places, handoff)
        self.writer.take_order(Post(write, after_step), self.now)

    def advance(self, seconds=0.1):
        self.now += seconds
        self.results |= {result.handoff: result for result in self.writer.advance(self.now)}

    def advance_until(self, condition):
        """Handshakes run in real threads."""
        wait_until(lambda: self.advance(0.01) or condition(), "the writer", 10, interval=0.001)

    def start(self, handoff, peer, blocks=SLICE):
        self.order(handoff, peer, blocks)
        self.advance_until(lambda: any(each.handoff == handoff for each in self.posted))

    def push(self, handoff, peer, blocks=SLICE, ending=TransferState.DONE):
        """Returns the write's failure."""
        self.start(handoff, peer, blocks)
        for _ in range(blocks):
            for transfer in self.running(peer):
                if transfer.handoff == handoff:
                    transfer.state = ending
            self.advance()
            if handoff in self.results:
                return self.results[handoff].failure
        raise AssertionError("the write did not end")


@pytest.fixture
def rank():
    rank = Rank()
    yield rank
    rank.thaw.set()
    assert not rank.has_blocked, "NIXL would have blocked on a full send queue"


@pytest.mark.parametrize("part", ["metadata", "fabric"])
def test_peers_that_never_shake_hands_hold_up_no_other(rank, part):
    for number in range(40):
        rank.silent_at[f"silent-{number}"] = part
        rank.order(f"hangs-{number}", f"silent-{number}")
    assert rank.push("fine", "good") is None
    assert {transfer.peer for transfer in rank.posted} == {"good"}


def test_a_write_whose_peer_never_answers_on_the_fabric_fails_unposted(rank):
    rank.silent_at["silent"] = "fabric"
    rank.order("a", "silent")
    rank.advance_until(lambda: rank.results)
    assert (rank.results["a"].failure, rank.posted) == (Outcome.UNREACHABLE, [])
    assert rank.now >= ANSWER_SECONDS


def test_a_peer_that_never_answers_on_a_rail_gets_one_read_and_no_write_and_works_once_it_does(rank):
    rank.silent_at["silent"] = "a rail"
    for number in range(40):
        rank.order(f"hangs-{number}", "silent")
    rank.advance_until(lambda: len(rank.results) == 40)
    assert {result.failure for result in rank.results.values()} == {Outcome.WRITE_FAILED}
    assert (len(rank.reads), rank.posted) == (1, [])
    assert rank.push("fine", "good") is None
    rank.reads[0].state, rank.silent_at = TransferState.DONE, {}
    assert rank.push("healed", "silent") is None


def test_any_number_of_peers_that_never_answer_on_a_rail_hold_up_no_connected_one(rank):
    assert rank.push("connects", "good") is None
    for number in range(40):
        rank.silent_at[f"silent-{number}"] = "a rail"
        rank.order(f"hangs-{number}", f"silent-{number}")
    rank.advance_until(lambda: len(rank.results) == 41)
    rank.writer.take_order(Forget(rank.reads[-1].peer), rank.now)
    assert (rank.push("fine", "good"), rank.removed) == (None, [])


def test_a_first_read_whose_error_nixl_lost_is_tried_again_and_leaves_room_for_new_peers(rank):
    rank.silent_at["peer"] = "a rail"
    rank.order("first", "peer")
    rank.advance_until(lambda: rank.reads)
    for minute in range(30):
        rank.order(f"fails-{minute}", "peer")
        rank.advance(60)
    assert len(rank.reads) == 5
    rank.silent_at = {}
    rank.advance(3600)
    assert rank.push("healed", "peer") is None


def test_a_rank_needs_a_restart_once_peers_that_are_gone_keep_it_from_meeting_new_ones(rank):
    names = [f"silent-{number}" for number in range(15)]
    for name in names:
        rank.silent_at[name] = "a rail"
        rank.order(name, name)
    rank.advance_until(lambda: len(rank.reads) == 15)
    assert not rank.writer.needs_restart()  # they may yet answer
    for name in names:
        rank.writer.take_order(Forget(name), rank.now)
    assert rank.writer.needs_restart()


# In the last, the writer looks away for no longer than between two ordinary polls.
TIMINGS = [(1, 0, 1), (1, 5, 1), (3, 0, 3), (0.3, 0, 0.3), (1.7, 0.3, 2)]


@pytest.mark.parametrize(("takes", "writer_is_held", "timed_as"), TIMINGS)
def test_a_push_is_timed_by_its_link_and_not_by_a_writer_that_another_thread_held_up(
    rank, takes, writer_is_held, timed_as
):
    """The times are in milliseconds, on a link whose pushes have taken one."""

    def push(handoff, takes, writer_is_held=0):
        rank.order(handoff, "peer", 1)
        for _ in range(round(takes * 100)):
            rank.advance(1e-5)
        rank.running()[0].state = TransferState.DONE
        rank.advance(1e-5 + writer_is_held / 1e3)
        return rank.results[handoff].seconds * 1e3

    rank.push("connects", "peer", 1)
    for number in range(40):
        push(f"usual-{number}", 1)
    assert push("timed", takes, writer_is_held) == pytest.approx(timed_as, rel=0.05)


def test_a_first_read_that_fails_is_tried_again_with_no_new_peer_slot(rank):
    rank.read_ending = TransferState.FAILED
    rank.order("a", "peer")
    rank.advance_until(lambda: rank.results)
    assert (rank.results["a"].failure, rank.posted) == (Outcome.WRITE_FAILED, [])
    rank.read_ending = TransferState.DONE
    assert (rank.push("b", "peer"), rank.peer_slots_used) == (None, 1)


@pytest.mark.parametrize("bytes_per_second", [2e6, 1e9, 46e9])
def test_slices_follow_the_links_rate(rank, bytes_per_second):
    """Each lands in time to show progress, and a fast link has at least 5 ms of work in flight."""
    rank.shape = BlockShape(size=2**18, descriptors=1)
    rank.start("a", "peer", 20_000)
    for _ in range(20):
        oldest = rank.running()[0]
        oldest.state, seconds = TransferState.DONE, oldest.descriptors * rank.shape.size / bytes_per_second
        rank.advance(seconds)
    assert seconds <= 0.25
    assert sum(each.descriptors for each in rank.running()) * rank.shape.size / bytes_per_second >= 0.005


@pytest.mark.parametrize("layers", [32, 80])
def test_a_dozen_frozen_peers_leave_room_in_the_send_queue_for_a_good_one(rank, layers):
    rank.shape = replace(SHAPE, descriptors=layers)
    for number in range(12):
        rank.start(f"hangs-{number}", f"frozen-{number}", 2000)
    for seconds in range(30):
        rank.advance(1)
        assert rank.push(f"fine-{seconds}", "good", SLICE) is None


def test_peers_whose_errors_nixl_lost_get_trials_for_ever_and_work_once_one_lands(rank):
    peers = ["a", "b", "c"]
    for peer in peers:
        rank.start(f"hangs-{peer}", peer, 2000)
        rank.writer.take_order(Stop(f"hangs-{peer}"), rank.now)
    for number in range(100):
        rank.left_the_queue.update(rank.running())
        rank.advance(60)
        for peer in peers:
            rank.start(f"trial-{peer}-{number}", peer)
            assert rank.posted[-1].descriptors == SHAPE.descriptors
            rank.writer.take_order(Stop(f"trial-{peer}-{number}"), rank.now)
    rank.advance(60)
    assert rank.push("healed", "a", 10 * SLICE) is None


def test_a_block_that_is_larger_than_the_send_queue_is_still_written(rank):
    rank.shape, rank.queue_entries = replace(SHAPE, descriptors=5000), 5000
    assert rank.push("a", "peer", 3) is None


@pytest.mark.parametrize(("keeps_connections", "slots"), [(True, 1), (False, 51)], ids=["LIBFABRIC", "UCX"])
def test_a_pair_works_after_50_failed_writes_and_only_ucx_meets_its_peer_again(keeps_connections, slots):
    rank = Rank(keeps_connections)
    for number in range(50):
        assert rank.push(f"fails-{number}", "peer", ending=TransferState.FAILED) is Outcome.WRITE_FAILED
    assert rank.push("works", "peer") is None
    assert rank.peer_slots_used == slots


@pytest.mark.parametrize("why", ["stopped", "failed"])
def test_a_write_is_not_reported_while_any_slice_of_it_may_still_run(rank, why):
    rank.start("a", "peer", 100 * SLICE)
    first, *others = rank.running()
    if why == "stopped":
        rank.writer.take_order(Stop("a"), rank.now)
    first.state = TransferState.FAILED if why == "failed" else TransferState.DONE
    rank.advance(3600)
    assert (rank.results, rank.running()) == ({}, others)
    for transfer in others:
        transfer.state = TransferState.DONE
    rank.advance()
    assert "a" in rank.results


def test_a_peer_that_is_gone_is_removed_only_when_its_handles_have_ended(rank):
    rank.start("a", "peer", 1)
    rank.writer.take_order(Forget("peer"), rank.now)
    rank.advance(3600)
    assert (rank.results["a"].failure, rank.removed) == (Outcome.PEER_GONE, [])
    rank.posted[0].state = TransferState.FAILED
    rank.advance()
    assert (rank.removed, rank.writer.has_work) == (["peer"], False)


def test_on_a_slow_link_every_handoff_advances_and_a_short_one_does_not_wait_for_a_long_one(rank):
    rank.start("long", "peer", 100)  # a slice is one block, on a link as slow as this
    rank.order("short", "peer", 1)
    for landed in range(101):
        rank.running()[0].state = TransferState.DONE
        rank.advance(3)
        assert rank.writer.take_advanced() >= {"long", "short"} - rank.results.keys()
        assert landed < 10 or "short" in rank.results
    assert [rank.results[name].failure for name in ("long", "short")] == [None, None]
    assert rank.results["long"].seconds + rank.results["short"].seconds == pytest.approx(303)


def test_a_write_waits_for_the_gpu_to_finish_its_step(rank):
    assert rank.push("connects", "peer") is None
    rank.order("a", "peer", after_step=1)
    rank.advance(1)
    assert not rank.running()
    rank.computed_steps = 1
    rank.advance()
    assert rank.running()


def test_a_link_that_stays_broken_for_a_day_takes_few_peer_slots_and_never_the_last(rank):
    links = connections.Connections(rank, to_write=False, is_in_use=lambda _: False)
    assert sum(links.may_reconnect("peer", now) for now in range(24 * 3600)) <= 14
    rank.peer_slots_used = connections.SLOTS_FOR_RECONNECTS
    assert not links.may_reconnect("other", 0)


class Nixl:
    def __init__(self, state, post_fails):
        self.state, self.post_fails, self.released = state, post_fails, []

    def transfer(self, handle):
        if self.post_fails:
            raise RuntimeError("NIXL_ERR_BACKEND")

    def check_xfer_state(self, handle):
        return self.state

    def release_xfer_handle(self, handle):
        self.released.append(handle)


@pytest.mark.parametrize(
    ("state", "post_failed", "released"), [("PROC", False, []), ("ERR", True, []), ("ERR", False, ["handle"])]
)
def test_a_handle_is_released_only_when_its_write_is_known_to_have_ended(state, post_failed, released):
    nixl = Nixl(state, post_failed)
    has_ended = NixlTransfer(nixl, "handle", is_libfabric=True).poll() is not TransferState.RUNNING
    assert (nixl.released, has_ended) == (released, bool(released))


groups = st.tuples(st.integers(0, 80), st.integers(0, 20), st.sampled_from([2**12, 2**21, 2**24]), st.integers(0, 700))


@given(st.lists(groups, min_size=1, max_size=3))
def test_slices_carry_each_block_once_to_its_place(groups):
    source = tuple(tuple(range(cached + wanted)) for wanted, cached, _, _ in groups)
    target = tuple(tuple(range(1000 + cached, 1000 + cached + wanted)) for wanted, cached, _, _ in groups)
    shapes = [BlockShape(size * bool(descriptors), descriptors) for _, _, size, descriptors in groups]
    carried, unposted = Counter(), slices.Unposted(source, target, shapes)
    while unposted.blocks:
        unposted.take(piece := unposted.next_slice(2**23, 512))
        for group, (ours, theirs) in enumerate(zip(piece.source, piece.target, strict=True)):
            assert [block + 1000 for block in ours] == list(theirs)
            carried.update((group, block) for block in theirs)
        written = sum(len(blocks) for blocks, shape in zip(piece.target, shapes, strict=True) if shape.size)
        assert (piece.descriptors <= 512 and piece.size <= 2**23) or written == 1
    assert carried == Counter((group, block) for group, blocks in enumerate(target) for block in blocks)


@pytest.mark.parametrize(
    ("ours", "theirs", "written"),
    [((1, 2), (7,), [(2, 7)]), ((1,), (7, 8), [(1, 7)]), ((1, 2), (7, 8), [(1, 7), (2, 8)])],
)
def test_a_state_is_paired_as_vllm_pairs_it(ours, theirs, written):
    piece = slices.Unposted((ours,), (theirs,), [BlockShape(1, 1, holds_state=True)]).next_slice(99, 99)
    assert (list(zip(*piece.source, *piece.target, strict=False)), piece.target) == (written, (theirs,))


def test_a_write_to_more_blocks_than_prefill_has_fails_unposted(rank):
    rank.writer.take_order(Post(Write("a", 1, Peer("peer", "host", 1, 1), ((1,),), ((1, 2),), "a")), rank.now)
    rank.advance_until(lambda: rank.results)
    assert (rank.results["a"].failure, rank.posted) == (Outcome.WRITE_FAILED, [])

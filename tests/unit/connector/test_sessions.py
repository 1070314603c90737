"""What an endpoint reports of its cache, and how it hands its sessions over when it drains."""

import itertools
import random

import pytest

from kvpush_connector.cache_report import LIVE_SECONDS, MOST_ANCHORS, Heir
from kvpush_connector.engine import estate as estates
from kvpush_connector.engine.cache_ledger import CacheLedger
from kvpush_connector.engine.estate import Estate
from kvpush_connector.handoff.messages import Anchors, Peer

BLOCK, SHARED = 16, 8  # tokens, and the blocks of the system prompt
HEIRS = [Peer(name, "host", 5600, 1) for name in "ab"]


class Cache:
    """Each session has an anchor at the system prompt's end, and one after each of its own blocks."""

    def __init__(self):
        self.blocks = set()
        self.ledger = CacheLedger(10**6, BLOCK, self.blocks.__contains__)

    def begin(self, session, own_blocks, now=0, is_follow_up=True):
        blocks = [b"system %d" % n for n in range(SHARED)] + [b"%d %d" % (session, n) for n in range(own_blocks)]
        hashes = (1, *(1000 * session + n for n in range(own_blocks)))
        anchors = Anchors(hashes, tuple(range(SHARED, len(blocks) + 1)), len(blocks), session, is_follow_up)
        self.ledger.request_arrived(f"{session}", anchors, blocks, BLOCK * len(blocks), now)
        return blocks

    def serve(self, session, own_blocks, now=0, is_follow_up=True):
        self.blocks.update(blocks := self.begin(session, own_blocks, now, is_follow_up))
        self.ledger.request_ended(f"{session}", now)
        return blocks


def test_a_prompt_is_reported_from_its_arrival_until_its_blocks_are_evicted():
    cache = Cache()
    blocks = cache.begin(1, 3)
    first = cache.ledger.report(0, 0)
    assert (first.is_whole, set(first.added)) == (True, {1, 1000, 1001, 1002})
    cache.blocks.update(blocks[:-1])
    cache.ledger.request_ended("1", 1)
    second = cache.ledger.report(first.version, 2)
    assert (second.is_whole, second.added, second.evicted) == (False, (), (1002,))


@pytest.mark.parametrize("seed", range(3))
def test_a_router_that_follows_the_changes_knows_what_a_new_one_learns_and_both_are_bounded(seed):
    chance, cache, known, version = random.Random(seed), Cache(), set(), 0
    for now in range(300):
        cache.serve(chance.randint(1, 200), chance.randint(1, 120), now)
        cache.blocks.difference_update(chance.sample(sorted(cache.blocks), 5))
        if chance.random() < 0.05:
            report = cache.ledger.report(version, now)
            known = (set() if report.is_whole else known - set(report.evicted)) | set(report.added)
            version = report.version
            assert known == set(cache.ledger.report(0, now).added) and len(known) <= MOST_ANCHORS


def test_live_sessions_count_without_what_they_share_and_end_after_a_long_pause():
    cache = Cache()
    for session in (1, 2, 1):
        cache.serve(session, 10)
    cache.serve(3, 10, is_follow_up=False)
    assert cache.ledger.live_sessions(1).tokens == 2 * 10 * BLOCK
    assert cache.ledger.live_sessions(LIVE_SECONDS + 1).tokens == 0


def test_a_session_that_has_moved_on_gives_up_only_its_own_blocks_and_not_while_it_runs():
    cache = Cache()
    cache.serve(1, 4)
    blocks = cache.serve(2, 4)
    cache.begin(1, 5)
    assert (cache.ledger.give_up(1), cache.ledger.give_up(2)) == ((), blocks[SHARED:])
    assert set(cache.ledger.report(0, 0).added) == {1, *range(1000, 1005)}


def draining(sessions, rooms):
    cache = Cache()
    for session in (sessions[0], *sessions):
        cache.serve(session, 10)
    estate = Estate(cache.ledger)
    estate.name_heirs([Heir(peer, room * BLOCK) for peer, room in zip(HEIRS, rooms, strict=False)], 9)
    assert not estate.bequests(0, 9) and not estate.must_stay(9)
    estate.drain_began(10)
    return cache, estate


def test_the_latest_sessions_go_to_the_heirs_with_most_room_until_that_is_used():
    _, estate = draining([1, 2, 3, 4, 5], rooms=[25, 12])
    sends = estate.bequests(0, 10)
    assert [(each.message.anchors.conversation, each.to.engine_id) for each in sends] == [(5, "a"), (4, "a"), (3, "b")]
    assert estate.must_stay(99)
    for each in sends:
        estate.asked(each.message.handoff, 11)
    assert estate.must_stay(12) and not estate.must_stay(11 + estates.QUIET_SECONDS)


def test_a_session_that_is_running_or_evicted_is_not_sent():
    cache, estate = draining([1, 2, 3], rooms=[99])
    cache.begin(3, 11, now=10)
    cache.blocks.remove(b"2 0")
    assert [each.message.anchors.conversation for each in estate.bequests(0, 10)] == [1]


def test_the_sessions_of_a_silent_heir_go_to_another():
    _, estate = draining([1, 2, 3], rooms=[999, 500])
    assert [each.to for each in estate.bequests(0, 10)] == HEIRS[:1] * 3
    for _ in range(estates.REPEATS + 1):
        estate.repeats()
    assert [each.to for each in estate.bequests(0, 21)] == HEIRS[1:] * 3


def test_idle_sessions_leave_the_link_to_running_streams():
    cache, estate = draining(range(1, 9), rooms=[999])
    cache.begin(8, 11, now=10)
    assert len(estate.bequests(0, 10)) == estates.BESIDE_STREAMS


def test_neither_a_silent_heir_nor_the_lack_of_a_router_holds_up_a_drain():
    cache, estate = draining([1, 2], rooms=[99])
    assert len(estate.bequests(0, 10)) == 2
    assert [len(estate.repeats()) for _ in range(estates.REPEATS + 1)][-2:] == [2, 0]
    assert not estate.must_stay(11)
    alone = Estate(cache.ledger)
    alone.drain_began(10)
    assert alone.must_stay(11) and not alone.must_stay(10 + estates.HEIRS_SECONDS)


@pytest.mark.parametrize("order", list(itertools.permutations([[], HEIRS[:1], HEIRS[1:]])))
def test_a_router_that_knows_fewer_heirs_takes_none_away(order):
    cache, _ = draining([1, 2], rooms=[])
    estate = Estate(cache.ledger)
    estate.drain_began(10)
    for known in order:
        estate.name_heirs([Heir(peer, 12 * BLOCK) for peer in known], 10)
        assert estate.must_stay(10)
    assert {each.to for each in estate.bequests(0, 10)} == set(HEIRS)


def test_an_heir_that_no_router_names_any_longer_gets_nothing():
    _, estate = draining([1, 2], rooms=[999, 99])
    estate.name_heirs([Heir(HEIRS[1], 99 * BLOCK)], 20)
    assert [each.to for each in estate.bequests(0, 20)] == HEIRS[1:] * 2

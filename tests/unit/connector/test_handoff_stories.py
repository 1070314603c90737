"""That the protocol also makes progress, and promptly. The property test shows only that it is safe, and ends."""

import msgspec
import pytest

from kvpush_connector.contract import Progress
from kvpush_connector.handoff.effects import Ended, Reconnect
from kvpush_connector.handoff.messages import (
    OLDEST_VERSION,
    PROTOCOL_VERSION,
    Advancing,
    Cached,
    Container,
    Envelope,
    NotMe,
    Outcome,
    Peer,
    Ping,
)
from kvpush_connector.handoff.peers import Peers
from kvpush_connector.handoff.prefill import FIRST_TRIAL_SECONDS
from tests.unit.connector.test_handoff_properties import (
    DECODE,
    LEASE,
    OTHER_PROMPT,
    PROMPT,
    PROMPT_BLOCKS,
    TIMEOUT,
    World,
)


class Story(World):
    def __init__(self):
        super().__init__()
        self.outcomes, self.reconnects = [], []

    def settle_effects(self):
        self.outcomes += [effect.outcome for effect in self.decode.effects if isinstance(effect, Ended)]
        self.reconnects += [effect.peer for effect in self.decode.effects if isinstance(effect, Reconnect)]
        super().settle_effects()

    def talk(self):
        while self.network:
            self.deliver(0, repeat=False)

    def both_legs(self, prefill_prompt=PROMPT, registered=True, handoff="a"):
        self.decode_leg_arrives(handoff, PROMPT)
        self.prefill_leg_arrives(handoff, prefill_prompt)
        for _ in range(2 * registered):
            self.decode_advances(0)
        self.talk()


@pytest.fixture
def story():
    return Story()


def test_the_write_starts_as_soon_as_prefill_finishes(story):
    story.both_legs()
    story.prefill_finishes(0, aborted=False)
    story.write_ends(0, succeeded=True, notified=True)
    story.decode_sees_the_notification(0)
    assert (story.outcomes, +story.pinned, story.prefill_pinned) == ([Outcome.WRITTEN], {}, {})


def test_the_answer_starts_while_the_last_write_runs_but_not_before_decode_has_room(story):
    story.both_legs(registered=False)
    story.prefill_finishes(0, aborted=False)
    story.talk()
    assert not story.decode_requests[0].has_started
    for _ in range(2):
        story.decode_advances(0)
    story.talk()
    assert (story.decode_requests[0].has_started, len(story.writes), story.outcomes) == (True, 1, [])


def test_finished_blocks_are_written_while_prefill_runs_and_only_the_last_is_waited_for(story):
    story.both_legs()
    for computed in (1, 1, PROMPT_BLOCKS):
        story.prefill_steps(0, computed)
    story.prefill_finishes(0, aborted=False)
    assert [write.target for write in story.writes] == [((0,),), ((1,),), ((2,),)]


def test_a_cancel_midway_is_confirmed_only_when_the_chunk_under_way_has_ended(story):
    story.both_legs()
    story.prefill_steps(0, computed=1)
    story.client_leaves_decode(0)
    story.talk()
    story.prefill_steps(0, computed=2)
    assert (len(story.writes), len(+story.pinned)) == (1, PROMPT_BLOCKS)
    story.write_ends(0, succeeded=True, notified=True)
    story.talk()
    assert not +story.pinned


def test_no_write_follows_one_that_hangs(story):
    story.both_legs()
    story.prefill_steps(0, computed=1)
    story.time_passes(6, "both")
    story.prefill_finishes(0, aborted=False)
    assert (len(story.writes), len(story.prefill_pinned)) == (1, 1)


def test_writes_that_advance_may_take_any_time_and_hold_up_no_other_handoff(story):
    story.both_legs()
    story.prefill_steps(0, computed=1)
    for _ in range(TIMEOUT):
        story.time_passes(2, "both")
        story.write_advances(0)
        story.talk()
    assert story.decode.progress("a", story.now) is Progress.RECEIVING
    assert story.prefill.quarantined_blocks(story.now) == 0
    story.prefill_finishes(0, aborted=False)
    story.both_legs(handoff="b")
    story.prefill_finishes(0, aborted=False)
    assert (len(story.writes), story.outcomes) == (3, [])


def test_a_peer_whose_write_never_ends_gets_a_trial_and_is_used_again_if_that_lands(story):
    def is_written_to(handoff):
        before = len(story.writes)
        story.both_legs(handoff=handoff)
        story.prefill_finishes(0, aborted=False)
        story.talk()
        return len(story.writes) > before

    assert is_written_to("lost")
    story.time_passes(6, "both")
    assert not is_written_to("too soon")
    story.time_passes(FIRST_TRIAL_SECONDS, "both")
    assert is_written_to("trial")
    assert not is_written_to("beside the trial")
    story.write_ends(1, succeeded=True, notified=True)
    assert is_written_to("next") and is_written_to("and the next")
    assert story.prefill.quarantined_blocks(story.now) == PROMPT_BLOCKS  # the lost write may yet land


def test_a_long_step_on_decode_does_not_count_against_a_write_that_has_landed(story):
    story.both_legs()
    story.prefill_finishes(0, aborted=False)
    story.write_ends(0, succeeded=True, notified=True)
    story.talk()
    story.time_passes(20, "both", decode_steps=False)
    story.decode_sees_the_notification(0)
    assert story.outcomes == [Outcome.WRITTEN]


def test_decode_shakes_hands_anew_only_if_prefill_never_got_its_handshake(story):
    for handoff, failure in (("a", Outcome.WRITE_FAILED), ("b", Outcome.UNREACHABLE)):
        assert not story.reconnects
        story.both_legs(handoff=handoff)
        story.prefill_finishes(0, aborted=False)
        story.prefill.write_ended(handoff, story.writes.pop().number, failure, story.now)
        story.settle_effects()
        story.talk()
    assert story.reconnects == [story.prefill_id]


def test_a_request_that_decode_rejects_after_its_client_left_is_counted_once(story):
    story.both_legs()
    story.client_leaves_decode(0)
    story.decode_rejects_a_leg("a")
    story.talk()
    assert (story.outcomes, +story.pinned) == ([Outcome.CANCELLED], {})


def test_a_follow_up_turn_that_queues_on_decode_renews_its_lease(story):
    story.decode_leg_arrives("a", PROMPT, quiet=True)
    assert not story.network
    story.prefill_leg_arrives("a", PROMPT)
    story.prefill_finishes(0, aborted=False)
    for _ in range(4 * LEASE):
        story.time_passes(1, "both")
        story.talk()
    assert len(story.prefill_pinned) == PROMPT_BLOCKS


def test_peers_of_the_last_release_and_of_later_ones_are_read_and_are_sent_only_what_they_know():
    peers, old, new = Peers(DECODE), Peer("old", "old", 1, 1), Peer("new", "new", 1, 1)
    last_release = msgspec.to_builtins(Envelope(old, Container(), DECODE, Ping(), OLDEST_VERSION))
    later = msgspec.to_builtins(Envelope(new, Container(), DECODE, Ping(), PROTOCOL_VERSION + 1)) | {"unheard_of": 1}
    for fields in (last_release, later):
        assert peers.open(msgspec.convert(fields, Envelope)).is_ours
    assert [peers.understands(peer, Cached("a", 1, None)) for peer in (old, new)] == [False, True]
    assert peers.understands(old, Advancing("a", 1))


def test_a_decode_that_is_full_keeps_its_kv_for_many_leases(story):
    story.both_legs(registered=False)
    story.prefill_finishes(0, aborted=False)
    for _ in range(4 * LEASE):
        story.time_passes(1, "both")
        story.talk()
    story.decode_advances(0)
    story.decode_advances(0)
    story.talk()
    assert len(story.writes) == 1


def test_prefill_lets_go_when_decode_never_asks(story):
    story.prefill_leg_arrives("a", PROMPT)
    story.prefill_finishes(0, aborted=False)
    story.time_passes(LEASE + 1, "both")
    assert not story.prefill_pinned


@pytest.mark.parametrize("fault", [Outcome.MISMATCH, Outcome.ABORTED, Outcome.WRITE_FAILED])
def test_decode_is_told_at_once(story, fault):
    story.both_legs(OTHER_PROMPT if fault is Outcome.MISMATCH else PROMPT)
    story.prefill_finishes(0, aborted=fault is Outcome.ABORTED)
    if story.writes:
        story.write_ends(0, succeeded=False, notified=False)
    story.talk()
    assert (story.outcomes, story.waiting(), +story.pinned, story.prefill_pinned) == ([fault], [], {}, {})


def test_a_silent_prefill_leaves_blocks_quarantined_until_it_confirms(story):
    story.both_legs()
    story.client_leaves_decode(0)
    story.time_passes(1e6, "decode")
    story.network.clear()
    assert (story.decode.quarantined_blocks(story.now), story.decode.is_busy(story.now)) == (PROMPT_BLOCKS, False)
    story.time_passes(1, "decode")
    story.talk()
    assert not +story.pinned


def test_a_prefill_that_never_made_an_offer_costs_no_quarantine(story):
    story.decode_leg_arrives("a", PROMPT)
    story.decode_advances(0)
    story.decode_advances(0)
    story.client_leaves_decode(0)
    assert not +story.pinned


def test_a_new_engine_at_the_address_frees_what_the_old_one_could_write(story):
    story.both_legs()
    story.prefill_restarts_at_the_same_address()
    story.time_passes(0.5, "decode")
    story.talk()
    assert (story.outcomes, +story.pinned) == ([Outcome.PEER_GONE], {})


def test_a_stalled_write_is_quarantined_on_prefill_and_holds_up_no_drain(story):
    story.both_legs()
    story.prefill_finishes(0, aborted=False)
    assert story.prefill.is_busy(story.now)
    story.time_passes(LEASE + 1, "prefill")
    assert (story.prefill.quarantined_blocks(story.now), story.prefill.is_busy(story.now)) == (PROMPT_BLOCKS, False)


def test_a_report_from_kubernetes_names_only_the_process_of_that_container():
    peers = Peers(DECODE)
    old, new, other = (Peer(name, name, 1, 1) for name in ("old", "new", "other"))
    for peer, container in {
        old: Container("pod", 50),
        new: Container("pod", 104),
        other: Container("pod2", 50),
    }.items():
        peers.open(Envelope(peer, container, DECODE, Ping(), PROTOCOL_VERSION))
    assert peers.ended_with("pod", finished_at=100) == [old]


def test_a_prefill_endpoint_that_spans_pods_is_gone_only_when_each_of_them_has_ended():
    old, new = (Peer(name, "host", 1, 2) for name in ("old", "new"))

    def knowing_it():
        peers = Peers(DECODE)
        peers.open(Envelope(old, Container("first", 50, ("second",)), DECODE, Ping(), PROTOCOL_VERSION))
        return peers

    def not_me(peers, second_pod):
        return peers.open(
            Envelope(new, Container("first", 200, (second_pod,)), DECODE, NotMe(old), PROTOCOL_VERSION)
        ).gone

    peers = knowing_it()
    assert (peers.ended_with("first", 100), peers.ended_with("second", 100)) == ([], [old])
    assert not_me(knowing_it(), "second") == old  # both pods run newer containers
    peers = knowing_it()
    assert not_me(peers, "replacement") is None  # the pod that it replaces may run on, on a lost node
    assert peers.ended_with("second", 100) == [old]

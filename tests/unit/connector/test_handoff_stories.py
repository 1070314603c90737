"""That the protocol also makes progress, and promptly. The property test shows only that it is safe, and ends."""

import pytest

from kvpush_connector.handoff.effects import Ended
from kvpush_connector.handoff.messages import Container, Envelope, Outcome, Peer, Ping
from kvpush_connector.handoff.peers import Peers
from tests.unit.connector.test_handoff_properties import DECODE, LEASE, OTHER_PROMPT, PROMPT, PROMPT_BLOCKS, World


class Story(World):
    def __init__(self):
        super().__init__()
        self.outcomes = []

    def settle_effects(self):
        self.outcomes += [effect.outcome for effect in self.decode.effects if isinstance(effect, Ended)]
        super().settle_effects()

    def talk(self):
        while self.network:
            self.deliver(0, repeat=False)

    def both_legs(self, prefill_prompt=PROMPT, registered=True):
        self.decode_leg_arrives("a", PROMPT)
        self.prefill_leg_arrives("a", prefill_prompt)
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
        peers.open(Envelope(peer, container, DECODE, Ping()))
    assert peers.ended_with("pod", finished_at=100) == [old]

"""What a silent prefill endpoint can hold of decode's cache is bounded by decode itself."""

from hypothesis import given
from hypothesis import strategies as st

from kvpush_connector.engine.receive_limit import ReceiveLimit, Verdict
from kvpush_connector.handoff.decode import DecodeHandoff
from kvpush_connector.handoff.effects import count_blocks
from kvpush_connector.handoff.messages import Peer, Prompt

CACHE = 1000  # in blocks of one token
FIRST, SECOND = (Peer(name, "host", 1, 1) for name in ("first", "second"))


def asking(peer, tokens):
    """Prefill offered it a ticket at the time 0."""
    return DecodeHandoff(peer, Prompt(tokens, b""), "", 0, offered_at=0)


def step(receives):
    limit = ReceiveLimit(CACHE, receives)
    for each in receives:
        if each.blocks is None and limit.judge(each, each.prompt.tokens) is Verdict.ADMIT:
            each.blocks = (range(each.prompt.tokens),)
            limit.add(each.prefill, each.prompt.tokens)
    return [each.blocks is not None for each in receives]


def held_after_silence(asked, chance):
    """Routers give the requests up one at a time, and decode takes a step after each."""
    receives = [asking(*each) for each in asked]
    step(receives)
    while waiting := [each for each in receives if each.blocks and not each.given_up]:
        chance.choice(waiting).given_up_at = 1
        step(receives)
    return sum(count_blocks(each.blocks) for each in receives)


@given(st.lists(st.integers(1, CACHE), min_size=1), st.randoms())
def test_a_silent_peer_holds_a_quarter_of_the_cache_or_else_one_prompt(sizes, chance):
    assert 0 < held_after_silence([(FIRST, size) for size in sizes], chance) <= max(CACHE / 4, sizes[0])


@given(st.lists(st.tuples(st.sampled_from([FIRST, SECOND]), st.integers(1, CACHE // 5))), st.randoms())
def test_two_silent_peers_still_hold_no_more_than_half(asked, chance):
    assert held_after_silence(asked, chance) <= CACHE / 2


def test_short_prompts_do_not_pass_a_long_one_but_another_peers_do():
    receives = [asking(FIRST, 100), asking(FIRST, 900), asking(FIRST, 10), asking(SECOND, 10)]
    assert step(receives) == [True, False, False, True]
    assert step(receives[1:]) == [True, False, True]


def test_a_peer_whose_blocks_have_leaked_is_used_again_once_it_answers_but_never_for_enough_to_starve():
    step([leaked := asking(FIRST, 300)])
    leaked.given_up_at, new = 1, asking(FIRST, 100)
    assert step([leaked, new]) == [True, False]
    new.offered_at = 2
    assert ReceiveLimit(CACHE, [leaked]).judge(new, 200) is Verdict.REFUSE
    assert step([leaked, new]) == [True, True]

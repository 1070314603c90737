"""Either end of a move is killed while its writes are under way, on a link that is paced to take seconds."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvpush_connector.contract import Role
from kvpush_lab.hardware.paced_model import ProfiledModel
from kvpush_lab.hardware.profiles import PACED
from kvpush_lab.legs import moved_from
from kvpush_lab.processes import wait_until
from kvpush_lab.stack import ENGINE_START_SECONDS
from tests.support.asking import complete, fresh_prompt, kv_use, moved_tokens, quarantined

pytestmark = pytest.mark.qualify

MODEL, TOKENS = ProfiledModel(replace(PACED, push_seconds_per_token=1e-3)), 3840


@pytest.fixture(scope="module")
def ends(stack):
    lender, borrower = stack.start_engine(Role.DECODE, MODEL), stack.start_engine(Role.PREFILL, MODEL)
    stack.wait_for_engines()
    return SimpleNamespace(lender=lender, borrower=borrower)


def begin_move(pool, ends):
    """Returns the right answer, and the borrower's."""
    expected, _ = complete(ends.lender.url, prompt := [*fresh_prompt(TOKENS), 100])
    answer = pool.submit(complete, ends.borrower.url, prompt, kv_transfer_params=moved_from(ends.lender.url))
    wait_until(lambda: kv_use(ends.lender.url) and kv_use(ends.borrower.url), "both ends to pin", interval=0.02)
    return expected, answer


def move_whole(ends):
    with ThreadPoolExecutor(1) as pool:
        before, (expected, answer) = moved_tokens(ends.borrower.url), begin_move(pool, ends)
    assert (answer.result()[0], moved_tokens(ends.borrower.url) - before) == (expected, TOKENS)


def test_the_lender_frees_its_blocks_and_lends_again_after_a_borrower_is_killed(stack, ends):
    move_whole(ends)
    with ThreadPoolExecutor(1) as pool:
        begin_move(pool, ends)
        ends.borrower.restart()
    stack.wait_for_engines()
    wait_until(lambda: not kv_use(ends.lender.url), "the lender's cache to empty", 60)
    move_whole(ends)


def test_the_borrower_computes_the_right_answer_after_a_lender_is_killed_and_reuses_no_block_until_that_is_proved(ends):
    with ThreadPoolExecutor(1) as pool:
        expected, answer = begin_move(pool, ends)
        ends.lender.daemon.kill()
    assert answer.result()[0] == expected
    wait_until(lambda: quarantined(ends.borrower.url) == TOKENS // 64, "the blocks to be in quarantine", 5)
    ends.lender.start()
    wait_until(lambda: not kv_use(ends.borrower.url), "its successor to end the quarantine", ENGINE_START_SECONDS)

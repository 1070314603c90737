"""Trials, and the search for a rate."""

from dataclasses import replace
from statistics import fmean

import pytest

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.goodput import Objectives
from kvpush_capacity.rate_search import RateSearch
from kvpush_capacity.traces.load import Load
from kvpush_capacity.traces.requests import Span, TracedRequest
from kvpush_capacity.traces.sessions import trace_of
from kvpush_capacity.traces.synthetic import synthetic_sessions
from kvpush_capacity.trial import draw_trial

AIMS = Objectives()
AGENTS = Load.of("agents", trace_of([replace(it, turns=it.turns[:12]) for it in synthetic_sessions(6)], 1))


@pytest.mark.parametrize("guess", [0.5, 7, 60])
def test_the_search_finds_where_nine_in_ten_are_on_time(guess):
    assert RateSearch(guess, 2, 1.1).run(lambda rate: min(1, 1.9 - rate / 7)) == pytest.approx(7, rel=0.01)


def test_a_search_that_never_passes_gives_nothing_and_one_that_never_fails_gives_its_last_rate():
    assert [RateSearch(1, 2, 1.1, 3).run(lambda _, met=met: met) for met in (0, 1)] == [0, 8]


def test_a_trial_keeps_the_bursts_and_has_sizes_from_all_over_the_load():
    load = Load.of("day", [TracedRequest(n // 10 * 60 + n % 10, 100 if n < 2000 else 900, 9) for n in range(4000)])
    trial = draw_trial(load, AIMS, 4, 64, seed=1)
    gaps = sorted(b.at - a.at for a, b in zip(trial.requests, trial.requests[1:], strict=False))
    assert len(trial.requests) == 256 and gaps[-1] == pytest.approx(51 * gaps[115], rel=0.2)
    assert fmean(each.prompt_tokens for each in trial.requests) == pytest.approx(500, rel=0.1)
    assert all(16 <= trial.requests[place].at <= 64 - 6.4 for place in trial.counted)
    assert trial == draw_trial(load, AIMS, 4, 64, seed=1) != draw_trial(load, AIMS, 4, 64, seed=2)


@pytest.mark.parametrize(
    "time_of", [lambda n: n + 86_400 * (n // 500), lambda n: n // 500 * 60], ids=["nights", "minutes"]
)
def test_long_lulls_and_a_coarse_clock_make_no_bursts(time_of):
    load = Load.of("days", [TracedRequest(time_of(n), 100, 9) for n in range(2000)])
    for seed in range(8):
        assert len(draw_trial(load, AIMS, 10, 60, seed).counted) == pytest.approx(0.65 * 600, rel=0.15)


def test_a_load_that_is_too_short_is_repeated_with_other_words_but_the_same_system_prompt():
    load = Load.of("few", [TracedRequest(0, 900, 9, (Span(0, 512), Span(1 + n, 256))) for n in range(50)])
    requests = draw_trial(load, AIMS, 10, 40, seed=1).requests
    assert len({each.spans[0] for each in requests}) == 1 and len({each.spans[1] for each in requests}) == 400
    assert len({each.at for each in requests}) == 400  # though the load gave them all one time


@pytest.mark.parametrize("rate", [0.5, 5])
def test_sessions_are_met_in_the_middle_of_their_lives_with_their_history_sent_first(rate):
    trial = draw_trial(AGENTS, AIMS, rate, 200, seed=1)
    assert len(trial.requests) == 200 * rate and all(0 <= each.at < 200 for each in trial.requests)
    known = {span for each in trial.history for span in each.spans}
    new_tokens = sum(span.tokens for span in {span for each in trial.requests for span in each.spans} - known)
    assert new_tokens == pytest.approx(trial.new_tokens, rel=0.05)
    assert new_tokens == pytest.approx(len(trial.requests) * AGENTS.new_tokens, rel=0.4)
    assert sum(each.pause is None for each in trial.history_for(3)) == 3


def test_requests_beyond_the_context_are_left_out_and_counted_unless_most_are():
    load = Load.of("chat", [TracedRequest(n, 1000 * n, 1) for n in range(1, 11)])
    assert "without 2 requests" in str(load.within(9000))
    with pytest.raises(CapacityError, match=r"70% of the requests of chat are longer .* 4,096 tokens"):
        load.within(4096)

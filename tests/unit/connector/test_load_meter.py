"""What an endpoint reports of its work, and how it learns its pace."""

from types import SimpleNamespace

import pytest

from kvpush_connector.engine.load_meter import LoadMeter
from kvpush_connector.engine.pace import Pace, Step
from kvpush_connector.load_report import MOST_STREAMS, Stream
from kvpush_connector.step_time import attention_pairs
from kvpush_lab.hardware.profiles import Profile

MIXED = [(20, 0)] * 5 + [(512, 492), (20, 0), (300, 280), (512, 492), (100, 80)] + [(20, 0)] * 5
STEPS = [Step(*each) for each in MIXED * 8]


@pytest.mark.parametrize("at_once", [1, 2], ids=["sync", "async"])
def test_the_pace_is_learned_from_mixed_steps(at_once):
    pace, now = Pace(), 0.0
    for step in STEPS[:at_once]:
        pace.step_scheduled(step, now)
    for number, (tokens, *_) in enumerate(STEPS):
        pace.step_ended(now := now + 0.03 + 0.00015 * tokens)
        for step in STEPS[number + at_once :][:1]:
            pace.step_scheduled(step, now)
    assert (pace.light.line().at(0), pace.heavy.line().at(0)) == pytest.approx((0.03, 0.00015), rel=0.01)


@pytest.mark.parametrize("profile", Profile)
def test_long_prompts_and_long_contexts_are_predicted_within_the_margin(profile):
    hardware, pace, now = profile.hardware, Pace(), 0.0

    def run(step):
        nonlocal now
        pace.step_scheduled(step, now)
        pace.step_ended(now := now + seconds_of(step))

    def seconds_of(step):
        return hardware.step.mean_seconds(step.tokens, step.context_tokens, step.pairs)

    def chunk(position):
        return Step(8192, 8192, 0, attention_pairs(position, 8192))

    for length in (8_192, 100_000, 30_000):
        for position in range(0, length, 8192):
            run(chunk(position))
        for _ in range(40):
            run(Step(4, 0, 4 * length))
    light, heavy = pace.light.line(), pace.heavy.line()
    for context in (4_000, 400_000):
        assert light.at(context) + 4 * heavy.at(0) == pytest.approx(seconds_of(Step(4, 0, context)), rel=0.08)
    for position in (0, 120_000):
        assert light.at(0) + 8192 * heavy.at(position + 4096) == pytest.approx(seconds_of(chunk(position)), rel=0.08)


def test_idle_time_and_one_step_that_compiles_do_not_count():
    pace = Pace()
    assert pace.heavy.line() is None
    for number, seconds in enumerate([9, *[0.1] * 9]):
        pace.step_scheduled(Step(1000, 1000), 60 * number)
        pace.step_ended(60 * number + seconds)
    assert (pace.light.line(), pace.heavy.line().at(0)) == (None, pytest.approx(1e-4))


def test_a_first_light_step_that_compiles_does_not_hide_the_time_of_prompts():
    """A prefill engine may have no second one for minutes."""
    pace = Pace()
    for number, (tokens, seconds) in enumerate([(8, 5), (1000, 0.1), (1000, 0.1)]):
        pace.step_scheduled(Step(tokens, tokens), 10 * number)
        pace.step_ended(10 * number + seconds)
    assert (pace.light.line(), pace.heavy.line().at(0)) == (None, pytest.approx(1e-4))


def arrive(meter, name, tokens, answers=True, receives=False):
    request = SimpleNamespace(id=name, prompt_tokens=tokens, finished_tokens=0, output_tokens=0)
    meter.request_arrived(request, answers, receives)
    return request


def compute(meter, request, tokens, now=0):
    meter.room_given(request.id, False)
    meter.step_scheduled({request.id: tokens}, now)
    request.finished_tokens, request.output_tokens = request.prompt_tokens, 1
    meter.step_ended(now)


def test_a_stand_in_tells_others_prompts_from_those_that_it_will_answer():
    meter = LoadMeter()
    arrive(meter, "leg", 700, answers=False)
    arrive(meter, "own", 300, receives=True)
    report = meter.report(0, 0)
    assert (report.held_tokens, report.prefill_leg_tokens, report.coming_streams) == (1000, 700, 1)


def test_each_kind_of_request_counts_for_what_it_needs():
    meter = LoadMeter()
    leg, _, _ = (
        arrive(meter, "leg", 1000, answers=False),
        arrive(meter, "whole", 200),
        arrive(meter, "kv", 30, receives=True),
    )
    meter.room_given("leg", False)
    leg.finished_tokens = 400
    report = meter.report(1000, 0)
    assert (report.prompt_tokens, report.held_tokens, report.coming_streams, report.streams) == (800, 1230, 2, 0)
    for name in ("leg", "whole", "kv"):
        meter.request_ended(name)
    report = meter.report(0, 0)
    assert (report.prompt_tokens, report.held_tokens, report.coming_streams, report.totals.answers) == (0, 0, 0, 0)


def test_a_report_has_a_bounded_sample_of_the_streams_and_counts_them_all():
    meter = LoadMeter()
    for n in range(100):
        compute(meter, request := arrive(meter, str(n), 10), 10, now=1)
        request.output_tokens = 6
    meter.request_ended("0")
    report = meter.report(0, 3)
    assert report.some_streams == (Stream(5, 2),) * MOST_STREAMS
    assert (report.streams, report.totals.answer_tokens, report.totals.answers) == (99, 500, 1)


def test_a_waiting_prompt_is_expected_to_hit_the_cache_as_the_last_ones_did():
    meter = LoadMeter()
    for n in range(10):
        compute(meter, arrive(meter, str(n), 1000), 100)
    arrive(meter, "waiting", 5000)
    assert meter.report(0, 0).prompt_tokens == pytest.approx(500, rel=0.01)

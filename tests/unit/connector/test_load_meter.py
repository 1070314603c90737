"""What an endpoint reports of its work, and how it learns its pace."""

from types import SimpleNamespace

import pytest

from kvpush_connector.engine.load_meter import LoadMeter
from kvpush_connector.engine.pace import Pace
from kvpush_connector.load_report import MOST_STREAMS, Stream

STEPS = [(20, 0)] * 5 + [(512, 492), (20, 0), (300, 280), (512, 492), (100, 80)] + [(20, 0)] * 5


@pytest.mark.parametrize("at_once", [1, 2], ids=["sync", "async"])
def test_the_pace_is_learned_from_mixed_steps(at_once):
    pace, now = Pace(), 0.0
    for step in STEPS[:at_once]:
        pace.step_scheduled(*step, now)
    for number, (tokens, _) in enumerate(STEPS):
        pace.step_ended(now := now + 0.03 + 0.00015 * tokens)
        for step in STEPS[number + at_once :][:1]:
            pace.step_scheduled(*step, now)
    assert pace.estimate() == pytest.approx((0.03, 0.00015))


def test_idle_time_and_one_step_that_compiles_do_not_count():
    pace = Pace()
    assert pace.estimate() == (None, None)
    for number, seconds in enumerate([9, *[0.1] * 9]):
        pace.step_scheduled(1000, 1000, 60 * number)
        pace.step_ended(60 * number + seconds)
    assert pace.estimate() == (None, pytest.approx(1e-4))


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

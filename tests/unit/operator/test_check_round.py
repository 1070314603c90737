"""Which engines a check asks, and what it makes of those that give no answer. tests/engines asks real ones."""

from types import SimpleNamespace

import pytest

from kvpush_common.verify.engines import EngineFailed
from kvpush_connector.contract import Role
from kvpush_operator.api.rollout import Check
from kvpush_operator.runtime import check_round
from kvpush_operator.runtime.check_round import TRIES, CheckRound


def engine(name, zone="a"):
    return SimpleNamespace(name=name, run=name, zone=zone)


@pytest.mark.parametrize(("silent", "has_passed"), [("old", True), ("new", False)])
async def test_only_the_new_engines_silence_fails_its_answers(monkeypatch, silent, has_passed):
    async def compare(_check, *engines):
        if silent in (each.name for each in engines):
            raise EngineFailed(f"{silent} gave no answer.")

    checks, trial = CheckRound(None, None), SimpleNamespace(latest=SimpleNamespace(number=2))
    monkeypatch.setattr(check_round, "engines_to_compare", lambda _: (engine("old"), engine("new")))
    monkeypatch.setattr(checks, "_find_wrong_answers", compare)
    verdicts = [(await checks._ask_engines(trial, Check.ANSWERS)).has_passed for _ in range(TRIES)]
    assert verdicts == [*[None] * (TRIES - 1), has_passed]


@pytest.mark.parametrize(("zones", "chosen"), [("ba", "d1"), ("bc", "d0")])
def test_the_first_pair_is_within_a_zone_if_it_can_be(zones, chosen):
    engines = {Role.PREFILL: [engine("p")], Role.DECODE: [engine(f"d{n}", zone) for n, zone in enumerate(zones)]}
    trial = SimpleNamespace(latest=None, serving=lambda _, roles: engines[roles[0]])
    assert [each.name for each in check_round._first_pair(trial)] == ["p", chosen]

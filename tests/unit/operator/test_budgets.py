import pytest

from kvpush_connector.contract import Role
from kvpush_operator.api.resource import read_inference
from kvpush_operator.plan.budgets import must_stay
from kvpush_operator.plan.engine_sets import EngineSet
from kvpush_operator.plan.problems import Problem
from kvpush_operator.revisions import revision
from tests.support.resources import resource


def least(size, old, new, stuck="", **spec):
    """Both roles look alike. In `old` and `new`, R is a ready engine. `stuck` names the revisions with a stuck pod."""
    spec = read_inference(resource(prefill={"replicas": size}, decode={"replicas": size}, **spec)).spec
    sets, problems = [], []
    for role in Role:
        for name, pattern in (("old", old), ("new", new)):
            hashed = revision(spec, role) if name == "new" else name
            sets.append(EngineSet(role, hashed, name, tuple(letter == "R" for letter in pattern)))
            problems += [Problem("Any", "", role, hashed)] * (name in stuck)
    return must_stay(spec, sets, problems)


@pytest.mark.parametrize(
    ("size", "old", "new", "stuck", "each_role"),
    [
        (4, "", "RRRR", "", None),
        (4, "", "RRRu", "", None),
        (4, "", "RRRu", "new", 1),
        (4, "RRR", "u", "", 3),
        (4, "RRR", "u", "new", 2),
        (4, "RRu", "u", "new", 2),
        (4, "RRu", "u", "old new", 1),
        (4, "Ru", "RR", "old", 3),
        (2, "RR", "u", "new", 1),
        (4, "RRRR", "uuuu", "new", 3),
    ],
    ids=[
        "settled",
        "within the grace period",
        "no room for a replacement",
        "a rollout",
        "a broken revision lifts nothing",
        "nor does it after a blip",
        "the old revision is stuck itself",
        "nor does an old revision lift the new one's",
        "nor a pod that fits no node",
        "nor a broken surge",
    ],
)
def test_only_a_revisions_own_stuck_pod_lifts_a_budget_and_never_to_nothing(size, old, new, stuck, each_role):
    assert least(size, old, new, stuck) == (dict.fromkeys(Role, each_role) if each_role else {})


def test_the_last_old_pair_may_be_drained_one_at_a_time_unless_requests_would_then_fail():
    assert least(2, "R", "u", "new") == {"engines": 1}
    assert least(2, "R", "u", "new", router={"fallbackPolicy": "Fail"}) == dict.fromkeys(Role, 1)


@pytest.mark.parametrize(("now", "left"), [("00:00:10", 590), ("00:10:00", 0)])
def test_a_pod_is_stuck_only_after_the_grace_period(now, left):
    assert Problem("Any", "", since="2026-01-01T00:00:00Z").seconds_until_stuck(600, f"2026-01-01T{now}Z") == left

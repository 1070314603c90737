import pytest

from kvpush_connector.contract import Role
from kvpush_operator.api.resource import read_inference
from kvpush_operator.api.status import AutoscalingStatus
from kvpush_operator.plan.counts import as_it_should_run, note_of, winning_count
from kvpush_operator.plan.observed import Observed
from kvpush_operator.revisions import revision
from kvpush_operator.views.workloads import InferenceRole
from tests.support.resources import resource


def scale(noted, replicas):
    return InferenceRole.parse({"metadata": {"annotations": note_of(noted)}, "spec": {"replicas": replicas}})


@pytest.mark.parametrize(
    ("before", "scaled_to", "now", "count"),
    [(2, 5, 2, 5), (2, 5, 3, 3), (None, 5, None, 5), (None, 5, 1, 1), (2, 0, 2, 0), (2, 5, None, 5), (2, 2, None, 1)],
)
def test_the_last_to_set_a_count_wins(before, scaled_to, now, count):
    assert winning_count(now, scale(before, scaled_to)) == count


def test_an_object_from_before_the_notes_gets_the_specs_count():
    assert winning_count(2, InferenceRole.parse({"metadata": {}, "spec": {"replicas": 7}})) == 2


def test_a_count_keeps_to_the_limits_changes_no_revision_and_yields_to_suspend():
    observed = Observed([], [], scales={Role.DECODE: scale(None, 256)})
    written = read_inference(resource(decode={"parallelism": {"data": 8}}))
    spec = as_it_should_run(written, observed).spec
    assert (spec.desired(Role.PREFILL), spec.desired(Role.DECODE), spec.router.replicas) == (1, 64, 2)
    assert all(revision(spec, role) == revision(written.spec, role) for role in Role)
    assert not as_it_should_run(read_inference(resource(suspend=True)), observed).spec.desired(Role.DECODE)


def counts_of(status, scales=None, **spec):
    observed = Observed([], [], scales=scales or {}, autoscaling=AutoscalingStatus(**status))
    counted = as_it_should_run(read_inference(resource(**spec)), observed).spec
    return tuple(map(counted.desired, Role))


def test_an_autoscaled_role_starts_from_its_count_and_then_has_the_autoscalers_within_the_limits():
    role = {"replicas": 3, "autoscaling": {"minReplicas": 2, "maxReplicas": 6}}
    assert counts_of({}, decode=role) == (1, 3)
    assert counts_of({}, {Role.DECODE: scale(3, 5)}, decode=role) == (1, 5)
    assert counts_of({"prefill": 9, "decode": 4}, {Role.DECODE: scale(3, 5)}, decode=role) == (1, 4)
    assert [counts_of({"decode": count}, decode=role)[1] for count in (1, 9)] == [2, 6]
    assert counts_of({"decode": 6}, {Role.PREFILL: scale(None, 3)}, decode=role, autoscaling={"maxGPUs": 7}) == (3, 4)
    noted = InferenceRole.parse({"metadata": {"annotations": note_of(3, autoscaled_to=5)}, "spec": {"replicas": 5}})
    assert counts_of({}, {Role.DECODE: noted}, decode=role) == (1, 5)
    with_it, without = (read_inference(resource(decode=each)).spec for each in (role, {}))
    assert revision(with_it, Role.DECODE) == revision(without, Role.DECODE)


def test_sleep_takes_both_roles_to_zero_only_while_the_spec_allows_it():
    assert counts_of({"state": "Asleep"}, decode={"replicas": 2}, autoscaling={"idleSecondsToZero": 9}) == (0, 0)
    assert counts_of({"state": "Waking"}, decode={"replicas": 2}, autoscaling={"idleSecondsToZero": 9}) == (1, 2)
    assert counts_of({"state": "Asleep"}, decode={"replicas": 2}) == (1, 2)

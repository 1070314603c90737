"""What the status says of engines that run, and yet cannot serve, or cannot hand KV to each other."""

from dataclasses import replace

import msgspec
import pytest

from kvpush_common.plan import PairState, PlannedPair, plan_of
from kvpush_operator.api.resource import read_inference
from kvpush_operator.plan.engine_sets import rollout_goals
from kvpush_operator.plan.reachability import Reachability
from kvpush_operator.plan.rollout import next_step
from kvpush_operator.views.pods import PodStatus
from tests.support.running import running, status_of, tensors, verdicts


def test_engines_that_cannot_pair_are_not_ready():
    assert verdicts(tensors(4, 4), running(tensors(4, 4))) == [("True", "Serving"), ("False", "AsExpected")]
    refused = [("False", "IncompatibleEngines"), ("True", "IncompatibleEngines")]
    assert verdicts(tensors(4, 8), running(tensors(4, 8))) == refused


def test_a_rollout_to_engines_that_cannot_pair_stops_and_the_old_ones_serve_on():
    old, new = tensors(4, 4, replicas=2), tensors(4, 8, replicas=2)
    observed, goals = running(old, new), rollout_goals(read_inference(new).spec)
    assert verdicts(new, observed) == [("True", "Serving"), ("True", "IncompatibleEngines")]
    (kept,) = (g for g in next_step(observed.sets_for_rollout(goals), goals) if g.revision != goals[g.role].revision)
    assert kept.replicas >= 1


@pytest.mark.parametrize(
    ("seconds_per_token", "ready"), [(None, ("False", "NoWorkingPair")), (1e-4, ("True", "Serving"))]
)
def test_pairs_that_have_failed_from_the_start_are_not_ready(seconds_per_token, ready):
    plan = plan_of({("p", "d"): PlannedPair(1, PairState.FAILING, seconds_per_token=seconds_per_token)})
    assert verdicts(tensors(1, 1), replace(running(tensors(1, 1)), plan=plan))[0] == ready


ONE_EACH = tensors(1, 1)


def without(role, observed):
    return replace(observed, pods=[pod for pod in observed.pods if pod.role != role])


def test_ready_pods_are_not_enough_if_every_router_refuses():
    observed = running(ONE_EACH)
    heard = frozenset(pod.uid for pod in observed.pods)
    refusing = replace(observed, reachability=Reachability({"a": "No engine.", "b": "No engine."}, heard))
    assert verdicts(ONE_EACH, refusing) == [("False", "RoutersRefuse"), ("False", "AsExpected")]
    assert verdicts(ONE_EACH, refusing, has_served=True) == [("False", "RoutersRefuse"), ("True", "NotServing")]
    one_refuses = replace(refusing, reachability=Reachability({"a": None, "b": "No engine."}, heard))
    assert verdicts(ONE_EACH, one_refuses) == [("True", "Serving"), ("True", "RouterRefuses")]


def test_routers_whose_probe_fails_because_they_refuse_have_their_reason_shown():
    observed = running(ONE_EACH)
    pods = [msgspec.structs.replace(pod, status=PodStatus()) if pod.is_router else pod for pod in observed.pods]
    refusing = replace(
        observed, pods=pods, reachability=Reachability({"a": "No key."}, frozenset(pod.uid for pod in pods))
    )
    assert not refusing.serving_routers
    assert verdicts(ONE_EACH, refusing)[0] == ("False", "RoutersRefuse")


def test_silent_engines_are_an_outage_that_names_their_node_while_kubernetes_still_calls_them_ready():
    observed = running(ONE_EACH)
    observed = replace(observed, reachability=Reachability(silent=frozenset(engine.uid for engine in observed.engines)))
    assert verdicts(ONE_EACH, observed, True) == [("False", "WaitingForEngines"), ("True", "PodUnreachable")]
    assert "node node-7" in status_of(ONE_EACH, observed, True).condition("Degraded").message


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("Local", [("True", "ServingUnsplit"), ("True", "RoleUnavailable")]),
        ("Fail", [("False", "NoPair"), ("True", "NotServing")]),
    ],
)
def test_one_role_alone_serves_only_if_the_policy_lets_it(policy, expected):
    manifest = ONE_EACH | {"spec": ONE_EACH["spec"] | {"router": {"fallbackPolicy": policy}}}
    assert verdicts(manifest, without("prefill", running(manifest)), has_served=True) == expected


def test_the_last_step_of_a_rollout_is_not_degraded():
    loading = without("decode", running(ONE_EACH, have_served=False))
    assert verdicts(ONE_EACH, loading, has_served=True) == [("True", "ServingUnsplit"), ("False", "AsExpected")]


def test_a_resume_is_a_start_and_no_outage():
    suspended = ONE_EACH | {"spec": ONE_EACH["spec"] | {"suspend": True}}
    status = status_of(suspended, running(suspended), has_served=True)
    assert (status.has_served, status.holds("Degraded")) == (None, False)

"""When a broken revision is scaled to zero, so that an old engine can come back."""

import pytest

from kvpush_common import labels
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import read_inference
from kvpush_operator.plan.engine_sets import Goal
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.preemption import hold_for_old_engines, sparing_old_engines
from kvpush_operator.plan.problems import find_problems
from kvpush_operator.plan.rollout import next_step
from kvpush_operator.revisions import revision
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet
from tests.support.resources import resource

FAILING = {"containerStatuses": [{"name": "vllm", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]}


def unscheduled(message):
    return {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]}


NO_ROOM = unscheduled("0/2 nodes are available: 1 Insufficient nvidia.com/gpu, 1 node(s) were unschedulable.")


LOADING_AGAIN = {
    "containerStatuses": [
        {"name": "vllm", "state": {"running": {}}, "lastState": {"terminated": {"reason": "OOMKilled"}}}
    ]
}
READY = {"conditions": [{"type": "Ready", "status": "True"}]}
SPEC = read_inference(resource()).spec


def at(time):
    return f"2026-01-01T{time}:00Z"


def observe(waiting=NO_ROOM, failing=(FAILING,), made_at="10:00", marks=(), waiting_revision="old", peer=READY, new=()):
    """A prefill pod has waited since 10:05, beside a peer of its revision. The other sets have never served."""
    served = {labels.HAS_SERVED_ANNOTATION: "true"}
    sets, pods = [], []
    for name, role, hashed, annotations, statuses in (
        ("old", "prefill", waiting_revision, served, [(peer, "09:00"), (waiting, "10:05")]),
        ("decode", "decode", revision(SPEC, Role.DECODE), dict(marks), [(each, made_at) for each in failing]),
        *([("prefill", "prefill", "new", {}, [(each, made_at) for each in new])] if new else []),
    ):
        own = {"labels": {labels.ROLE: role, labels.REVISION: hashed}}
        sets.append({"metadata": own | {"name": name, "annotations": annotations}, "spec": {"replicas": len(statuses)}})
        for n, (status, time) in enumerate(statuses):
            metadata = own | dict.fromkeys(("name", "uid"), f"{name}-{n}") | {"creationTimestamp": at(time)}
            node = None if "Unschedulable" in str(status) else "node"
            pods.append({"metadata": metadata, "spec": {"nodeName": node}, "status": status})
    return Observed(list(map(StatefulSet.parse, sets)), list(map(Pod.parse, pods)))


def hold(now="10:07", **case):
    observed = observe(**case)
    return hold_for_old_engines(SPEC, observed, find_problems(observed), at(now))


def giving_way(now="10:07", **case):
    return [each.name for each in hold(now, **case).held]


def test_a_failing_set_gives_way_at_once():
    assert giving_way() == ["decode"]
    assert (hold().cause, hold().failing_since) == ("ImagePullFailed", {"decode": at("10:00")})
    assert [(each.replicas, each.stopping) for each in hold().applied_to(observe().engine_sets)] == [(2, 0), (0, 1)]


def test_the_other_roles_waiting_pod_goes_too_since_it_would_take_the_gpus_first():
    assert giving_way(new=[NO_ROOM]) == ["decode", "prefill"]
    assert giving_way(new=[LOADING_AGAIN]) == ["decode"]


def test_pods_that_crash_by_turns_are_spared_only_for_the_grace_period():
    assert giving_way(failing=[FAILING, LOADING_AGAIN]) == []
    assert giving_way("10:11", failing=[FAILING, LOADING_AGAIN]) == ["decode"]


def test_the_rollout_stops_no_old_engine_for_an_emptied_set_until_it_has_served():
    goals = {Role.PREFILL: Goal("new", "", 2), Role.DECODE: Goal(revision(SPEC, Role.DECODE), "", 1)}

    def old_engines_planned(marks):
        observed = observe(waiting=READY, failing=(), marks=marks)
        return next_step(observed.engine_sets, sparing_old_engines(goals, observed))[0].replicas

    failed = {labels.FAILING_SINCE_ANNOTATION: at("10:00")}
    assert old_engines_planned(failed) == 2
    assert old_engines_planned(failed | {labels.HAS_SERVED_ANNOTATION: "true"}) == old_engines_planned({}) == 1


def test_an_emptied_set_is_held_until_the_engine_has_a_node_or_a_minute_is_up():
    emptied = {"failing": (), "marks": {labels.GAVE_WAY_ANNOTATION: "2026-01-01T10:06:20Z"}}
    assert giving_way(**emptied) == ["decode"]
    assert (hold(**emptied).cause, hold(**emptied).seconds_left) == ("", 20)
    assert giving_way(waiting={}, **emptied) == []
    assert giving_way("10:08", **emptied) == []


def test_its_successor_counts_as_stuck_for_budgets_but_gives_way_only_after_a_grace_period_of_its_own():
    marks = {labels.GAVE_WAY_ANNOTATION: at("10:05"), labels.FAILING_SINCE_ANNOTATION: at("09:30")}
    successor = {"made_at": "10:06", "marks": marks}
    assert find_problems(observe(**successor))[0].since == at("09:30")
    assert giving_way("10:15", **successor) == []
    assert giving_way("10:16", **successor) == ["decode"]


def test_an_engine_of_the_current_revision_has_a_claim_only_in_an_outage():
    current = revision(SPEC, Role.PREFILL)
    assert giving_way(waiting_revision=current) == []
    assert giving_way(waiting_revision=current, peer=NO_ROOM) == ["decode"]


SPARED = {
    "it is loading": {"failing": [{}]},
    "it is loading again after a crash": {"failing": [LOADING_AGAIN]},
    "another of its pods is loading": {"failing": [FAILING, {}]},
    "it holds no GPU": {"failing": [NO_ROOM]},
    "its revision has served": {"marks": {labels.HAS_SERVED_ANNOTATION: "true"}},
    "nothing waits": {"waiting": {}},
    "its GPUs would not help": {"waiting": unscheduled("2 node(s) didn't match Pod's node affinity/selector.")},
}


@pytest.mark.parametrize("why", SPARED)
def test_no_other_set_is_stopped(why):
    assert giving_way("12:00", **SPARED[why]) == []

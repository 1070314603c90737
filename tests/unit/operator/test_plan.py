"""Whole stories, replayed through `plan` with no cluster."""

import contextlib

import pytest

from kvpush_common import labels
from kvpush_common.kube import KubeError
from kvpush_connector.contract import Role
from kvpush_operator.api.rollout import Check
from kvpush_operator.plan.repairs import DueRestart, Harm
from tests.support.paper_cluster import PaperCluster
from tests.support.resources import resource


def spec(prefill=2, decode=2, **more):
    return resource(prefill={"replicas": prefill}, decode={"replicas": decode}, **more)


def serving(observed):
    return [sum(each.role is role for each in observed.serving_engines) for role in Role]


def uids(cluster):
    return {pod.uid for pod in cluster.observed.pods}


@pytest.fixture
async def cluster():
    cluster = PaperCluster(spec())
    await cluster.run(6)
    assert serving(cluster.observed) == [2, 2]
    return cluster


async def test_a_rollout_replaces_every_engine_within_its_limits_and_always_leaves_a_pair(cluster):
    before = uids(cluster)
    cluster.edit(spec(engine={"image": "vllm:new"}))
    for observed in await cluster.run(20):
        keys = [{each.pods[0].pairing_key for each in observed.serving_engines if each.role is role} for role in Role]
        assert min(serving(observed)) >= 1 and set.intersection(*keys) and len(observed.engines) <= 4
    assert serving(observed) == [2, 2] and len(observed.stateful_sets) == 2 and not before & uids(cluster)


async def test_a_scale_up_adds_engines_and_restarts_none(cluster):
    before = uids(cluster)
    cluster.edit(spec(3, 5))
    assert serving((await cluster.run(5))[-1]) == [3, 5] and before < uids(cluster)
    assert [cluster.observed.scales[role].status.ready for role in Role] == [3, 5]


def refuse_new_engines(manifest):
    if "vllm:new" in str(manifest):
        raise KubeError(403, "a policy says no")


@pytest.mark.parametrize(
    "edit", [spec(), spec(-1), spec(engine={"image": "vllm:new"})], ids=["none", "invalid", "refused"]
)
async def test_a_lost_nodes_engine_is_replaced_once_and_only_after_its_time_whatever_the_spec(cluster, edit):
    before, lost = uids(cluster), cluster.observed.pods[0]
    cluster.edit(edit)
    cluster.dead_nodes, cluster.refuses, held = {lost.spec.node_name}, refuse_new_engines, []
    for _ in range(10):
        with contextlib.suppress(KubeError):
            await cluster.tick()
        held.append(lost.uid in uids(cluster))
    assert held == [True] * 3 + [False] * 7 and cluster.events == ["LostPodRemoved"]
    assert serving(cluster.observed) == [2, 2] and before - uids(cluster) == {lost.uid}


async def test_repairs_restart_one_engine_at_a_time(cluster):
    before = uids(cluster)
    cluster.due_restarts = all_due(cluster)
    assert min(sum(serving(observed)) for observed in await cluster.run(16)) == 3
    assert cluster.events == [Harm.QUARANTINE] * 4 and not before & uids(cluster)


async def test_a_pod_that_only_a_finalizer_holds_delays_no_repair_and_no_rollout(cluster):
    cluster.held = {cluster.observed.serving_engines[-1].name}
    cluster.edit(spec(1, 1))
    await cluster.run(4)
    assert len(cluster.observed.pods) == 3
    cluster.due_restarts = all_due(cluster)
    await cluster.run(8)
    assert cluster.events == [Harm.QUARANTINE] * 2
    before = uids(cluster)
    cluster.edit(spec(1, 1, engine={"args": ["--seed=1"]}))
    await cluster.run(18)
    assert serving(cluster.observed) == [1, 1] and len(before & uids(cluster)) == 1


def all_due(cluster):
    return {each.run: DueRestart(Harm.QUARANTINE, True) for each in cluster.observed.engines}


async def test_a_repair_and_a_rollout_never_stop_two_engines_of_a_role_at_once():
    cluster = PaperCluster(spec(1, 3))
    await cluster.run(6)
    cluster.edit(resource(decode={"replicas": 3, "args": ["--seed=1"]}))
    while cluster.trial.check is Check.PREFLIGHT:
        await cluster.tick()
    first = next(each for each in cluster.observed.engines if each.role is Role.DECODE)
    cluster.due_restarts = {first.run: DueRestart(Harm.QUARANTINE, True)}
    await cluster.tick()
    await cluster.tick()
    assert serving(cluster.observed) == [1, 2] and not cluster.events


async def test_an_eviction_that_is_refused_does_not_fail_the_reconcile(cluster):
    def refuse(manifest):
        if manifest["kind"] == "Eviction":
            raise KubeError(403, "a policy says no")

    cluster.due_restarts, cluster.refuses = all_due(cluster), refuse
    await cluster.tick()
    assert cluster.history.eviction_tried_at and serving(cluster.observed) == [2, 2]


async def test_a_new_leader_keeps_the_notes_of_due_restarts_until_it_knows_better(cluster):
    def noted():
        return {pod.annotation(labels.RESTART_DUE_ANNOTATION) for pod in cluster.observed.pods}

    waiting = {run: DueRestart(Harm.WEIGHTS, False) for run in all_due(cluster)}
    for cluster.due_restarts, expected in ((waiting, Harm.WEIGHTS), (None, Harm.WEIGHTS), ({}, "")):
        await cluster.tick()
        assert noted() == {expected}

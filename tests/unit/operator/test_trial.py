"""Revisions that pass or fail their checks, replayed through `plan` with no cluster."""

import asyncio
import json
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_common import kinds, labels
from kvpush_connector.adapter_report import Adapter
from kvpush_connector.contract import Role
from kvpush_operator.api.rollout import Check, RolloutState
from kvpush_operator.plan.findings import Findings
from kvpush_operator.plan.revision_history import MOST_KEPT
from tests.support.paper_cluster import FAULTS, PaperCluster
from tests.support.resources import resource

CANARY = {"canary": {"percent": 25, "seconds": 50}}
OBJECTIVES = {"timeToFirstTokenMilliseconds": 2000, "timePerOutputTokenMilliseconds": 40}


def spec(*args, sizes=(2, 2), rollout=CANARY, role=None, **more):
    roles = {str(each): {"replicas": size} | more.pop(each, {}) for each, size in zip(Role, sizes, strict=True)}
    if role:
        roles[role]["args"] = list(args)
    return resource(engine={"args": [] if role else list(args)}, rollout=rollout, **roles, **more)


async def settle(cluster, each_tick=lambda: None):
    for _ in range(150):
        await cluster.tick()
        each_tick()
        trial, sets = cluster.trial, cluster.observed.engine_sets
        own = [each for each in sets if each.revision == trial.running.of(each.role)]
        is_full = all(each.ready == (True,) * trial.spec.desired(each.role) and not each.stopping for each in own)
        if is_full and len(sets) == 2 and trial.latest.created_at and (trial.is_held_back or trial.latest.is_complete):
            return cluster
    raise AssertionError(cluster.report().rollout)


async def serving(*args, **more):
    return await settle(PaperCluster(spec(*args, **more)))


def uids(cluster):
    return {pod.uid for pod in cluster.observed.pods if not pod.is_terminating}


def engines_with(cluster, flag):
    def has_it(owner):
        return (
            flag in cluster.objects[kinds.STATEFUL_SET, owner.name]["spec"]["template"]["spec"]["containers"][0]["args"]
        )

    observed = cluster.observed
    return [engine for each in filter(has_it, observed.stateful_sets) for engine in observed.engines_in(each)]


def mark(cluster, prefix, engine):
    return cluster.marks(engine.role).get(prefix + engine.revision)


async def test_a_mistyped_flag_stops_no_engine_even_with_a_smaller_count_and_the_status_names_its_field():
    cluster = await serving(sizes=(4, 4))
    before = uids(cluster)
    cluster.edit(spec("--seed=1", "--mistyped", sizes=(4, 1), decode={"parallelism": {"tensor": 4}}))
    await settle(cluster)
    status = cluster.report()
    assert uids(cluster) == before and status.rollout.state is RolloutState.HELD_BACK
    assert status.condition("Degraded").reason == "InvalidFlag" and status.holds("Stalled")
    assert "spec.engine.args[1]" in status.condition("Degraded").message


async def test_a_sidecar_that_cannot_start_stops_no_engine_until_it_can():
    cluster, edit = await serving(), spec()
    before, cluster.missing_images = uids(cluster), {"logs:new"}
    edit["spec"]["engine"]["podTemplate"] = {"spec": {"containers": [{"name": "logs", "image": "logs:new"}]}}
    cluster.edit(edit)
    await cluster.run(8)
    assert uids(cluster) == before and cluster.report().condition("Degraded").reason == "ImagePullFailed"
    cluster.missing_images = set()
    assert not (await settle(cluster)).trial.is_held_back and not uids(cluster) & before


async def test_a_preflight_pod_has_no_device_and_is_in_no_service_or_budget():
    cluster = await serving()
    cluster.edit(spec("--seed=1"))
    await cluster.run(2)
    for pod in (cluster.objects[kinds.POD, each.name] for each in cluster.observed.preflights):
        assert "/gpu" not in json.dumps(pod["spec"]["containers"]) and "/efa" not in json.dumps(
            pod["spec"]["containers"]
        )
        assert pod["metadata"]["labels"][labels.ROLE] == "preflight"
    assert len(cluster.observed.preflights) == 2
    assert not (await settle(cluster)).observed.preflights


async def test_only_an_edit_that_is_more_than_a_count_tries_again():
    cluster = await serving()
    for edit, number in (
        (spec("--mistyped"), 2),
        (spec("--mistyped", sizes=(2, 3)), 2),
        (spec("--mistyped", rollout=CANARY | {"paused": True}), 2),
        (spec("--mistyped", rollout={}), 3),
    ):
        cluster.edit(edit)
        assert (await settle(cluster)).trial.latest.number == number and cluster.trial.is_held_back


@pytest.mark.parametrize("check", [Check.PREFLIGHT, Check.ANSWERS, Check.HANDOFF])
async def test_a_user_can_overrule_a_check(check):
    cluster = await serving()
    for rollout, is_held_back in (({}, True), ({"skipChecks": [check]}, False)):
        cluster.edit(spec(FAULTS[check], rollout=rollout))
        assert (await settle(cluster)).trial.is_held_back == is_held_back
    assert not any(mark(cluster, labels.UNVERIFIED_PREFIX, each) for each in cluster.observed.engines)


@pytest.mark.parametrize(
    ("flags", "is_checked"),
    [(["--max-logprobs", "0"], False), (["--max-logprobs=0", "-O3"], False), (["--max-logprobs=10"], True)],
)
async def test_engines_that_hide_their_log_probabilities_are_not_refused_for_that(flags, is_checked):
    cluster = await serving()
    cluster.edit(spec(FAULTS[Check.HANDOFF], *flags))
    assert (await settle(cluster)).trial.is_held_back == is_checked


@pytest.mark.parametrize("edit", [{"model": {"revision": "v2"}}, {}], ids=["weights", "precision"])
async def test_other_weights_need_not_answer_alike(edit):
    cluster = await serving()
    cluster.edit(spec("--wrong-answers", *["--quantization=fp8"] * (not edit), **edit))
    assert not (await settle(cluster)).trial.is_held_back


async def test_a_first_install_is_ready_only_once_verified_and_with_wrong_kv_serves_unsplit():
    cluster, reasons = PaperCluster(spec()), []
    await settle(cluster, lambda: reasons.append(cluster.report().condition("Ready").reason))
    assert "Verifying" in reasons
    cluster = await serving("--wrong-kv")
    assert [mark(cluster, labels.UNVERIFIED_PREFIX, each) for each in cluster.observed.engines] == ["true"] * 4
    assert not any(mark(cluster, labels.SHARE_PREFIX, each) for each in cluster.observed.engines)
    assert "serve unsplit" in cluster.report().condition("Degraded").message
    cluster.edit(spec("--mended"))
    assert not (await settle(cluster)).report().holds("Stalled")
    assert not any(mark(cluster, labels.UNVERIFIED_PREFIX, each) for each in cluster.observed.engines)


async def test_a_paused_canary_keeps_its_share_and_further_engines_are_of_the_old_revision():
    cluster = await serving(sizes=(8, 8))
    cluster.edit(spec("--new", sizes=(8, 8)))
    while not cluster.trial.latest.canary_since or not engines_with(cluster, "--new"):
        await cluster.tick()
    cluster.edit(spec("--new", sizes=(8, 11), rollout=CANARY | {"paused": True}))
    await cluster.run(20)
    assert len(engines_with(cluster, "--new")) == 4 and len(cluster.observed.serving_engines) == 19
    assert cluster.report().condition("Progressing").reason == "Paused"
    assert all(int(mark(cluster, labels.SHARE_PREFIX, each)) for each in engines_with(cluster, "--new"))
    cluster.edit(spec("--new", sizes=(8, 11)))
    assert len(engines_with(await settle(cluster), "--new")) == 19


async def until(cluster, condition):
    for _ in range(100):
        if condition():
            return
        await cluster.tick()
    raise AssertionError(cluster.report().rollout)


async def test_a_revert_in_the_middle_of_a_rollout_leaves_the_engines_that_serve_their_traffic():
    cluster = await serving("--old", sizes=(6, 6), rollout={})
    cluster.edit(spec("--new", sizes=(6, 6), rollout={}))
    await until(cluster, lambda: cluster.trial.latest.number == 2 and cluster.trial.latest.is_good)
    cluster.edit(spec("--old", sizes=(6, 6), rollout={}))
    await settle(cluster, lambda: pytest.fail("in doubt") if "share" in str(cluster.marks(Role.DECODE)) else None)
    assert len(engines_with(cluster, "--old")) == 12


@pytest.mark.parametrize(("before", "after", "kept"), [((8, 1), (2, 4), 4), ((2, 4), (8, 1), 2)])
async def test_a_trial_of_another_size_takes_only_the_gpus_that_it_needs(before, after, kept):
    def sized(count, tensor):
        return spec(sizes=(2, count), decode={"parallelism": {"tensor": tensor}})

    cluster = await settle(PaperCluster(sized(*before)))
    cluster.edit(sized(*after))
    await until(cluster, lambda: cluster.trial.latest.canary_since and cluster.trial.latest.number == 2)
    assert [each.replicas for each in cluster.trial.older_sets] == [kept]
    assert not (await settle(cluster)).trial.is_held_back


@pytest.mark.parametrize("paused", [False, True])
async def test_a_canary_outlasts_a_suspension(paused):
    rollout = {"canary": {"percent": 25, "seconds": 9000}}
    cluster = await serving(sizes=(4, 4))
    cluster.edit(spec("--new", sizes=(4, 4), rollout=rollout))
    await until(cluster, lambda: cluster.trial.latest.canary_since and cluster.trial.latest.number == 2)
    for suspend in (True, False):
        cluster.edit(spec("--new", sizes=(4, 4), rollout=rollout | {"paused": paused}, suspend=suspend))
        await cluster.run(15)
        assert cluster.report().rollout.state is not RolloutState.COMPLETE
    assert len(cluster.observed.serving_engines) == 8 and len(engines_with(cluster, "--new")) == 2 * (not paused)


async def test_a_canary_outlasts_a_sleep():
    def edit(*args):
        scaled = {"autoscaling": {"minReplicas": 4, "maxReplicas": 4}}
        more = {"autoscaling": {"idleSecondsToZero": 60}, "objectives": OBJECTIVES, "prefill": scaled, "decode": scaled}
        return spec(*args, sizes=(4, 4), rollout={"canary": {"percent": 25, "seconds": 9000}}, **more)

    cluster = await settle(PaperCluster(edit()))
    cluster.edit(edit("--new"))
    await until(cluster, lambda: cluster.trial.latest.canary_since and cluster.trial.latest.number == 2)
    for state, engines in (("Asleep", 0), ("Awake", 8)):
        cluster.status["autoscaling"] = {"state": state}
        await cluster.run(12)
        assert len(cluster.observed.serving_engines) == engines and not cluster.trial.latest.is_good
    assert len(engines_with(cluster, "--new")) == 2


@pytest.mark.parametrize(
    ("new", "old", "ago", "fails"),
    [(1, 0, 0, False), (2, 0, 0, True), (2, 1, 0, False), (3, 1, 0, True), (3, 0, 9000, False)],
    ids=["once", "twice", "as the old ones do", "more than the old ones", "before the edit"],
)
async def test_crashes_fail_a_revision_only_if_they_are_its_own(new, old, ago, fails):
    cluster = await serving()
    cluster.edit(spec("--new", rollout={"canary": {"percent": 25, "seconds": 9000}}))
    await until(cluster, lambda: cluster.trial.latest.canary_since and cluster.trial.latest.number == 2)
    for revision, times in ((cluster.trial.latest, new), (cluster.trial.fallback, old)):
        if times:
            cluster.crash(cluster.trial.serving(revision)[0].pods[0], times, seconds_ago=ago)
    await cluster.tick()
    assert cluster.trial.is_held_back == fails


async def test_a_rollout_that_an_older_operator_left_stuck_is_not_begun_again_and_a_revert_needs_no_check():
    unchecked = {"skipChecks": ["Preflight", "Answers", "Handoff", "Crashes"]}
    cluster = await serving("--old", rollout={})
    cluster.edit(spec("--crashes", rollout=unchecked))
    await cluster.run(10)
    cluster.forget_revisions()
    cluster.edit(spec("--crashes", rollout={}))
    survivors = {pod.uid for each in engines_with(cluster, "--old") for pod in each.pods}
    await cluster.run(5)
    cluster.edit(spec("--old", rollout={}))
    await settle(cluster, lambda: pytest.fail("it is checked") if cluster.observed.preflights else None)
    assert survivors and survivors <= uids(cluster) and len(engines_with(cluster, "--old")) == 4


async def test_where_requests_must_be_split_a_canary_never_waits_for_a_side_that_has_no_pair():
    cluster = await serving(sizes=(1, 4), router={"fallbackPolicy": "Fail"})
    cluster.edit(spec("--new", sizes=(1, 4), router={"fallbackPolicy": "Fail"}))
    assert not (await settle(cluster)).trial.latest.canary_since


async def test_with_one_role_wrong_kv_stays_shut_out_and_an_edit_of_the_other_role_ends():
    cluster = await serving("--wrong-kv")
    cluster.edit(spec("--wrong-kv", sizes=(0, 2)))
    assert all(mark(cluster, labels.UNVERIFIED_PREFIX, each) for each in (await settle(cluster)).observed.engines)
    cluster = await serving(sizes=(0, 2))
    cluster.edit(spec("--new", sizes=(0, 2), role=Role.PREFILL))
    assert (await settle(cluster)).trial.latest.number == 2


async def test_the_history_is_bounded_and_keeps_the_last_good_revision():
    cluster = await serving(sizes=(1, 1))
    for number in range(MOST_KEPT + 2):
        cluster.edit(spec("--mistyped", f"--seed={number}", sizes=(1, 1)))
        await settle(cluster)
    assert len(cluster.observed.revisions) == MOST_KEPT and cluster.trial.running.number == 1


async def test_adapters_restart_nothing_and_never_reach_the_engines_of_another_model():
    def adapters():
        return {pod.metadata.annotations.get(labels.ADAPTERS_ANNOTATION) for pod in cluster.observed.pods}

    def with_adapter(name, *args, **model):
        return spec("--enable-lora", *args, model=model | {"adapters": [{"name": "sql", "uri": f"hf://org/{name}"}]})

    cluster = await serving("--enable-lora")
    before = uids(cluster)
    cluster.edit(with_adapter("one"))
    await cluster.run(3)
    assert uids(cluster) == before and ["org/one" in each for each in adapters()] == [True]
    cluster.edit(with_adapter("two", "--mistyped", revision="v2"))
    await settle(cluster, lambda: pytest.fail("it has the other's") if "org/two" in str(adapters()) else None)
    cluster.edit(spec("--enable-lora"))
    await cluster.run(3)
    assert uids(cluster) == before and adapters() == {None}


async def test_a_revision_that_cannot_load_an_adapter_which_the_old_one_serves_is_held_back_until_that_is_removed():
    def report():
        new = engines_with(cluster, "--max-lora-rank=1")
        said = {True: [Adapter("sql", "1", problem="its rank is 8")], False: [Adapter("sql", "1", "v1")]}
        adapters = {it.name: said[each in new] for each in cluster.observed.serving_engines for it in each.endpoints}
        cluster.findings = replace(cluster.findings, adapters=adapters)

    model = {"adapters": [{"name": "sql", "uri": "hf://org/sql"}]}
    cluster = await serving("--enable-lora", model=model)
    cluster.edit(spec("--enable-lora", "--max-lora-rank=1", model=model))
    assert (await settle(cluster, report)).trial.latest.failure.reason == "AdapterFailed"
    cluster.findings = Findings()
    cluster.edit(spec("--enable-lora", "--max-lora-rank=1"))
    assert not (await settle(cluster)).trial.is_held_back


limits = st.sampled_from([(0, 1), (0, 1), (1, 0), (1, 1), (0, 2), ("100%", 0)])
edits = st.tuples(st.sampled_from([None, *Check]), st.sampled_from([None, None, *Role]), st.booleans())

chances = st.integers().map(random.Random)


@settings(max_examples=25)
@given(st.tuples(st.integers(1, 3), st.integers(1, 3)), limits, st.lists(edits, min_size=1, max_size=2), chances)
def test_a_bad_revision_harms_nobody_and_is_taken_back_and_a_good_one_rolls_out(sizes, limits, edits, chance):
    async def story():
        rollout = {"maxSurge": limits[0], "maxUnavailable": limits[1]}
        cluster = await serving(sizes=sizes, rollout=rollout)
        for number, (fault, role, has_canary) in enumerate(edits):
            # A canary needs an old engine of the role that changes.
            can_compare = role is None or limits[0] or sizes[list(Role).index(role)] > 1
            fault = None if fault is Check.CANARY and not (has_canary and can_compare) else fault
            flag, before = FAULTS.get(fault, f"--good-{number}"), uids(cluster)
            good = json.loads(cluster.trial.running.spec)
            edit = spec(sizes=sizes, rollout=rollout | (CANARY if has_canary else {}))
            for part in ("engine", *Role):
                edit["spec"][part]["args"] = good[part].get("args", []) + [flag] * (part == (role or "engine"))
            cluster.edit(edit)

            def check(fault=fault, flag=flag):
                if chance.random() < 0.1:
                    cluster.restart_operator()
                observed, surge = cluster.observed, max(sizes) if limits[0] == "100%" else limits[0]
                assert observed.serving_engines and len(observed.engines) <= sum(sizes) + 2 * surge
                for each in engines_with(cluster, flag):
                    assert fault is not Check.PREFLIGHT
                    assert fault is not Check.HANDOFF or mark(cluster, labels.UNVERIFIED_PREFIX, each)
                    assert fault is not Check.ANSWERS or mark(cluster, labels.SHARE_PREFIX, each) == "0"
                    assert fault is not Check.CANARY or int(mark(cluster, labels.SHARE_PREFIX, each)) <= 25

            await settle(cluster, check)
            assert (cluster.trial.latest.failure and cluster.trial.latest.failure.check) == fault
            assert bool(engines_with(cluster, flag)) == (fault is None)
            assert fault is not Check.PREFLIGHT or uids(cluster) == before

    asyncio.run(story())

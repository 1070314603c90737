"""The zone and the commit that a resource keeps to, and the engines that the operator rolls or repairs by itself."""

from dataclasses import replace

import msgspec
import pytest

from kvpush_common import labels
from kvpush_common.plan import PairState, Plan, PlannedPair, plan_of
from kvpush_operator.api.resource import read_inference
from kvpush_operator.api.status import Status
from kvpush_operator.plan.forced_roll import with_forced_roll
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.pins import choose_pins
from kvpush_operator.plan.repairs import Gauges, Harm, RepairPlanner
from kvpush_operator.revisions import pairing_key
from kvpush_operator.views.workloads import Pins
from tests.support.resources import children, resource
from tests.support.running import annotated, running, status_of, verdicts

FIRST, SECOND = "1" * 40, "2" * 40
PLAIN, EDITED = resource(), resource(engine={"env": [{"name": "A", "value": "1"}]})


def spec_of(manifest):
    return read_inference(manifest).spec


def in_zones(observed, *zones):
    pods = zip(observed.pods, zones, strict=False)
    return replace(
        observed, pods=[annotated(pod, {labels.TOPOLOGY_ANNOTATION: f'{{"zone": "{z}"}}'}) for pod, z in pods]
    )


def having(observed, **fields):
    """Gives each engine's identity the next of each field's values."""
    changes = [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    identities = zip(observed.identities.items(), changes, strict=True)
    return replace(observed, identities={run: msgspec.structs.replace(it, **new) for (run, it), new in identities})


def with_sets(observed, annotations):
    return replace(observed, stateful_sets=[annotated(each, annotations) for each in observed.stateful_sets])


def test_a_zone_is_kept_once_it_has_served_until_placement_changes():
    observed, served = in_zones(running(PLAIN), "a", "a"), Status(has_served=True)
    assert choose_pins(spec_of(PLAIN), observed, Status()).zone is None
    assert choose_pins(spec_of(EDITED), observed, served).zone == "a"
    assert choose_pins(spec_of(EDITED), Observed([], []), Status(has_served=True, zone="a")).zone == "a"
    asleep = replace(with_sets(observed, {labels.ZONE_ANNOTATION: "a"}), pods=[])
    assert choose_pins(spec_of(EDITED), asleep, Status()).zone == "a"
    assert choose_pins(spec_of(resource(placement={"zone": "b"})), asleep, served).zone is None


@pytest.mark.parametrize(("zones", "pinned"), [("aaaa", "a"), ("abab", None), ("aaa", None)])
def test_engines_with_no_efa_keep_to_a_zone_only_once_they_have_all_fitted_in_it(zones, pinned):
    manifest = resource(hardware={"profile": "gpu"}, prefill={"replicas": 2}, decode={"replicas": 2})
    observed = in_zones(running(manifest), *zones)
    assert choose_pins(spec_of(manifest), observed, Status(has_served=True)).zone == pinned


def test_the_zone_that_serves_overrules_a_note_and_a_templates_own_zone_overrules_both():
    moved, served = (
        with_sets(in_zones(running(PLAIN), "b", "b"), {labels.ZONE_ANNOTATION: "a"}),
        Status(has_served=True),
    )
    assert choose_pins(spec_of(EDITED), moved, served).zone == "b"
    template = {"spec": {"nodeSelector": {"topology.k8s.aws/zone-id": "usw2-az3"}}}
    assert choose_pins(spec_of(resource(engine={"podTemplate": template})), moved, served).zone is None


def test_roles_in_different_zones_are_reported():
    assert verdicts(PLAIN, in_zones(running(PLAIN), "a", "b"), has_served=True)[1] == ("True", "NoWorkingPair")


def test_a_commit_is_kept_until_the_model_changes():
    status = status_of(PLAIN, having(running(PLAIN), commit=[FIRST, FIRST]))
    later = having(running(EDITED), commit=[SECOND, SECOND])
    assert status.model.commit == choose_pins(spec_of(EDITED), later, status).commit == FIRST
    assert choose_pins(spec_of(resource(model={"revision": "main"})), later, status).commit is None


@pytest.mark.parametrize("version", [3, 4])
def test_only_todays_template_follows_the_pins(version):
    sets = children(PLAIN, pins=Pins("a", FIRST), template_versions=dict.fromkeys(("prefill", "decode"), version))
    template = next(each for each in sets if each["kind"] == "StatefulSet")["spec"]["template"]
    follows = "a" in template["spec"]["nodeSelector"].values(), FIRST in template["metadata"]["annotations"].values()
    assert follows == (version == 4,) * 2


def test_engines_whose_weights_differ_are_reported_and_count_as_no_pair():
    assert verdicts(PLAIN, having(running(PLAIN), weights="ab")) == [
        ("False", "MixedWeights"),
        ("True", "MixedWeights"),
    ]
    three = resource(decode={"replicas": 2})
    assert verdicts(three, having(running(three), weights="aba")) == [("True", "Serving"), ("True", "MixedWeights")]


def test_the_first_releases_engines_are_rolled_once():
    spec, first = spec_of(PLAIN), {labels.TEMPLATE_VERSION_ANNOTATION: ""}
    assert with_forced_roll(spec, with_sets(running(PLAIN), {labels.TEMPLATE_VERSION_ANNOTATION: "3"})) == spec
    rolled = with_forced_roll(spec, with_sets(running(PLAIN), first))
    assert pairing_key(rolled) != pairing_key(spec)
    assert with_forced_roll(spec, running(resource(engine={"restartToken": rolled.engine.restart_token}))) == rolled
    strict = with_forced_roll(spec_of(resource(router={"fallbackPolicy": "Fail"})), with_sets(running(PLAIN), first))
    assert (strict.rollout.max_surge, strict.rollout.max_unavailable) == (1, 0)


def harms(observed, page, plan=None):
    planner, engines = RepairPlanner(), observed.engines
    asked = spec_of(PLAIN), engines, observed.identities
    planner.harms(*asked, {engines[0].name: Gauges.parse(page)}, plan or Plan(), 0)
    return list(planner.harms(*asked, {}, plan or Plan(), 300).values())  # a page that is missing changes nothing


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("kvpush_quarantined_blocks 99.0", []),
        ("kvpush_quarantined_blocks 100.0", [Harm.QUARANTINE]),
        ("kvpush_peer_slots_used 199.0", []),
        ('kvpush_peer_slots_used{a="b"} 200.0', [Harm.PEER_SLOTS]),
    ],
)
def test_a_restart_needs_a_harm_that_is_worth_it(page, expected):
    assert harms(having(running(PLAIN), kv_cache_tokens=[16_000] * 2), page) == expected


def test_slots_that_live_peers_use_are_no_reason_for_a_restart():
    observed = running(resource(decode={"replicas": 190}))
    plan = plan_of({(observed.engines[0].name, each.name): PlannedPair(0) for each in observed.engines[1:]})
    assert harms(observed, "kvpush_peer_slots_used 200.0", plan) == []


@pytest.mark.parametrize(("state", "may_restart"), [(PairState.OK, False), (PairState.FAILING, True)])
def test_with_no_fallback_the_only_prefill_engine_is_restarted_only_once_no_pair_of_it_works(state, may_restart):
    prefill, decode = engines = running(PLAIN).engines
    spec, plan = (
        spec_of(resource(router={"fallbackPolicy": "Fail"})),
        plan_of({(prefill.name, decode.name): PlannedPair(1, state)}),
    )
    assert RepairPlanner().may_restart(spec, engines, prefill, Harm.PEER_SLOTS, plan) == may_restart


def test_an_engine_with_another_commit_is_restarted():
    observed = having(running(PLAIN), commit=[FIRST, SECOND])
    pods = [annotated(pod, {labels.COMMIT_ANNOTATION: FIRST}) for pod in observed.pods]
    assert harms(replace(observed, pods=pods), "") == [Harm.WEIGHTS]

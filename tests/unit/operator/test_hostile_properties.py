"""Whatever users write in a resource or on its objects, the code that all resources share goes on, and stays cheap."""

import contextlib
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from kvpush_common import kinds, labels
from kvpush_common.deep_json import decode_object
from kvpush_lab.hostile import DIGITS, NESTED
from kvpush_operator.act.refusals import explain_refusal
from kvpush_operator.api.resource import InvalidResource, read_inference
from kvpush_operator.api.status import Status
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.plan import gang_scheduling
from kvpush_operator.plan.counts import as_it_should_run
from kvpush_operator.plan.engine_sets import rollout_goals
from kvpush_operator.plan.preemption import hold_for_old_engines
from kvpush_operator.plan.problems import find_problems
from kvpush_operator.plan.rollout import next_step
from kvpush_operator.plan.status import StatusContext, build_status
from tests.support.resources import children, resource
from tests.support.wide_pods import LONG_AGO, NOW, nodes

OURS = sorted({value for value in vars(labels).values() if isinstance(value, str) and value.startswith(labels.PREFIX)})
SHAPES = st.dictionaries(
    st.sampled_from(["tensor", "pipeline", "data", "pods"]), st.sampled_from([0, 1, 2, 1024, 2**70])
)
ODD = [
    DIGITS,
    f"autoscaled to {DIGITS}",
    f'{{"x":{NESTED}}}',
    "[" * 999,
    "²",
    "-1",
    "2026-01-01",
    "0001-01-01T00:00:00Z",
]
ODD += [json.dumps({"zone": "a", "network_layers": ["x"] * 150}), "prefill", "router", "true", LONG_AGO]
TEXTS = st.dictionaries(st.sampled_from(OURS), st.sampled_from(ODD) | st.text() | SHAPES.map(json.dumps), max_size=6)
FIELDS = st.sampled_from(
    "name containers env ports volumes volumeMounts resources limits nvidia.com/gpu tolerations affinity".split()  # noqa: SIM905
)
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["vllm", "1e999999999", DIGITS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
)
WIDE = resource(decode={"parallelism": {"tensor": 16}, "autoscaling": {"maxReplicas": 4}})
WAITING = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient gpu"}


@settings(max_examples=60)
@given(TEXTS, TEXTS, TEXTS, st.sampled_from([0, 3, 2**31 - 1]), st.sampled_from(["8", "1e999999999", DIGITS]))
def test_any_labels_annotations_and_counts_on_its_objects_still_give_a_plan_and_a_status(
    notes, marks, own, count, gpus
):
    cache, key = Cache(), Key("ns", "qwen")
    common = {
        "namespace": "ns",
        "resourceVersion": "1",
        "creationTimestamp": LONG_AGO,
        "ownerReferences": [{"uid": "u"}],
    }
    for child in (each for each in children(WIDE) if each["kind"] == "StatefulSet"):
        name, template = child["metadata"]["name"], child["spec"]["template"]
        child["metadata"] |= common | {"uid": name, "annotations": child["metadata"]["annotations"] | own}
        cache.put(kinds.STATEFUL_SET, child | {"spec": {"replicas": count}})
        scale = {"name": name, "labels": child["metadata"]["labels"], "annotations": own}
        cache.put(kinds.INFERENCE_ROLE, {"metadata": common | scale, "spec": {"replicas": count}})
        for n, node in enumerate(["a1", None]):
            written = {"annotations": template["metadata"]["annotations"] | notes}
            written["labels"] = template["metadata"]["labels"] | (marks if n else {}) | {labels.INSTANCE: "qwen"}
            spec = {"nodeName": node, "containers": [{"resources": {"limits": {"nvidia.com/gpu": gpus}}}]}
            metadata = common | written | dict.fromkeys(("name", "uid"), f"{name}-{n}")
            cache.put(kinds.POD, {"metadata": metadata, "spec": spec, "status": {"conditions": [WAITING][:n]}})
    observed = cache.observe(key, "u")
    gang_scheduling.next_turn(observed.engines, nodes("a1"), (), NOW)
    assert all(len(engine.endpoints) <= 8 * len(engine.pods) for engine in observed.engines)
    inference = as_it_should_run(read_inference(WIDE), observed)
    hold_for_old_engines(inference.spec, observed, find_problems(observed), NOW)
    assert all(each.replicas <= 512 for each in next_step(observed.engine_sets, rollout_goals(inference.spec)))
    assert build_status(StatusContext(Status(has_served=True), 1, NOW), inference, observed, None).conditions


@settings(max_examples=100)
@given(st.dictionaries(FIELDS, JSON, max_size=3), st.dictionaries(FIELDS, JSON, max_size=3), TEXTS)
def test_any_pod_template_is_refused_or_explained_or_leaves_our_metadata_alone(pod, container, notes):
    template = {"metadata": {"annotations": notes}, "spec": pod | {"containers": [container | {"name": "vllm"}]}}
    with contextlib.suppress(InvalidResource):
        inference = read_inference(resource(engine={"podTemplate": template}))
        try:
            built = build_children(inference, Installation("kvpush"))
        except Exception as error:
            assert explain_refusal(error).reason == "CannotReconcile"
        else:
            pods = (each["spec"]["template"] for each in built if each["kind"] == "StatefulSet")
            assert all(each["metadata"]["annotations"].keys() & OURS == {labels.RANKS_ANNOTATION} for each in pods)


@given(st.integers(1, 9990), st.sampled_from([("[", "]"), ('{"]\\"[":', "}")]))
def test_a_resource_of_any_depth_is_decoded_and_then_accepted_or_refused(depth, brackets):
    text = json.dumps(resource(engine={"podTemplate": {"spec": {"x": "DEEP"}}}, suspend=True))
    manifest = decode_object(text.replace('"DEEP"', f"{brackets[0] * depth}1{brackets[1] * depth}").encode())
    assert manifest["spec"]["suspend"] is True
    try:
        assert read_inference(manifest) and depth < 32
    except InvalidResource as error:
        assert "nested" in str(error) and depth > 20

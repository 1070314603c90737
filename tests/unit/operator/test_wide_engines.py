"""The children, endpoints and problems of engines with several pods or endpoints, own hardware, or an offload tier."""

import json

import pytest

from kvpush_common import labels
from kvpush_connector.contract import ENDED_WITH_PEER, Role
from kvpush_connector.shape import Shape
from kvpush_operator.api.resource import read_inference
from kvpush_operator.engines import endpoints_of
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.problems import find_problems
from kvpush_operator.views.workloads import StatefulSet
from tests.support.resources import child, children, engine_pod, named, resource
from tests.support.wide_pods import pod

TWO_NODES = {"parallelism": {"data": 16, "expert": True}}


def container(role="decode", **spec):
    return engine_pod(role, **spec)["spec"]["containers"][0]


def environment(**spec):
    return {name: item.get("value") for name, item in named(container(**spec)["env"]).items()}


def test_an_engine_of_sixteen_ranks_is_two_whole_nodes_that_can_find_each_other():
    manifest = resource(decode=TWO_NODES | {"replicas": 3})
    stateful_set, vllm = child(manifest, "StatefulSet", "decode")["spec"], container(decode=TWO_NODES)
    assert stateful_set["replicas"] == 6
    assert vllm["resources"] == container(decode={"parallelism": {"tensor": 8}})["resources"]
    assert "--data-parallel-size 16 --enable-expert-parallel" in " ".join(vllm["args"])
    assert {vllm[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")} == {"group"}
    (peers,) = (each["spec"] for each in children(manifest) if each["metadata"]["name"] == stateful_set["serviceName"])
    assert peers["publishNotReadyAddresses"]
    assert peers["selector"].items() <= stateful_set["template"]["metadata"]["labels"].items()


def api_ports(manifests):
    service = next(
        each for each in manifests if each["metadata"]["name"] == "qwen-decode" and each["kind"] == "Service"
    )
    policy = next(each for each in manifests if each["kind"] == "NetworkPolicy")
    return [
        [port["port"] for port in each] for each in (service["spec"]["ports"], policy["spec"]["ingress"][1]["ports"])
    ]


def test_routers_reach_every_endpoint_also_those_of_a_revision_that_is_being_replaced():
    assert api_ports(children(resource())) == [[8000]] * 2
    assert api_ports(children(resource(decode=TWO_NODES))) == [list(range(8000, 8008))] * 2
    assert api_ports(children(resource(), running_shapes=[(Role.DECODE, Shape(data=2))])) == [[8000, 8001]] * 2


def test_nccl_must_use_efa_only_across_nodes_that_have_it_and_a_user_may_choose_otherwise():
    assert environment(decode=TWO_NODES)["NCCL_NET"] == "Libfabric"
    assert "NCCL_NET" not in environment(decode={"parallelism": {"data": 8}})
    assert "NCCL_NET" not in environment(decode=TWO_NODES, hardware={"profile": "gpu"})
    assert environment(decode=TWO_NODES | {"env": [{"name": "NCCL_NET", "value": "Socket"}]})["NCCL_NET"] == "Socket"


def test_each_role_has_the_nodes_and_efas_of_its_own_profile():
    spec = {"prefill": {"hardware": {"profile": "p5"}}}
    assert [list(engine_pod(role, **spec)["spec"]["nodeSelector"].values()) for role in Role] == [
        ["p5.48xlarge"],
        ["p5en.48xlarge"],
    ]
    assert [container(role, **spec)["resources"]["limits"]["vpc.amazonaws.com/efa"] for role in Role] == ["4", "2"]


@pytest.mark.parametrize(
    ("parallelism", "profile", "memory", "endpoint_gib"),
    [
        ({"tensor": 2}, "p5en", "576Gi", 128),
        ({"data": 8}, "p5en", "1792Gi", 16),  # all that the node has
        ({"tensor": 16}, "p5en", "1792Gi", 256),
        ({}, "gpu", "128Gi", 128),
    ],
)
def test_an_offload_tier_is_for_each_pod_and_counts_in_its_memory(parallelism, profile, memory, endpoint_gib):
    spec = {"hardware": {"profile": profile}, "decode": {"parallelism": parallelism, "kvOffload": {"cpu": "128Gi"}}}
    vllm = container(**spec)
    config = json.loads(vllm["args"][vllm["args"].index("--kv-transfer-config") + 1])
    ours, offloader = config["kv_connector_extra_config"]["connectors"]
    assert ours["kv_connector"] == "KVPushConnector"
    assert offloader["kv_connector_extra_config"]["cpu_bytes_to_use"] == endpoint_gib * 2**30
    assert vllm["resources"]["requests"]["memory"] == memory
    assert int(named(engine_pod("decode", **spec)["spec"]["volumes"])["shm"]["emptyDir"]["sizeLimit"][:-2]) > 128


def test_caches_outlive_the_container_and_on_a_claim_the_pod():
    assert "emptyDir" in named(engine_pod()["spec"]["volumes"])["kvpush-cache"]
    assert environment()["KVPUSH_CACHE"] == named(container()["volumeMounts"])["kvpush-cache"]["mountPath"]
    assert environment(model={"cacheClaimName": "cache"})["VLLM_CACHE_ROOT"] == "/kvpush/cache/vllm"


def test_a_role_that_becomes_wide_after_an_upgrade_gets_a_connector_that_can_run_it():
    def running(image, template, role, **spec):
        manifest = child(resource(**spec), "StatefulSet", role)
        notes = {labels.IMAGE_ANNOTATION: image, labels.TEMPLATE_VERSION_ANNOTATION: template}
        manifest["metadata"]["annotations"] |= notes
        return StatefulSet.parse(manifest)

    spec, old = read_inference(resource(decode=TWO_NODES)).spec, [running("old", "1", role) for role in Role]
    assert [Observed(old, []).connector_source(spec, role) for role in Role] == [old[0], None]
    later = Observed([*old, running("new", "4", "decode", decode=TWO_NODES)], [])
    assert [later.connector_source(spec, role).connector_image for role in Role] == ["old", "new"]
    last_release = Observed([running("last", "3", role) for role in Role], [])  # whose connector runs wide engines
    assert [last_release.connector_source(spec, role).connector_image for role in Role] == ["last", "last"]


def test_only_a_whole_engine_has_endpoints_and_a_headless_pod_has_none():
    def endpoints(shape, *ordinals):
        return [(each.name, each.port) for each in endpoints_of(pod(f"s-{n}", shape=shape) for n in ordinals)]

    expected = [("s-2-dp0", 8000), ("s-2-dp1", 8001), ("s-3-dp2", 8000), ("s-3-dp3", 8001)]
    assert endpoints(Shape(data=4, pods=2), 3, 2, 1) == expected
    assert endpoints(Shape(tensor=16, pods=2), 0, 1, 2, 3) == [("s-0", 8000), ("s-2", 8000)]


def crashing(name, message):
    status = {"name": "vllm", "restartCount": 3, "lastState": {"terminated": {"message": message}}}
    return pod(name, node="node", status={"containerStatuses": [status]})


CANNOT_MEET = "kvpush: PodsCannotMeet: waited 600 s"
GATED = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}]}


@pytest.mark.parametrize(
    ("pods", "reasons"),
    [
        ([crashing("s-0", f"{ENDED_WITH_PEER} s-1"), crashing("s-1", "KeyError: 1")], {"s-1": "CrashLoop"}),
        ([crashing("s-0", CANNOT_MEET), pod("s-1")], {"s-1": "InsufficientGPUs"}),
        ([crashing(name, CANNOT_MEET) for name in ("s-0", "s-1")], dict.fromkeys(("s-0", "s-1"), "PodsCannotMeet")),
        ([crashing("s-0", "ValueError: Non-MoE models do not support external")], {"s-0": "NotMixtureOfExperts"}),
        ([pod("s-0", gated=True, status=GATED)], {}),
    ],
)
def test_the_problem_is_that_of_the_pod_at_fault(pods, reasons):
    assert {each.pod_uid: each.reason for each in find_problems(Observed([], pods))} == reasons


def test_a_gate_that_has_just_been_lifted_is_no_problem_either():
    assert not find_problems(Observed([], [pod("s-0", status=GATED)]))

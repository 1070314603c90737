import json
import uuid

from kvpush_lab import deploy, paths
from kvpush_lab.processes import run
from kvpush_lab.stack import KVPUSH
from kvpush_operator.manifests.internal_key import SECRET_NAME
from tests.support.cluster_state import CHILDREN, ENGINES, engine_uids, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import conditions, named, pretend_resource


def test_the_rendered_example_is_accepted_and_fills_one_p5en_node(kubectl, eventually, request):
    kubectl("cordon", "p5en-a2")  # or the engines would be spread
    request.addfinalizer(lambda: kubectl("uncordon", "p5en-a2"))
    rendered = run(KVPUSH, "render", "-f", paths.CHECKOUT / "examples" / "p5en.yaml")
    kubectl("apply", "--validate=strict", "-f", "-", stdin=rendered)

    def nodes():
        bound = [pod["spec"]["nodeName"] for pod in kubectl.items("pods", ENGINES) if "nodeName" in pod["spec"]]
        return len(bound) == 3 and set(bound)

    (node,) = eventually(nodes)
    assert node.startswith("p5en-")


def test_a_resource_becomes_ready_and_says_so(kubectl, eventually):
    kubectl.apply(pretend_resource(prefill={"replicas": 2}))
    eventually(lambda: reason(kubectl, "Ready") == "WaitingForEngines")
    settle(kubectl, eventually)
    kubectl("wait", "--for=condition=Ready", "di/qwen", "--timeout=5s")
    status = kubectl.get("di", "qwen")["status"]
    assert status["endpoint"] == f"http://qwen.{kubectl.namespace}.svc:8000"
    assert len(kubectl.items("pods", status["prefill"]["selector"])) == status["prefill"]["updated"] == 2
    heading, row = (line.split() for line in kubectl("get", "di").splitlines())
    assert heading == ["NAME", "READY", "REASON", "DEGRADED", "PREFILL", "DECODE", "MODEL", "ZONE", "AGE"]
    assert row[:-1] == ["qwen", "True", "Serving", "False", "2/2", "1/1", "hf://Qwen/Qwen3-32B", status["zone"]]
    assert "GPUs that share each layer" in kubectl("explain", "di.spec.prefill.parallelism.tensor")


def test_the_operator_writes_nothing_on_the_resource_but_its_status(kubectl, eventually):
    kubectl("create", "-f", "-", stdin=json.dumps(pretend_resource()))
    settle(kubectl, eventually)
    metadata = json.loads(kubectl("get", "di", "qwen", "-o", "json", "--show-managed-fields"))["metadata"]
    assert not metadata.keys() & {"annotations", "labels", "finalizers"}
    assert {m.get("subresource") for m in metadata["managedFields"] if m["manager"] == "kvpush"} == {"status"}


def test_engines_stay_in_one_zone_and_are_told_their_topology(kubectl, eventually):
    whole_node = {"parallelism": {"tensor": 8}}
    kubectl.apply(pretend_resource(prefill=whole_node, decode=whole_node, placement={"zoneID": "usw2-az1"}))
    settle(kubectl, eventually)
    pods = kubectl.items("pods", ENGINES)
    assert {pod["spec"]["nodeName"] for pod in pods} == {"p5en-a1", "p5en-a2"}
    for pod in pods:
        node = pod["spec"]["nodeName"]
        assert json.loads(pod["metadata"]["annotations"]["kvpush.io/topology"]) == {
            "node": node,
            "zone": "us-west-2a",
            "zone_id": "usw2-az1",
            "network_layers": ["nn-a", "nn-a-spine", f"nn-{node}"],
        }


def test_an_engine_that_does_not_fit_its_peers_zone_waits_and_never_takes_another(kubectl, eventually):
    whole_node = {"parallelism": {"tensor": 8}}
    kubectl.apply(pretend_resource(prefill=whole_node | {"replicas": 2}, decode=whole_node))

    def all_judged():
        pods = kubectl.items("pods", ENGINES)
        return len(pods) == 3 and all(pod["status"].get("conditions") for pod in pods) and pods

    nodes = [pod["spec"].get("nodeName") for pod in eventually(all_judged)]
    assert None in nodes
    assert len({node[:-1] for node in nodes if node}) == 1


def test_scaling_restarts_nothing(kubectl, eventually):
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    before = engine_uids(kubectl)
    for replicas in (3, 1):
        kubectl.apply(pretend_resource(decode={"replicas": replicas}, router={"replicas": replicas}))
        settle(kubectl, eventually)
        assert len(engine_uids(kubectl)) == 1 + replicas
        assert before <= engine_uids(kubectl)


def test_an_edit_replaces_the_engines_and_removes_the_old_revision(kubectl, eventually):
    two = {"replicas": 2}
    kubectl.apply(pretend_resource(prefill=two, decode=two))
    settle(kubectl, eventually)
    kubectl.apply(pretend_resource(prefill=two, decode=two, engine={"image": "vllm:next"}))

    def rolled_out_while_ready():
        assert conditions(kubectl.get("di", "qwen"))["Ready"]["status"] == "True"
        return reason(kubectl, "Progressing") == "UpToDate" and len(kubectl.items("statefulsets")) == 2

    eventually(rolled_out_while_ready, PretendKubelet(kubectl))
    assert [named(pod["spec"]["containers"])["vllm"]["image"] for pod in kubectl.items("pods", ENGINES)] == [
        "vllm:next"
    ] * 4


def test_deleting_removes_every_child(kubectl, eventually):
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    eventually(lambda: kubectl.get("configmap", "qwen-pairing"))
    kubectl("delete", "di", "qwen")
    # The garbage collector learns of a new CRD only every 30 s.
    eventually(lambda: not kubectl.items(f"{CHILDREN},pods", "kvpush.io/instance"), PretendKubelet(kubectl))


def test_a_refused_child_is_reported_and_retried(kubectl, eventually):
    kubectl("create", "quota", "none", "--hard=count/deployments.apps=0")
    eventually(lambda: kubectl.get("quota", "none")["status"].get("used"))
    kubectl.apply(pretend_resource())
    eventually(lambda: reason(kubectl, "Degraded") == "ChildRefused")
    assert "exceeded quota" in conditions(kubectl.get("di", "qwen"))["Degraded"]["message"]
    kubectl("delete", "quota", "none")  # which the operator does not watch
    eventually(lambda: reason(kubectl, "Degraded") == "AsExpected")


def test_the_router_may_read_its_members_and_its_plan_and_nothing_else(kubectl, eventually):
    kubectl.apply(pretend_resource())
    eventually(lambda: kubectl.get("rolebinding", "qwen-router"))

    def may(*what):
        return kubectl.succeeds("auth", "can-i", *what, f"--as=system:serviceaccount:{kubectl.namespace}:qwen-router")

    eventually(lambda: may("watch", "endpointslices") and may("watch", "configmaps/qwen-pairing"))
    denied = [("list", "configmaps"), ("get", "secrets"), ("list", "pods"), ("patch", "configmaps/qwen-pairing")]
    assert not any(may(*what) for what in denied)


def test_each_resource_has_an_internal_key_that_lasts_and_the_operator_may_touch_no_other_secret(kubectl, eventually):
    def keys():
        return {name: deploy.internal_key(kubectl, name) for name in ("qwen", "other")}

    def may(*what):
        return kubectl.succeeds("auth", "can-i", *what, "--as=system:serviceaccount:kvpush-system:kvpush-operator")

    kubectl.apply(pretend_resource(), pretend_resource("other"))
    made = eventually(lambda: all((found := keys()).values()) and found)
    assert made["qwen"] != made["other"]
    secret = kubectl.get("secret", SECRET_NAME)["metadata"]
    assert {each["name"] for each in secret["ownerReferences"]} == set(made)
    verbs = ("get", "list", "watch", "create", "patch", "update", "delete")
    assert not any(may(verb, what) for verb in verbs for what in ("secrets", "secrets/hub-token"))

    kubectl("delete", "secret", SECRET_NAME)
    nudge = ["annotate", "di", "--all", "--overwrite"]  # or it would wait for the next resync
    eventually(lambda: kubectl(*nudge, f"nudge={uuid.uuid4()}") and keys() == made)

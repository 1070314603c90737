"""Counts that are not the spec's: from `kubectl scale`, the real HPA controller, and the built-in autoscaler."""

import msgspec

from kvpush_common import labels
from kvpush_common.router_contract import REPORT_ROUTE, Demand, RouterReport
from kvpush_lab import deploy, paths
from kvpush_lab.pretend_pods import pod_address, pretend_pods
from tests.support.cluster_state import engine_uids, events, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import pretend_resource


def summary(kubectl, role="decode"):
    return kubectl.get("di", "qwen").get("status", {}).get(role, {}).get("summary")


def test_a_role_is_scaled_until_its_count_in_the_spec_is_edited_and_the_spec_is_never_written(
    kubectl, eventually, operator
):
    kubectl.apply(pretend_resource(decode={"replicas": 2}))
    settle(kubectl, eventually)
    first, kubelet = engine_uids(kubectl), PretendKubelet(kubectl)
    kubectl("scale", "inferencerole/qwen-decode", "--replicas=3")
    eventually(lambda: summary(kubectl) == "3/3", kubelet)
    eventually(lambda: kubectl.get("inferencerole", "qwen-decode")["status"]["ready"] == 3)
    assert len(kubectl.items("pods", kubectl.get("inferencerole", "qwen-decode")["status"]["selector"])) == 3
    assert first < engine_uids(kubectl) and kubectl.get("di", "qwen")["metadata"]["generation"] == 1

    operator.daemon.kill()
    operator.start()
    kubectl.apply(pretend_resource(decode={"replicas": 2, "args": ["--max-num-seqs=9"]}))
    settle(kubectl, eventually)
    assert summary(kubectl) == "3/3"
    kubectl.patch("di", "qwen", {"spec": {"decode": {"replicas": 1}}})
    eventually(lambda: summary(kubectl) == "1/1", kubelet)
    assert kubectl.get("inferencerole", "qwen-decode")["spec"]["replicas"] == 1


def test_hpas_scale_a_role_and_the_routers_and_nothing_sets_them_back(kubectl, eventually):
    """With no metrics, an HPA still brings a count up to its minimum."""
    kubectl.apply(pretend_resource())
    settle(kubectl, eventually)
    kubectl("apply", "-f", str(paths.CHECKOUT / "examples/router-hpa.yaml"))
    kubectl.patch("hpa", "qwen-router", {"spec": {"minReplicas": 3}})
    kubectl("autoscale", "inferencerole/qwen-prefill", "--min=2", "--max=4")

    def counts():
        return summary(kubectl, "prefill"), kubectl.get("deployment", "qwen-router")["status"].get("readyReplicas")

    eventually(lambda: counts() == ("2/2", 3) and reason(kubectl, "Progressing") == "UpToDate", PretendKubelet(kubectl))
    kubectl("delete", "hpa", "--all")  # so that they could not win a fight
    kubectl.patch("di", "qwen", {"spec": {"router": {"logLevel": "debug"}}})
    settle(kubectl, eventually)
    assert counts() == ("2/2", 3)
    kubectl.patch("di", "qwen", {"spec": {"router": {"replicas": 1}}})
    eventually(lambda: counts() == ("2/2", 1), PretendKubelet(kubectl))


def test_an_autoscaled_count_outlasts_a_restart_a_rollout_and_kubectl_scale(kubectl, eventually, operator):
    role = {"autoscaling": {"maxReplicas": 4}}
    kubectl.apply(pretend_resource(decode=role))
    settle(kubectl, eventually)
    operator.daemon.kill()
    kubectl.patch("di", "qwen", {"status": {"autoscaling": {"decode": 3}}}, "--subresource=status")
    operator.start()
    kubectl.apply(pretend_resource(decode=role | {"args": ["--max-num-seqs=9"]}))
    settle(kubectl, eventually)
    assert summary(kubectl) == "3/3"
    kubectl("scale", "inferencerole/qwen-decode", "--replicas=1")
    eventually(lambda: events(kubectl, "ReplicasReset"))
    eventually(lambda: kubectl.get("inferencerole", "qwen-decode")["spec"]["replicas"] == 3)
    assert summary(kubectl) == "3/3"
    kubectl.apply(pretend_resource(decode={"replicas": 2, "args": ["--max-num-seqs=9"]}))
    eventually(lambda: summary(kubectl) == "2/2", PretendKubelet(kubectl))


def test_an_idle_model_frees_its_gpus_stays_ready_and_is_woken_by_a_request(kubectl, eventually):
    kubectl.apply(pretend_resource(router={"replicas": 1}, autoscaling={"idleSecondsToZero": 1}))
    settle(kubectl, eventually)
    address, kubelet = pod_address(500), PretendKubelet(kubectl)
    with pretend_pods([address]) as server:

        def say(idle_seconds):
            server.pages[address, REPORT_ROUTE] = msgspec.json.encode(RouterReport(demand=Demand(idle_seconds)))

        # The autoscaler's first write would undo the next one.
        eventually(lambda: kubectl.get("di", "qwen")["status"].get("autoscaling", {}).get("state"))
        kubectl.patch("di", "qwen", {"status": {"autoscaling": {"state": "Asleep"}}}, "--subresource=status")
        eventually(lambda: not engine_uids(kubectl) and reason(kubectl, "Progressing") == "UpToDate", kubelet)
        say(None)  # and no sooner: a router that reaches no engine would show an outage while the model is awake
        router = kubectl.items("pods", f"{labels.ROLE}={labels.ROUTER_ROLE}")[0]
        kubelet.report(router["metadata"]["name"], {"podIP": address})
        eventually(lambda: server.requests[REPORT_ROUTE])
        conditions = deploy.current_conditions(kubectl, "qwen")
        assert (conditions["Ready"]["status"], conditions["Ready"]["reason"]) == ("True", "Asleep")
        assert kubectl.items("endpointslices", labels.ASLEEP)
        say(0)
        eventually(lambda: reason(kubectl, "Ready") == "Waking" and len(engine_uids(kubectl)) == 2)
    assert reason(kubectl, "Degraded") == "AsExpected" and not events(kubectl, "NotServing")
    assert kubectl.get("di", "qwen")["metadata"]["generation"] == 1


def test_all_else_works_without_the_roles_crd(admin, kubectl, eventually, operator):
    operator.daemon.kill()
    admin("delete", "crd", "inferenceroles.kvpush.io")
    try:
        operator.start()
        kubectl.apply(pretend_resource(decode={"replicas": 2}))
        settle(kubectl, eventually)
        assert summary(kubectl) == "2/2"
    finally:
        operator.daemon.kill()
        deploy.install_chart(admin)
        admin("wait", "--for=condition=Established", "crd", "--all")
        operator.start()
    eventually(lambda: [each["spec"]["replicas"] for each in kubectl.items("inferenceroles")] == [2, 1])

"""Counts that others set, with `kubectl scale` and the real HPA controller."""

from kvpush_lab import deploy, paths
from tests.support.cluster_state import engine_uids, reason, settle
from tests.support.pretend_nodes import PretendKubelet
from tests.support.resources import resource


def summary(kubectl, role="decode"):
    return kubectl.get("di", "qwen").get("status", {}).get(role, {}).get("summary")


def test_a_role_is_scaled_until_its_count_in_the_spec_is_edited_and_the_spec_is_never_written(
    kubectl, eventually, operator
):
    kubectl.apply(resource(decode={"replicas": 2}))
    settle(kubectl, eventually)
    first, kubelet = engine_uids(kubectl), PretendKubelet(kubectl)
    kubectl("scale", "inferencerole/qwen-decode", "--replicas=3")
    eventually(lambda: summary(kubectl) == "3/3", kubelet)
    eventually(lambda: kubectl.get("inferencerole", "qwen-decode")["status"]["ready"] == 3)
    assert len(kubectl.items("pods", kubectl.get("inferencerole", "qwen-decode")["status"]["selector"])) == 3
    assert first < engine_uids(kubectl) and kubectl.get("di", "qwen")["metadata"]["generation"] == 1

    operator.daemon.kill()
    operator.start()
    kubectl.apply(resource(decode={"replicas": 2, "args": ["--max-num-seqs=9"]}))
    settle(kubectl, eventually)
    assert summary(kubectl) == "3/3"
    kubectl.patch("di", "qwen", {"spec": {"decode": {"replicas": 1}}})
    eventually(lambda: summary(kubectl) == "1/1", kubelet)
    assert kubectl.get("inferencerole", "qwen-decode")["spec"]["replicas"] == 1


def test_hpas_scale_a_role_and_the_routers_and_nothing_sets_them_back(kubectl, eventually):
    """With no metrics, an HPA still brings a count up to its minimum."""
    kubectl.apply(resource())
    settle(kubectl, eventually)
    kubectl("apply", "-f", str(paths.CHECKOUT / "examples/router-hpa.yaml"))
    kubectl.patch("hpa", "qwen-router", {"spec": {"minReplicas": 3}})
    kubectl("autoscale", "inferencerole/qwen-prefill", "--min=2", "--max=4")

    def counts():
        return summary(kubectl, "prefill"), kubectl.get("deployment", "qwen-router")["status"].get("readyReplicas")

    eventually(
        lambda: counts() == ("2/2", 3) and reason(kubectl, "Progressing") == "UpToDate", PretendKubelet(kubectl), 60
    )
    kubectl("delete", "hpa", "--all")  # so that they could not win a fight
    kubectl.patch("di", "qwen", {"spec": {"router": {"logLevel": "debug"}}})
    settle(kubectl, eventually)
    assert counts() == ("2/2", 3)
    kubectl.patch("di", "qwen", {"spec": {"router": {"replicas": 1}}})
    eventually(lambda: counts() == ("2/2", 1), PretendKubelet(kubectl))


def test_all_else_works_without_the_roles_crd(admin, kubectl, eventually, operator):
    operator.daemon.kill()
    admin("delete", "crd", "inferenceroles.kvpush.io")
    try:
        operator.start()
        kubectl.apply(resource(decode={"replicas": 2}))
        settle(kubectl, eventually)
        assert summary(kubectl) == "2/2"
    finally:
        operator.daemon.kill()
        deploy.install_chart(admin)
        admin("wait", "--for=condition=Established", "crd", "--all")
        operator.start()
    eventually(lambda: [each["spec"]["replicas"] for each in kubectl.items("inferenceroles")] == [2, 1])

from kvpush_common.kube import KubeError
from kvpush_operator.act.refusals import explain_refusal


def test_a_resize_that_kueue_refuses_says_how_to_avoid_it():
    cause = "spec.replicas: Invalid value: 2: field is immutable"
    said = f'admission webhook "vstatefulset.kb.io" denied the request: {cause}'
    problem = explain_refusal(KubeError(403, said))
    assert problem.reason == "ChildRefused"
    assert said in problem.message
    assert "LocalQueue" in problem.message


def test_a_resource_that_is_named_after_kueue_does_not_get_that_advice():
    problem = explain_refusal(KubeError(403, 'deployments.apps "kueue-trial-router" is forbidden: exceeded quota'))
    assert problem.reason == "ChildRefused"
    assert "LocalQueue" not in problem.message


def test_an_error_that_may_pass_is_no_problem():
    assert explain_refusal(KubeError(503, "etcdserver: leader changed")) is None

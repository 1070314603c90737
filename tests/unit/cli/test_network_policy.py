import pytest

from kvpush_cli.doctor.findings import Facts
from kvpush_cli.doctor.network_policy import enforcement
from kvpush_common import kinds


def daemon_set(name, *args, nodes=3):
    template = {"spec": {"containers": [{"name": name}, {"name": "agent", "args": list(args)}]}}
    return {"metadata": {"name": name}, "spec": {"template": template}, "status": {"desiredNumberScheduled": nodes}}


@pytest.mark.parametrize(
    ("daemon_sets", "level", "words"),
    [
        ([daemon_set("aws-node", "--enable-network-policy=false")], "warning", "enableNetworkPolicy"),
        ([daemon_set("aws-node", "--enable-network-policy=true")], "ok", "aws-node"),
        ([daemon_set("aws-node"), daemon_set("calico-node")], "ok", "calico-node"),
        ([daemon_set("cilium", nodes=0), daemon_set("kube-proxy")], "warning", "Not enforced"),
    ],
)
def test_the_doctor_tells_whether_network_policy_is_enforced(daemon_sets, level, words):
    (finding,) = enforcement(Facts({}, {kinds.DAEMON_SET: daemon_sets, kinds.NODE: []}))
    assert (finding.level, words in finding.message + finding.fix) == (level, True)

"""The lab enforces no NetworkPolicy, so this reads the policy as a network plugin would."""

import pytest

from tests.support.resources import children, resource

PROMETHEUS = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
CHILDREN = children(resource(networkPolicy={"metricsFrom": [PROMETHEUS]}))
(POLICY,) = (child["spec"] for child in CHILDREN if child["kind"] == "NetworkPolicy")
LABELS = [child["spec"]["template"]["metadata"]["labels"] for child in CHILDREN if "template" in child.get("spec", ())]
PREFILL, DECODE, ROUTER = LABELS
OPERATOR = {"app.kubernetes.io/name": "kvpush"}
API, FILES, SIDE_CHANNEL, UCX = 8000, 8099, 5600, 41234


def selects(selector, labels):
    expressions = all(labels.get(term["key"]) in term["values"] for term in selector.get("matchExpressions", ()))
    return expressions and selector.get("matchLabels", {}).items() <= labels.items()


def open_ports(namespace, labels):
    def is_peer(peer):
        own = {"matchLabels": {"kubernetes.io/metadata.name": "own"}}
        in_namespace = selects(peer.get("namespaceSelector", own), {"kubernetes.io/metadata.name": namespace})
        return in_namespace and selects(peer.get("podSelector", {}), labels)

    rules = [rule for rule in POLICY["ingress"] if any(map(is_peer, rule["from"]))]
    everything = [{"port": port} for port in (API, FILES, SIDE_CHANNEL, UCX)]
    return {port["port"] for rule in rules for port in rule.get("ports", everything)}


def test_it_guards_both_roles_and_not_the_router():
    assert [selects(POLICY["podSelector"], labels) for labels in LABELS] == [True, True, False]


@pytest.mark.parametrize(
    ("namespace", "labels", "ports"),
    [
        ("own", PREFILL, {API, FILES, SIDE_CHANNEL, UCX}),
        ("own", DECODE, {API, FILES, SIDE_CHANNEL, UCX}),
        ("own", ROUTER, {API}),
        ("own", ROUTER | {"kvpush.io/role": "bench"}, {API}),
        ("kvpush-system", OPERATOR, {API, FILES}),
        ("monitoring", {}, {API}),
        ("own", {}, set()),
        ("own", OPERATOR, set()),
        ("own", PREFILL | {"kvpush.io/instance": "another"}, set()),
        ("elsewhere", ROUTER, set()),
    ],
)
def test_who_may_reach_an_engine(namespace, labels, ports):
    assert open_ports(namespace, labels) == ports

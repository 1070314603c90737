"""Builds the NetworkPolicy that limits who may reach the engines. It also covers the ports that no key closes."""

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import FILES_PORT, Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import meta
from kvpush_operator.manifests.installation import OPERATOR_LABELS, Installation


def build_network_policy(inference: Inference, installation: Installation, pod_endpoints: int) -> Manifest:
    engines = meta.selector_of_roles(inference, list(Role))
    routers = {"podSelector": {"matchLabels": meta.selector(inference, labels.ROUTER_ROLE)}}
    bench = {"podSelector": {"matchLabels": meta.selector(inference, labels.BENCH_ROLE)}}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": installation.namespace}},
        "podSelector": {"matchLabels": OPERATOR_LABELS},
    }
    api = [{"protocol": "TCP", "port": port} for port in labels.http_ports(pod_endpoints).values()]
    ingress = [
        # Every port: each role dials the other's side channel, and UCX, NCCL and vLLM's ranks listen where they like.
        {"from": [{"podSelector": engines}]},
        {"from": [routers, bench, operator, *inference.spec.network_policy.metrics_from], "ports": api},
        {"from": [operator], "ports": [{"protocol": "TCP", "port": FILES_PORT}]},
    ]
    spec = {"podSelector": engines, "policyTypes": ["Ingress"], "ingress": ingress}
    name, own_labels = meta.child_name(inference, "engines"), {labels.INSTANCE: inference.name}
    return meta.child(kinds.NETWORK_POLICY, inference, name, own_labels, spec=spec)

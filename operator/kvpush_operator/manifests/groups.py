"""What the pods of a wide engine need beyond a lone server's: flags, ports, variables and a way to find each other.

The launcher works out each server's rank, GPUs and addresses, since a StatefulSet's pods all have one template.
"""

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector import contract
from kvpush_connector.contract import Role
from kvpush_connector.shape import Shape
from kvpush_operator.api.profiles import ACROSS_EFA_ENVIRONMENT, EXPERTS_ACROSS_EFA_ENVIRONMENT
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.spec import Parallelism
from kvpush_operator.manifests import meta, pods

GROUP_PORT_NAME = "group"


def peers_service_name(inference: Inference) -> str:
    return meta.child_name(inference, "peers")


def build_peers_service(inference: Inference) -> Manifest:
    """Gives pods DNS names before they are ready, which they cannot be until they have met."""
    spec = {
        "clusterIP": "None",
        "selector": {labels.INSTANCE: inference.name, labels.SPANS_PODS: "true"},
        "publishNotReadyAddresses": True,
        "ports": [{"name": GROUP_PORT_NAME, "port": contract.GROUP_PORT}],
    }
    own_labels = {labels.INSTANCE: inference.name}
    return meta.child(kinds.SERVICE, inference, peers_service_name(inference), own_labels, spec=spec)


def parallelism_flags(parallelism: Parallelism) -> list[str]:
    flags = ["--tensor-parallel-size", str(parallelism.tensor)]
    if parallelism.pipeline > 1:
        flags += ["--pipeline-parallel-size", str(parallelism.pipeline)]
    if parallelism.data > 1:
        flags += ["--data-parallel-size", str(parallelism.data)]
    return flags + ["--enable-expert-parallel"] * parallelism.expert


def group_ports(shape: Shape) -> list[Manifest]:
    more = list(labels.http_ports(shape.pod_endpoints).items())[1:]
    ports = [*more, (GROUP_PORT_NAME, contract.GROUP_PORT)] if shape.is_group else []
    return [{"name": name, "containerPort": port} for name, port in ports]


def engine_probes(shape: Shape, load_seconds: int) -> Manifest:
    """A group's supervisor answers for the whole engine. A server that has lost a peer still calls itself well."""
    port, alive = (GROUP_PORT_NAME, contract.ALIVE_ROUTE) if shape.is_group else (labels.HTTP_PORT_NAME, "/health")
    return {
        "startupProbe": pods.http_probe("/health", period=2, failures=load_seconds // 2, port=port),
        "readinessProbe": pods.http_probe("/health", period=2, failures=3, port=port),
        "livenessProbe": pods.http_probe(alive, period=10, failures=6, timeout=10, port=port),
    }


def group_environment(inference: Inference, role: Role) -> list[Manifest]:
    spec = inference.spec
    shape = spec.role(role).shape
    values = {contract.SHAPE_VARIABLE: shape.to_json()} if shape.is_group else {}
    if shape.pods > 1:
        values[contract.FIRST_POD_HOST_VARIABLE] = f"{{pod}}.{peers_service_name(inference)}"
    if shape.pods > 1 and spec.profile_of(role).efas:
        values |= ACROSS_EFA_ENVIRONMENT | (
            EXPERTS_ACROSS_EFA_ENVIRONMENT if spec.role(role).parallelism.expert else {}
        )
    return [pods.env_value(name, value) for name, value in values.items()]

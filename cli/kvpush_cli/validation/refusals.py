"""Finds what the API server would refuse in a resource's children, and what would keep routers from its engines."""

from collections.abc import Iterator

from kvpush_cli.validation.checks import formatted, labelled
from kvpush_cli.validation.rules import RULES
from kvpush_cli.validation.schema import rule_faults, shape_faults
from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests.built_pods import BuiltPod, Fault, Path, build_pods, templates_of
from kvpush_operator.manifests.pods import PROBES

TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")


def find_refusals(manifest: Manifest, inference: Inference) -> list[Fault]:
    """Takes a resource that has passed its own schema, both as written and as read."""
    whole = list(_whole_parts(manifest, inference))
    templates = [
        (("spec", part, "podTemplate"), each, "V1PodTemplateSpec") for part, each in templates_of(inference).items()
    ]
    faults: list[Fault] = [((str(field),), "unknown field") for field in manifest if field not in TOP_LEVEL]
    faults += [fault for path, part, type_name in (*whole, *templates) for fault in shape_faults(part, type_name, path)]
    if faults:  # the rules rely on the shapes
        return faults
    faults = [fault for path, part, type_name in whole for fault in rule_faults(part, type_name, RULES, path)]
    faults += [(("spec", "router", "service", *path), why) for path, why in _service(inference)]
    if not faults:  # or a bad variable would be reported again in each pod
        faults = [(pod.origin(path), why) for pod in build_pods(inference) for path, why in _pod(pod)]
    return list(dict.fromkeys(faults))


def _whole_parts(manifest: Manifest, inference: Inference) -> Iterator[tuple[Path, Manifest, str]]:
    """The parts that Kubernetes takes as they are, with nothing merged in."""
    spec = inference.spec
    yield ("metadata",), {field: value for field, value in manifest["metadata"].items() if value}, "V1ObjectMeta"
    for n, peer in enumerate(spec.network_policy.metrics_from):
        yield ("spec", "networkPolicy", "metricsFrom", n), peer, "V1NetworkPolicyPeer"
    for part in ("engine", *map(str, Role)):
        for n, variable in enumerate(getattr(spec, part).env):
            yield ("spec", part, "env", n), variable.explicit(), "V1EnvVar"


def _service(inference: Inference) -> Iterator[Fault]:
    service = inference.spec.router.service.explicit()
    yield from labelled(service, "labels")
    yield from labelled(service, "annotations", are_annotations=True)
    yield from formatted(service, "label name", "loadBalancerClass")


def _pod(pod: BuiltPod) -> Iterator[Fault]:
    spec = pod.template["spec"]
    if faults := list(rule_faults(pod.template, "V1PodTemplateSpec", RULES)):
        yield from faults
        return
    for field in ("initContainers", "containers"):
        for n, container in enumerate(spec.get(field, ())):
            if not container.get("image", "").strip():
                advice = f"To change kvpush's own container, name it {pod.container_name}"
                yield ("spec", field, n, "image"), f"required, because {container['name']} is a new container. {advice}"
    ports = pod.container["ports"]
    for n, port in enumerate(ports):
        if port.get("name") == labels.HTTP_PORT_NAME and port.get("protocol", "TCP") != "TCP":
            yield ("spec", "containers", 0, "ports", n, "protocol"), "must be TCP, since requests come to this port"
    for probe in PROBES:
        for action in ("httpGet", "tcpSocket"):
            name = pod.container[probe].get(action, {}).get("port")
            if isinstance(name, str) and all(port.get("name") != name for port in ports):
                why = f"no port is named {name}, so the pod would never be ready. kvpush's is {labels.HTTP_PORT_NAME}"
                yield ("spec", "containers", 0, probe, action, "port"), why

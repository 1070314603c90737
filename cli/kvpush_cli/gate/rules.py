"""The API server's own checks of a pod's parts, which its schema does not state. Each rule is for one type.

These are the ones that a template is likely to break. A test compares them with the real API server, both ways.
"""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from kvpush_cli.gate.schema import Fault, Path, Rule
from kvpush_common.kinds import Manifest
from kvpush_operator.api.base import DNS_LABEL, DNS_NAME
from kvpush_operator.manifests.merge import PROBE_HANDLERS

_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
FORMATS = {
    "DNS label": rf"(?=.{{1,63}}$){DNS_LABEL}",
    "DNS name": rf"(?=.{{1,253}}$){DNS_NAME}",
    "label name": rf"((?=[^/]{{1,253}}/){DNS_NAME}/)?{_WORD}",
    "label value": rf"({_WORD})?",
    "port name": rf"(?=.{{1,15}}$)(?=.*[a-z])(?!.*--){DNS_LABEL}",
    "variable name": r"[ -<>-~]+",
    "field of a pod": r"metadata\.(name|namespace|uid|labels|annotations|(labels|annotations)\['.+'\])"
    r"|spec\.(nodeName|serviceAccountName)|status\.(hostIP|podIP)s?",
}
PLAIN_RESOURCES = re.compile(r"cpu|memory|ephemeral-storage|hugepages-.+")


def formatted(part: Manifest, format: str, *fields: str) -> Iterator[Fault]:
    for field in fields:
        if part.get(field) and not re.fullmatch(FORMATS[format], part[field]):
            yield (field,), f"must be a valid {format}"


def labelled(part: Manifest, field: str, are_annotations: bool = False) -> Iterator[Fault]:
    for name, value in part.get(field, {}).items():
        if not re.fullmatch(FORMATS["label name"], str(name).lower() if are_annotations else str(name)):
            yield (field, str(name)), "must be a valid label name"
        elif not are_annotations and not re.fullmatch(FORMATS["label value"], value):
            yield (field, str(name)), "must be a valid label value"


def _one_of(part: Manifest, field: str, *allowed: str) -> Iterator[Fault]:
    if part.get(field) and part[field] not in allowed:
        yield (field,), f"must be {' or '.join(allowed)}"


def _between(part: Manifest, least: int, most: int, *fields: str) -> Iterator[Fault]:
    for field in fields:
        if isinstance(part.get(field), int) and not least <= part[field] <= most:
            yield (field,), f"must be from {least} to {most}"


def _exactly_one(given: set[str], what: str) -> Iterator[Fault]:
    if len(given) != 1:
        yield (), f"must have exactly one {what}{': it has ' + ' and '.join(sorted(given)) if given else ''}"


def _unique(items: list[tuple[Path, Any]]) -> Iterator[Fault]:
    counts = Counter(value for _, value in items)
    yield from ((path, f"{value} is used twice") for path, value in items if value and counts[value] > 1)


def _metadata(metadata: Manifest) -> Iterator[Fault]:
    yield from formatted(metadata, "DNS label", "namespace")
    yield from labelled(metadata, "labels")
    yield from labelled(metadata, "annotations", are_annotations=True)


def _pod(pod: Manifest) -> Iterator[Fault]:
    yield from labelled(pod, "nodeSelector")
    yield from _one_of(pod, "restartPolicy", "Always")
    yield from _one_of(pod, "dnsPolicy", "ClusterFirst", "ClusterFirstWithHostNet", "Default", "None")
    yield from _one_of(pod, "preemptionPolicy", "PreemptLowerPriority", "Never")
    yield from formatted(pod, "DNS name", "serviceAccountName", "priorityClassName", "runtimeClassName", "nodeName")
    yield from formatted(pod, "DNS label", "hostname", "subdomain")
    yield from (
        ((field,), "a long-running pod cannot have this")
        for field in ("activeDeadlineSeconds", "ephemeralContainers")
        if pod.get(field)
    )
    if pod.get("dnsPolicy") == "None" and not pod.get("dnsConfig", {}).get("nameservers"):
        yield ("dnsPolicy",), "None needs dnsConfig.nameservers"
    if pod.get("shareProcessNamespace") and pod.get("hostPID"):
        yield ("shareProcessNamespace",), "cannot be set with hostPID"
    containers = [
        ((field, n), each) for field in ("initContainers", "containers") for n, each in enumerate(pod.get(field, ()))
    ]
    yield from _unique([((*path, "name"), each["name"]) for path, each in containers])
    volumes, claims = ({each["name"] for each in pod.get(field, ())} for field in ("volumes", "resourceClaims"))
    for path, container in containers:
        for n, mount in enumerate(container.get("volumeMounts", ())):
            if mount["name"] not in volumes:
                yield (*path, "volumeMounts", n, "name"), f"the pod has no volume named {mount['name']}"
        for n, claim in enumerate(container.get("resources", {}).get("claims", ())):
            if claim["name"] not in claims:
                yield (*path, "resources", "claims", n, "name"), f"resourceClaims has no {claim['name']}"
        if path[0] == "containers" or container.get("restartPolicy") == "Always":
            continue
        for field in container.keys() & {"lifecycle", "livenessProbe", "readinessProbe", "startupProbe"}:
            yield (*path, field), "an init container can have this only with restartPolicy: Always"


def _container(container: Manifest) -> Iterator[Fault]:
    yield from formatted(container, "DNS label", "name")
    yield from _one_of(container, "imagePullPolicy", "Always", "IfNotPresent", "Never")
    yield from _one_of(container, "terminationMessagePolicy", "File", "FallbackToLogsOnError")
    yield from _unique([(("ports", n, "name"), port.get("name")) for n, port in enumerate(container.get("ports", ()))])
    for probe in ("livenessProbe", "startupProbe"):
        yield from (
            ((probe, *path), "must be 1") for path, _ in _between(container.get(probe, {}), 0, 1, "successThreshold")
        )


def _port(port: Manifest) -> Iterator[Fault]:
    yield from formatted(port, "port name", "name")
    yield from _between(port, 1, 65535, "containerPort")
    yield from _between(port, 0, 65535, "hostPort")
    yield from _one_of(port, "protocol", "TCP", "UDP", "SCTP")


def _action(action: Manifest) -> Iterator[Fault]:
    yield from (
        formatted(action, "port name", "port")
        if isinstance(action["port"], str)
        else _between(action, 1, 65535, "port")
    )
    yield from _one_of(action, "scheme", "HTTP", "HTTPS")


def _handler(handler: Manifest) -> Iterator[Fault]:
    yield from _exactly_one(handler.keys() & PROBE_HANDLERS, "action, such as httpGet or exec")
    yield from _between(handler, 0, 2**31 - 1, *(handler.keys() - PROBE_HANDLERS))


def _variable(variable: Manifest) -> Iterator[Fault]:
    yield from formatted(variable, "variable name", "name")
    if variable.get("value") and "valueFrom" in variable:
        yield (), "set value or valueFrom, not both"


def _resources(resources: Manifest) -> Iterator[Fault]:
    requests, limits = (
        {name: parse_quantity(amount) for name, amount in resources.get(side, {}).items()}
        for side in ("requests", "limits")
    )
    for name, amount in (limits | requests).items():
        side, is_device = "requests" if name in requests else "limits", "/" in name
        if not PLAIN_RESOURCES.fullmatch(name) and not (is_device and re.fullmatch(FORMATS["label name"], name)):
            yield (
                (side, name),
                "must be cpu, memory, ephemeral-storage, hugepages-*, or a device such as nvidia.com/gpu",
            )
        elif (is_device or name.startswith("hugepages-")) and amount != limits.get(name):
            yield (side, name), "needs a limit that is equal to it"
        elif is_device and amount % 1:
            yield (side, name), "must be a whole number"
        elif amount > limits.get(name, amount):
            yield (side, name), "must be no more than its limit"


def _security(context: Manifest) -> Iterator[Fault]:
    yield from _between(context, 0, 2**31 - 1, "runAsUser", "runAsGroup", "fsGroup")
    if context.get("privileged") and context.get("allowPrivilegeEscalation") is False:
        yield ("allowPrivilegeEscalation",), "cannot be false in a privileged container"


def _volume(volume: Manifest) -> Iterator[Fault]:
    yield from formatted(volume, "DNS label", "name")
    if sources := volume.keys() - {"name"}:  # with none, it is an emptyDir
        yield from _exactly_one(sources, "source")
    for source, field in (("secret", "secretName"), ("configMap", "name")):
        if source in volume and not volume[source].get(field):
            yield (source, field), "required"


def _mount(mount: Manifest) -> Iterator[Fault]:
    yield from _one_of(mount, "mountPropagation", "None", "HostToContainer", "Bidirectional")
    if (below := mount.get("subPath", "")).startswith("/") or ".." in below.split("/"):
        yield ("subPath",), "must be a relative path within the volume"


def _toleration(toleration: Manifest) -> Iterator[Fault]:
    yield from formatted(toleration, "label name", "key")
    yield from formatted(toleration, "label value", "value")
    yield from _one_of(toleration, "operator", "Equal", "Exists", "Gt", "Lt")
    yield from _one_of(toleration, "effect", "NoSchedule", "PreferNoSchedule", "NoExecute")
    if toleration.get("value") if toleration.get("operator") == "Exists" else not toleration.get("key"):
        yield ("operator",), "Exists takes no value, and any other operator needs a key"
    if "tolerationSeconds" in toleration and toleration.get("effect") != "NoExecute":
        yield ("effect",), "must be NoExecute, with tolerationSeconds"


def _requirement(requirement: Manifest) -> Iterator[Fault]:
    yield from formatted(requirement, "label name", "key")
    yield from _one_of(requirement, "operator", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
    if bool(requirement.get("values")) == (requirement["operator"] in ("Exists", "DoesNotExist")):
        yield ("values",), "Exists and DoesNotExist take none, and the other operators need some"


def _spread(constraint: Manifest) -> Iterator[Fault]:
    yield from _between(constraint, 1, 2**31 - 1, "maxSkew")
    yield from _one_of(constraint, "whenUnsatisfiable", "DoNotSchedule", "ScheduleAnyway")


def _node_selector(selector: Manifest) -> Iterator[Fault]:
    if not selector["nodeSelectorTerms"]:
        yield ("nodeSelectorTerms",), "must have a term"


def _peer(peer: Manifest) -> Iterator[Fault]:
    if ("ipBlock" in peer) == bool(peer.keys() - {"ipBlock"}):
        yield (), "must have either an ipBlock, or selectors"


def _addresses(part: Manifest) -> Iterator[Fault]:
    field = "cidr" if "cidr" in part else "ip"
    try:
        ipaddress.ip_network(part[field], strict=False)
        is_valid = ("/" in part[field]) == (field == "cidr")
    except ValueError:
        is_valid = False
    if not is_valid:
        yield (field,), f"must be an address such as 10.0.0.{'0/16' if field == 'cidr' else '1'}"


RULES: dict[str, Rule] = {
    "V1Container": _container,
    "V1ContainerPort": _port,
    "V1EnvFromSource": lambda source: _exactly_one(source.keys() - {"prefix"}, "source"),
    "V1EnvVar": _variable,
    "V1EnvVarSource": lambda source: _exactly_one(set(source), "source"),
    "V1HTTPGetAction": _action,
    "V1HostAlias": _addresses,
    "V1IPBlock": _addresses,
    "V1LabelSelector": lambda selector: labelled(selector, "matchLabels"),
    "V1LabelSelectorRequirement": _requirement,
    "V1LifecycleHandler": _handler,
    "V1NetworkPolicyPeer": _peer,
    "V1NodeSelector": _node_selector,
    "V1NodeSelectorRequirement": _requirement,
    "V1ObjectFieldSelector": lambda selector: formatted(selector, "field of a pod", "fieldPath"),
    "V1ObjectMeta": _metadata,
    "V1PodAffinityTerm": lambda term: formatted(term, "label name", "topologyKey"),
    "V1PodResourceClaim": lambda claim: _exactly_one(claim.keys() - {"name"}, "source"),
    "V1PodSecurityContext": _security,
    "V1PodSpec": _pod,
    "V1PreferredSchedulingTerm": lambda term: _between(term, 1, 100, "weight"),
    "V1Probe": _handler,
    "V1ResourceRequirements": _resources,
    "V1SeccompProfile": lambda profile: _one_of(profile, "type", "RuntimeDefault", "Unconfined", "Localhost"),
    "V1SecretKeySelector": lambda selector: formatted(selector, "DNS name", "name"),
    "V1SecurityContext": _security,
    "V1TCPSocketAction": _action,
    "V1Toleration": _toleration,
    "V1TopologySpreadConstraint": _spread,
    "V1Volume": _volume,
    "V1VolumeMount": _mount,
    "V1WeightedPodAffinityTerm": lambda term: _between(term, 1, 100, "weight"),
}

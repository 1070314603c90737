"""The API server's own checks of a pod's parts, which its schema does not state. Each rule is for one type.

These are the ones that a template is likely to break. A test compares them with the real API server, both ways.
"""

import ipaddress
import re
from collections.abc import Iterator

from kvpush_cli.validation.checks import (
    FORMATS,
    exactly_one,
    formatted,
    given,
    in_range,
    labelled,
    one_of,
    reference,
    unique,
)
from kvpush_cli.validation.schema import Rule
from kvpush_common.kinds import Manifest
from kvpush_common.quantity import parse_quantity
from kvpush_operator.manifests.built_pods import Fault
from kvpush_operator.manifests.merge import PROBE_HANDLERS

HOST_PATH_TYPES = ("Directory", "DirectoryOrCreate", "File", "FileOrCreate", "Socket", "CharDevice", "BlockDevice")
PLAIN_RESOURCES = re.compile(r"cpu|memory|ephemeral-storage|hugepages-.+")


def _metadata(metadata: Manifest) -> Iterator[Fault]:
    yield from formatted(metadata, "DNS label", "namespace")
    yield from labelled(metadata, "labels")
    yield from labelled(metadata, "annotations", are_annotations=True)


def _pod(pod: Manifest) -> Iterator[Fault]:
    yield from labelled(pod, "nodeSelector")
    yield from one_of(pod, "restartPolicy", "Always")
    yield from one_of(pod, "dnsPolicy", "ClusterFirst", "ClusterFirstWithHostNet", "Default", "None")
    yield from one_of(pod, "preemptionPolicy", "PreemptLowerPriority", "Never")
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
    yield from unique([((*path, "name"), each["name"]) for path, each in containers])
    volumes, claims = ({each["name"] for each in pod.get(field, ())} for field in ("volumes", "resourceClaims"))
    for path, container in containers:
        for n, mount in enumerate(container.get("volumeMounts", ())):
            if mount["name"] not in volumes:
                yield (*path, "volumeMounts", n, "name"), f"the pod has no volume named {mount['name']}"
        for n, claim in enumerate(container.get("resources", {}).get("claims", ())):
            if claim["name"] not in claims:
                yield (*path, "resources", "claims", n, "name"), f"resourceClaims has no {claim['name']}"
        for n, port in enumerate(container.get("ports", ()) if pod.get("hostNetwork") else ()):
            if port.get("hostPort", 0) not in (0, port["containerPort"]):
                yield (*path, "ports", n, "hostPort"), "must equal containerPort, with hostNetwork"
        if path[0] == "containers" or container.get("restartPolicy") == "Always":
            continue
        for field in container.keys() & {"lifecycle", "livenessProbe", "readinessProbe", "startupProbe"}:
            yield (*path, field), "an init container can have this only with restartPolicy: Always"


def _container(container: Manifest) -> Iterator[Fault]:
    yield from formatted(container, "DNS label", "name")
    yield from one_of(container, "imagePullPolicy", "Always", "IfNotPresent", "Never")
    yield from one_of(container, "terminationMessagePolicy", "File", "FallbackToLogsOnError")
    yield from unique([(("ports", n, "name"), port.get("name")) for n, port in enumerate(container.get("ports", ()))])
    for n, mount in enumerate(container.get("volumeMounts", ())):
        if mount.get("mountPropagation") == "Bidirectional" and not container.get("securityContext", {}).get(
            "privileged"
        ):
            yield ("volumeMounts", n, "mountPropagation"), "Bidirectional needs a privileged container"
    for probe in ("livenessProbe", "startupProbe"):
        yield from (
            ((probe, *path), "must be 1") for path, _ in in_range(container.get(probe, {}), 0, 1, "successThreshold")
        )


def _port(port: Manifest) -> Iterator[Fault]:
    yield from formatted(port, "port name", "name")
    yield from in_range(port, 1, 65535, "containerPort")
    yield from in_range(port, 0, 65535, "hostPort")
    yield from one_of(port, "protocol", "TCP", "UDP", "SCTP")


def _action(action: Manifest) -> Iterator[Fault]:
    yield from (
        formatted(action, "port name", "port")
        if isinstance(action["port"], str)
        else in_range(action, 1, 65535, "port")
    )
    yield from one_of(action, "scheme", "HTTP", "HTTPS")


def _handler(handler: Manifest) -> Iterator[Fault]:
    yield from exactly_one(handler.keys() & PROBE_HANDLERS, "action, such as httpGet or exec")
    yield from in_range(handler, 0, 2**31 - 1, *(handler.keys() - PROBE_HANDLERS))


def _variable(variable: Manifest) -> Iterator[Fault]:
    yield from formatted(variable, "variable name", "name")
    if variable.get("value") and "valueFrom" in variable:
        yield (), "set value or valueFrom, not both"
    if variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") in (
        "metadata.labels",
        "metadata.annotations",
    ):
        yield ("valueFrom", "fieldRef", "fieldPath"), "must name one entry, as in metadata.labels['team']"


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
        elif amount < 0:
            yield (side, name), "cannot be negative"
        elif is_device and amount % 1:
            yield (side, name), "must be a whole number"
        elif amount > limits.get(name, amount):
            yield (side, name), "must be no more than its limit"


def _security(context: Manifest) -> Iterator[Fault]:
    yield from in_range(context, 0, 2**31 - 1, "runAsUser", "runAsGroup", "fsGroup")
    if context.get("privileged") and context.get("allowPrivilegeEscalation") is False:
        yield ("allowPrivilegeEscalation",), "cannot be false in a privileged container"


def _volume(volume: Manifest) -> Iterator[Fault]:
    yield from formatted(volume, "DNS label", "name")
    if sources := volume.keys() - {"name"}:  # with none, it is an emptyDir
        yield from exactly_one(sources, "source")
    for source, field in (("secret", "secretName"), ("configMap", "name"), ("ephemeral", "volumeClaimTemplate")):
        yield from (((source, *path), why) for path, why in given(volume[source], field)) if source in volume else ()


def _file_mode(part: Manifest) -> Iterator[Fault]:
    for path, _ in in_range(part, 0, 0o777, "defaultMode", "mode"):
        yield path, "must be from 0 to 0777. Write it in octal, as 0644, or in decimal, as 420"


def _seccomp(profile: Manifest) -> Iterator[Fault]:
    yield from one_of(profile, "type", "RuntimeDefault", "Unconfined", "Localhost")
    yield from given(profile, "localhostProfile") if profile["type"] == "Localhost" else ()


def _mount(mount: Manifest) -> Iterator[Fault]:
    yield from one_of(mount, "mountPropagation", "None", "HostToContainer", "Bidirectional")
    if (below := mount.get("subPath", "")).startswith("/") or ".." in below.split("/"):
        yield ("subPath",), "must be a relative path within the volume"


def _toleration(toleration: Manifest) -> Iterator[Fault]:
    yield from formatted(toleration, "label name", "key")
    yield from formatted(toleration, "label value", "value")
    yield from one_of(toleration, "operator", "Equal", "Exists", "Gt", "Lt")
    yield from one_of(toleration, "effect", "NoSchedule", "PreferNoSchedule", "NoExecute")
    if toleration.get("value") if toleration.get("operator") == "Exists" else not toleration.get("key"):
        yield ("operator",), "Exists takes no value, and any other operator needs a key"
    if "tolerationSeconds" in toleration and toleration.get("effect") != "NoExecute":
        yield ("effect",), "must be NoExecute, with tolerationSeconds"


def _requirement(requirement: Manifest) -> Iterator[Fault]:
    yield from formatted(requirement, "label name", "key")
    yield from one_of(requirement, "operator", "In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
    if bool(requirement.get("values")) == (requirement["operator"] in ("Exists", "DoesNotExist")):
        yield ("values",), "Exists and DoesNotExist take none, and the other operators need some"


def _spread(constraint: Manifest) -> Iterator[Fault]:
    yield from in_range(constraint, 1, 2**31 - 1, "maxSkew")
    yield from one_of(constraint, "whenUnsatisfiable", "DoNotSchedule", "ScheduleAnyway")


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
    **{f"V1{kind}{use}": reference for kind in ("Secret", "ConfigMap") for use in ("KeySelector", "EnvSource")},
    **{f"V1{kind}VolumeSource": _file_mode for kind in ("Secret", "ConfigMap", "DownwardAPI", "Projected")},
    "V1KeyToPath": _file_mode,
    "V1HostPathVolumeSource": lambda source: one_of(source, "type", *HOST_PATH_TYPES),
    "V1PersistentVolumeClaimSpec": lambda claim: given(claim, "accessModes"),
    "V1Container": _container,
    "V1ContainerPort": _port,
    "V1EnvFromSource": lambda source: exactly_one(source.keys() - {"prefix"}, "source"),
    "V1EnvVar": _variable,
    "V1EnvVarSource": lambda source: exactly_one(set(source), "source"),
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
    "V1PodResourceClaim": lambda claim: exactly_one(claim.keys() - {"name"}, "source"),
    "V1PodSecurityContext": _security,
    "V1PodSpec": _pod,
    "V1PreferredSchedulingTerm": lambda term: in_range(term, 1, 100, "weight"),
    "V1Probe": _handler,
    "V1ResourceRequirements": _resources,
    "V1ResourceFieldSelector": lambda field: formatted(
        field, "resource of a container, such as limits.cpu", "resource"
    ),
    "V1SeccompProfile": _seccomp,
    "V1SecurityContext": _security,
    "V1TCPSocketAction": _action,
    "V1Toleration": _toleration,
    "V1TopologySpreadConstraint": _spread,
    "V1Volume": _volume,
    "V1VolumeMount": _mount,
    "V1WeightedPodAffinityTerm": lambda term: in_range(term, 1, 100, "weight"),
}

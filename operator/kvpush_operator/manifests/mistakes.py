"""Finds what is legal in a resource, but probably a mistake. `kvpush render` and the status both show it."""

import itertools
import re
from collections.abc import Iterator

from kvpush_common import labels, node_rules
from kvpush_common.quantity import whole_number
from kvpush_common.verify.comparison import LIKELIEST
from kvpush_connector.contract import ALIVE_ROUTE, GROUP_PORT, Role
from kvpush_operator.api.profiles import GPU_RESOURCE
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rollout import Check
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.api.rules import flags_in
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests.built_pods import BuiltPod, Fault, build_pods
from kvpush_operator.manifests.groups import GROUP_PORT_NAME
from kvpush_operator.manifests.idle_settings import find_idle_settings
from kvpush_operator.manifests.pods import PRE_STOP_SECONDS, PROBES

LOST_NODE_TAINT = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
PROBE_PATHS = ("/health", "/ready", "/ping", "/metrics", "/v1/models", "/version", ALIVE_ROUTE)
SCHEME_ANNOTATION = "service.beta.kubernetes.io/aws-load-balancer-scheme"


def find_mistakes(inference: Inference) -> list[Fault]:
    """Takes a resource whose pods Kubernetes would accept."""
    spec, found = inference.spec, []
    for pod in build_pods(inference):
        of_engine = (
            ()
            if pod.role == labels.ROUTER_ROLE
            else (*_gpus(spec, Role(pod.role), pod), *_shm(spec, Role(pod.role), pod))
        )
        found += [(pod.origin(path), why) for path, why in (*_pod(spec, pod), *_probes(spec, pod), *of_engine)]
        found += _renamed_port(pod)
    return list(
        dict.fromkeys(
            [
                *found,
                *_outage_on_every_edit(spec),
                *_open_door(spec),
                *_unchecked_answers(spec),
                *_short_wait_for_waking(spec),
                *find_idle_settings(spec),
            ]
        )
    )


def _pod(spec: Spec, pod: BuiltPod) -> Iterator[Fault]:
    own = pod.template["spec"]
    is_router = pod.role == labels.ROUTER_ROLE
    drain = (spec.router if is_router else spec.role(Role(pod.role))).drain_timeout_seconds
    if (grace := own["terminationGracePeriodSeconds"]) < PRE_STOP_SECONDS + drain:
        why = f"{grace} s is too short for the drain of {drain} s, so requests may be cut. Use drainTimeoutSeconds"
        yield ("spec", "terminationGracePeriodSeconds"), why
    port_name = labels.HTTPS_PORT_NAME if is_router and spec.router.tls_secret_ref else labels.HTTP_PORT_NAME
    if pod.container["ports"][0].get("name") != port_name:
        why = f"another port is named {port_name}, so requests go there, and must be passed on to this one"
        yield ("spec", "containers", 0, "ports", 0, "name"), why
    if own.get("hostNetwork"):
        yield ("spec", "hostNetwork"), "a node can then hold only one such pod, and the NetworkPolicy does not cover it"
    for n, toleration in enumerate(own.get("tolerations", ())):
        if node_rules.tolerates({"tolerations": [toleration]}, LOST_NODE_TAINT):
            yield (
                ("spec", "tolerations", n),
                "this lets a lost pod's replacement be placed on the same unreachable node",
            )


def _gpus(spec: Spec, role: Role, pod: BuiltPod) -> Iterator[Fault]:
    resources, ranks = pod.container.get("resources", {}), spec.role(role).shape.pod_ranks
    gpus = whole_number(resources.get("limits", {}).get(GPU_RESOURCE, 0))
    limit = ("spec", "containers", 0, "resources", "limits", GPU_RESOURCE)
    if resources.get("claims") and gpus:
        why = (
            f"if this claims GPUs, they are asked for twice. Set each role's resources.limits to {{{GPU_RESOURCE}: 0}}"
        )
        yield ("spec", "containers", 0, "resources", "claims"), why
    elif gpus > ranks:
        yield limit, f"{gpus - ranks} of {gpus} GPUs would idle, because parallelism needs {ranks} in each pod"
    elif spec.profile_of(role).has_gpus and gpus < ranks and not resources.get("claims"):
        yield limit, f"parallelism needs {ranks} GPUs in each pod, and the pod asks for {gpus}"
    side = "limits" if "memory" in resources.get("limits", {}) else "requests"
    tier, left_for_vllm = spec.role(role).offload_bytes, 2**30 * ranks * (side == "limits")
    if tier and whole_number(resources.get(side, {}).get("memory", 0)) < tier + left_for_vllm:
        yield ("spec", "containers", 0, "resources", side, "memory"), "this must hold kvOffload.cpu, and vLLM beside it"


def _shm(spec: Spec, role: Role, pod: BuiltPod) -> Iterator[Fault]:
    """vLLM keeps the offload tier in /dev/shm, beside its ranks' queues."""
    mounted = next(each["name"] for each in pod.container["volumeMounts"] if each["mountPath"] == "/dev/shm")
    for n, volume in enumerate(pod.template["spec"]["volumes"]):
        limit = volume.get("emptyDir", {}).get("sizeLimit") if volume["name"] == mounted else None
        if limit and (tier := spec.role(role).offload_bytes) and whole_number(limit) <= tier:
            why = f"/dev/shm must also hold {role}.kvOffload.cpu. Remove this volume, since kvpush sizes its own"
            yield ("spec", "volumes", n, "emptyDir", "sizeLimit"), why


def _probes(spec: Spec, pod: BuiltPod) -> Iterator[Fault]:
    containers = (*pod.template["spec"]["containers"], *pod.template["spec"].get("initContainers", ()))
    served = {port.get("containerPort") for each in containers for port in each.get("ports", ())}
    own = {port.get(field) for port in pod.container["ports"] for field in ("name", "containerPort")}
    is_group = pod.role != labels.ROUTER_ROLE and spec.role(Role(pod.role)).shape.is_group
    for probe, action in itertools.product(PROBES, ("httpGet", "tcpSocket", "grpc")):
        if not (target := pod.container[probe].get(action)):
            continue
        at, port = ("spec", "containers", 0, probe, action), target.get("port")
        if isinstance(port, int) and port not in served:
            yield (*at, "port"), f"the pod lists no port {port}, so the probe would always fail. Remove the probe"
        elif is_group and port in own and port not in (GROUP_PORT_NAME, GROUP_PORT):
            why = f"only the port {GROUP_PORT_NAME} answers for the whole engine, in every pod. Remove the probe"
            yield (*at, "port"), why
        elif action == "httpGet" and port in own and target.get("path", "/").partition("?")[0] not in PROBE_PATHS:
            yield (*at, "path"), "kvpush knows of no such route in this container. Use /health, or remove the probe"


def hides_logprobs(spec: Spec) -> bool:
    """Whether an engine gives too few log probabilities for its answers to be checked."""
    limits = (" ".join(flags_in([*spec.engine.args, *spec.role(role).args], "--max-logprobs")) for role in Role)
    return any(int(found[1]) < LIKELIEST for each in limits if (found := re.search(r"[= ](\d{1,9})$", each)))


def _unchecked_answers(spec: Spec) -> Iterator[Fault]:
    if hides_logprobs(spec) and not {Check.ANSWERS, Check.HANDOFF} <= set(spec.rollout.skip_checks):
        why = f"with --max-logprobs below {LIKELIEST}, no answer can be checked. Raise it, or set rollout.skipChecks"
        yield ("spec", "engine", "args"), why


def _open_door(spec: Spec) -> Iterator[Fault]:
    """A load balancer is public unless something says otherwise, and AWS's own controller defaults to internal."""
    service = spec.router.service
    says_internal = any(
        "internal" in f"{name}={value}".lower() and value != "false" for name, value in service.annotations.items()
    )
    is_aws = (service.load_balancer_class or "").endswith(("k8s.aws/nlb", "amazonaws.com/nlb"))
    is_public = service.annotations.get(SCHEME_ANNOTATION) == "internet-facing" or not (says_internal or is_aws)
    has_keys = spec.router.api_key_secret_ref or spec.router.tenant_keys_secret_ref
    if service.type == "LoadBalancer" and is_public and not has_keys:
        why = (
            "this may open the whole API to the internet, with no key. Set router.apiKeySecretRef, or make it internal"
        )
        yield ("spec", "router", "service", "type"), why


def _renamed_port(pod: BuiltPod) -> Iterator[Fault]:
    kept = pod.container["ports"][0].get("name")
    for part, template in pod.sources.items():
        for n, container in enumerate(template.get("spec", {}).get("containers", ())):
            for m, port in enumerate(container.get("ports", ()) if container["name"] == pod.container_name else ()):
                if port.get("containerPort") == labels.HTTP_PORT and port.get("name", kept) != kept:
                    path = ("spec", part, "podTemplate", "spec", "containers", n, "ports", m, "name")
                    yield path, f"ignored: the port stays {kept}, by which Services and probes find it"


def _short_wait_for_waking(spec: Spec) -> Iterator[Fault]:
    if spec.autoscaling.idle_seconds_to_zero and "queueTimeoutSeconds" not in spec.router.explicit():
        why = "a request that wakes the model gets 503 unless the engines start within this. Set it above their start"
        yield ("spec", "router", "queueTimeoutSeconds"), why


def _outage_on_every_edit(spec: Spec) -> Iterator[Fault]:
    surge, _ = resolve_limits(1, spec.rollout.max_surge, spec.rollout.max_unavailable)
    if spec.router.fallback_policy == "Fail" and not surge and any(spec.fewest(role) == 1 for role in Role):
        why = "with Fail and a role of one engine, each rollout is an outage. Set rollout.maxSurge, or add an engine"
        yield ("spec", "router", "fallbackPolicy"), why

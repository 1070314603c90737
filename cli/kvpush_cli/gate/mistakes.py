"""Finds what is legal in a resource, but probably a mistake."""

from collections.abc import Iterator

from kvpush_cli.gate.pods import BuiltPod, build_pods
from kvpush_cli.gate.schema import Fault
from kvpush_common import fit, labels, node_rules
from kvpush_connector.contract import Role
from kvpush_operator.api.profiles import GPU_RESOURCE
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rollout_limits import resolve_limits
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests.pods import PRE_STOP_SECONDS

LOST_NODE_TAINT = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}


def find_mistakes(inference: Inference) -> list[Fault]:
    spec, found = inference.spec, []
    for pod in build_pods(inference):
        of_engine = () if pod.role == labels.ROUTER_ROLE else _gpus(spec, Role(pod.role), pod)
        found += [(pod.origin(path), why) for path, why in (*_pod(spec, pod), *of_engine)]
        found += _renamed_port(pod)
    return list(dict.fromkeys([*found, *_outage_on_every_edit(spec)]))


def _pod(spec: Spec, pod: BuiltPod) -> Iterator[Fault]:
    own = pod.template["spec"]
    drain = (spec.prefill if pod.role == Role.PREFILL else spec.decode).drain_timeout_seconds
    if (grace := own["terminationGracePeriodSeconds"]) < PRE_STOP_SECONDS + drain:
        why = f"{grace} s is too short for the drain of {drain} s, so requests may be cut. Use drainTimeoutSeconds"
        yield ("spec", "terminationGracePeriodSeconds"), why
    if pod.container["ports"][0].get("name") != labels.HTTP_PORT_NAME:
        why = f"another port is named {labels.HTTP_PORT_NAME}, so requests go there, and must be passed on to this one"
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
    gpus = fit.amounts(resources.get("limits", {}))[GPU_RESOURCE] // 1000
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
    if tier and fit.amounts(resources.get(side, {}))["memory"] // 1000 < tier + left_for_vllm:
        yield ("spec", "containers", 0, "resources", side, "memory"), "this must hold kvOffload.cpu, and vLLM beside it"


def _renamed_port(pod: BuiltPod) -> Iterator[Fault]:
    kept = pod.container["ports"][0].get("name")
    for part, template in pod.sources.items():
        for n, container in enumerate(template.get("spec", {}).get("containers", ())):
            for m, port in enumerate(container.get("ports", ()) if container["name"] == pod.container_name else ()):
                if port.get("containerPort") == labels.HTTP_PORT and port.get("name", kept) != kept:
                    path = ("spec", part, "podTemplate", "spec", "containers", n, "ports", m, "name")
                    yield path, f"ignored: the port stays {kept}, by which Services and probes find it"


def _outage_on_every_edit(spec: Spec) -> Iterator[Fault]:
    surge, _ = resolve_limits(1, spec.rollout.max_surge, spec.rollout.max_unavailable)
    if spec.router.fallback_policy == "Fail" and not surge and any(spec.desired(role) == 1 for role in Role):
        why = "with Fail and a role of one engine, each rollout is an outage. Set rollout.maxSurge, or add an engine"
        yield ("spec", "router", "fallbackPolicy"), why

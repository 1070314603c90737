"""The doctor's checks of everything but nodes and their devices."""

import contextlib
import re
from collections.abc import Iterator

from kvpush_cli.doctor.findings import Facts, Finding, Level, Unreadable
from kvpush_cli.doctor.needs import Needs
from kvpush_common import kinds
from kvpush_connector.contract import Role
from kvpush_operator.api.crd import CRD_NAME, build_crd
from kvpush_operator.api.profiles import Backend

OLDEST_MINOR = 32
INSTALL = (
    "Build the image, and install the chart: helm install kvpush charts/kvpush -n kvpush-system --create-namespace"
    " --set image.repository=REGISTRY/kvpush"
)
NEEDS_IBGDA = re.compile(r"\bdeepep_(high_throughput|low_latency)\b")
POD_SECURITY = "pod-security.kubernetes.io/enforce"


def kubernetes(facts: Facts) -> Iterator[Finding]:
    version = facts.version["gitVersion"]
    if int(re.sub(r"\D", "", facts.version["minor"])) < OLDEST_MINOR:
        yield Finding("Kubernetes", Level.ERROR, f"{version} is too old.", f"Upgrade to 1.{OLDEST_MINOR} or newer.")
    else:
        yield Finding("Kubernetes", Level.OK, version)


def crd(facts: Facts) -> Iterator[Finding]:
    if (live := facts.one(kinds.CRD, None, CRD_NAME)) is None:
        yield Finding("CRD", Level.ERROR, f"{CRD_NAME} is not installed.", INSTALL)
    elif live["spec"]["versions"][0]["schema"] != build_crd()["spec"]["versions"][0]["schema"]:
        fix = "Upgrade the chart, or this command, so that both check resources alike."
        yield Finding("CRD", Level.WARNING, "It is from another version of kvpush than this command.", fix)
    else:
        yield Finding("CRD", Level.OK, CRD_NAME)


def operator(facts: Facts, needs: Needs) -> Iterator[Finding]:
    def serves(deployment: kinds.Manifest) -> bool:
        flags = deployment["spec"]["template"]["spec"]["containers"][0].get("args", ())
        watched = [flag.partition("=")[2] for flag in flags if flag.startswith("--namespace=")]
        return not watched or needs.namespace in watched

    deployments = facts.all(kinds.DEPLOYMENT)
    serving = {"{namespace}/{name}".format(**each["metadata"]): each for each in deployments if serves(each)}
    if not deployments:
        yield Finding("Operator", Level.ERROR, "None is installed.", INSTALL)
    elif not serving:
        fix = "Add the namespace to the chart's watchNamespaces."
        yield Finding("Operator", Level.ERROR, f"None serves the namespace {needs.namespace}.", fix)
    elif len(serving) > 1:
        fix = "Uninstall all but one, or give them watchNamespaces that do not overlap."
        yield Finding("Operator", Level.ERROR, f"{' and '.join(serving)} all serve {needs.namespace}.", fix)
    else:
        ((name, deployment),) = serving.items()
        if deployment.get("status", {}).get("availableReplicas"):
            yield Finding("Operator", Level.OK, name)
        else:
            fix = f"See why: kubectl describe pods -n {name.partition('/')[0]}. Often the image cannot be pulled."
            yield Finding("Operator", Level.ERROR, f"{name} has no ready pod.", fix)


def pod_security(facts: Facts, needs: Needs) -> Iterator[Finding]:
    name = needs.namespace
    if (namespace := facts.one(kinds.NAMESPACE, None, name)) is None:
        yield Finding("Namespace", Level.ERROR, f"{name} does not exist.", f"kubectl create namespace {name}")
        return
    level = namespace["metadata"].get("labels", {}).get(POD_SECURITY)
    if level == "restricted" or (level == "baseline" and any(profile.has_gpus for profile in needs.profiles)):
        message = f"{name} enforces {level}, and engines run as their image's user, with IPC_LOCK on GPUs."
        fix = f"kubectl label namespace {name} {POD_SECURITY}=privileged --overwrite"
        yield Finding("Pod Security", Level.ERROR, message, fix)
    else:
        yield Finding("Pod Security", Level.OK, f"{name} enforces {level or 'no level of its own'}")


def kueue(facts: Facts, needs: Needs) -> Iterator[Finding]:
    with contextlib.suppress(Unreadable):  # most clusters have no Kueue, and so give nobody the right to read it
        if facts.one(kinds.LOCAL_QUEUE, needs.namespace, "default"):
            message = "Its default queue adopts StatefulSets, and then refuses the resizing that a rollout needs."
            fix = "Use a namespace with no such queue, and name a queue with a label in engine.podTemplate."
            yield Finding("Kueue", Level.WARNING, message, fix)


def references(facts: Facts, needs: Needs) -> Iterator[Finding]:
    for reference in needs.references:
        check, name = reference.kind.name, reference.name
        if (live := facts.one(reference.kind, needs.namespace, name)) is None:
            yield Finding(check, Level.ERROR, f"{name} does not exist.", f"Create it in namespace {needs.namespace}.")
        elif reference.key and reference.key not in live.get("data", ()):
            fix = "Add that key, or correct the resource."
            yield Finding(check, Level.ERROR, f"{name} has no key {reference.key}.", fix)
        else:
            yield Finding(check, Level.OK, name)


def fabric(facts: Facts, needs: Needs) -> Iterator[Finding]:
    spec = needs.inference.spec
    if spec.backend is Backend.LIBFABRIC and "vllm/vllm-openai" in spec.engine.image:
        fix = "Use AWS's Deep Learning Container for vLLM, as examples/p5en.yaml does."
        yield Finding("Image", Level.WARNING, "vllm/vllm-openai had no EFA libraries as of September 2026.", fix)
    if all(profile.efas for profile in needs.profiles) and spec.backend is not Backend.LIBFABRIC:
        message = f"With {spec.backend}, KV does not use EFA's RDMA, and moves many times more slowly."
        yield Finding("Backend", Level.WARNING, message, "Remove kvTransfer.backend.")
    for role in (role for role in Role if spec.profile_of(role).efas and spec.role(role).shape.pods > 1):
        if NEEDS_IBGDA.search(" ".join([*spec.engine.args, *spec.role(role).args])):
            message = f"Across nodes, {role}'s --all2all-backend needs InfiniBand, unless the image has a port to EFA."
            yield Finding("All-to-all", Level.WARNING, message, "Remove the flag, or see docs/big-models.md.")

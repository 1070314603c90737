"""What the operator observes of a resource whose pods all run, and the status that it builds from that."""

import msgspec

from kvpush_connector.contract import Connector, Identity, Layout
from kvpush_operator.api.resource import read_inference
from kvpush_operator.api.rollout import Check
from kvpush_operator.api.status import Status
from kvpush_operator.engines import engines_of
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.revision_history import with_latest
from kvpush_operator.plan.status import StatusContext, build_status
from kvpush_operator.views.pods import Pod
from kvpush_operator.views.workloads import StatefulSet
from tests.support.resources import children, resource

READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def tensors(prefill, decode, replicas=1):
    sizes = {"prefill": prefill, "decode": decode}
    return resource(**{role: {"replicas": replicas, "parallelism": {"tensor": n}} for role, n in sizes.items()})


def running(*manifests, have_served=True):
    """Every pod of these specs is ready, and the model has four KV heads. The first has passed its checks."""
    owners = {
        each["metadata"]["name"]: each
        for manifest in manifests
        for each in children(manifest)
        if "replicas" in each.get("spec", {})
    }
    pods = [
        {
            "metadata": owner["spec"]["template"]["metadata"] | dict.fromkeys(("name", "uid"), f"{name}-{n}"),
            "spec": {"nodeName": "node-7"},
            "status": READY,
        }
        for name, owner in owners.items()
        for n in range(owner["spec"]["replicas"])
    ]
    layout = Layout(16, 2048, 4096, "bfloat16", kv_heads=4)
    identities = {
        each.run: Identity("id", each.role, Connector.KV_PUSH, "host", 5600, each.shape.tensor, layout=layout)
        for each in engines_of(map(Pod.parse, pods))
    }
    stateful_sets = [each for each in owners.values() if each["kind"] == "StatefulSet"]
    for stateful_set in stateful_sets:
        stateful_set["metadata"]["uid"] = stateful_set["metadata"]["name"]
        stateful_set["metadata"]["annotations"] |= {"kvpush.io/has-served": "true"} if have_served else {}
    (first,) = with_latest(read_inference(manifests[0]).spec, Observed([], []))
    return Observed(
        list(map(StatefulSet.parse, stateful_sets)),
        list(map(Pod.parse, pods)),
        identities=identities,
        revisions=[first.model_copy(update={"passed": list(Check), "is_good": True})],
    )


def status_of(manifest, observed, has_served=None):
    context = StatusContext(Status(has_served=has_served), 1, "2026-01-01T00:00:00Z", "kvpush:test")
    return build_status(context, read_inference(manifest), observed, None)


def verdicts(manifest, observed, has_served=None):
    status = status_of(manifest, observed, has_served)
    return [(status.condition(type).status, status.condition(type).reason) for type in ("Ready", "Degraded")]


def annotated(view, annotations):
    metadata = msgspec.structs.replace(view.metadata, annotations=view.metadata.annotations | annotations)
    return msgspec.structs.replace(view, metadata=metadata)

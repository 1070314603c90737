from kvpush_operator.api.resource import read_inference
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation


def resource(name="qwen", **spec):
    base = {"model": {"uri": "hf://Qwen/Qwen3-32B"}, "engine": {"image": "vllm:test"}}
    merged = {field: base[field] | value if field in base else value for field, value in spec.items()}
    return {
        "apiVersion": "kvpush.io/v1alpha1",
        "kind": "DisaggregatedInference",
        "metadata": {"name": name},
        "spec": base | merged,
    }


def pretend_resource(name="qwen", rollout=None, **spec):
    """For pods that do not run, and so have no answers to check."""
    return resource(name, rollout={"skipChecks": ["Answers", "Handoff"]} | (rollout or {}), **spec)


def children(manifest, **observed):
    return build_children(read_inference(manifest), Installation("kvpush:test"), **observed)


def child(manifest, kind, role):
    (found,) = (
        c for c in children(manifest) if (c["kind"], c["metadata"]["labels"].get("kvpush.io/role")) == (kind, role)
    )
    return found


def engine_pod(role="prefill", **spec):
    return child(resource(**spec), "StatefulSet", role)["spec"]["template"]


def named(items):
    return {item["name"]: item for item in items}


def conditions(live):
    return {each["type"]: each for each in live.get("status", {}).get("conditions", ())}

from kvpush_connector.contract import Role
from kvpush_operator.api.resource import read_inference
from kvpush_operator.manifests.children import build_children


def resource(name="qwen", **spec):
    base = {"model": {"uri": "hf://Qwen/Qwen3-32B"}, "engine": {"image": "vllm:test"}}
    merged = {field: base[field] | value if field in base else value for field, value in spec.items()}
    return {
        "apiVersion": "kvpush.io/v1alpha1",
        "kind": "DisaggregatedInference",
        "metadata": {"name": name},
        "spec": base | merged,
    }


def children(manifest):
    inference = read_inference(manifest)
    return build_children(
        inference, {role: inference.spec.desired(role) for role in Role}, "kvpush:test", "kvpush:test"
    )


def child(manifest, kind, role):
    (found,) = (c for c in children(manifest) if (c["kind"], c["metadata"]["labels"]["kvpush.io/role"]) == (kind, role))
    return found


def engine_pod(role="prefill", **spec):
    return child(resource(**spec), "StatefulSet", role)["spec"]["template"]


def named(items):
    return {item["name"]: item for item in items}


def conditions(live):
    return {each["type"]: each for each in live.get("status", {}).get("conditions", ())}

"""Builds the CustomResourceDefinition from the typed model."""

from collections.abc import Sequence
from typing import Any

from kvpush_common.kinds import INFERENCE, Kind, Manifest
from kvpush_operator.api import rules
from kvpush_operator.api.base import Part
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import Status

Schema = dict[str, Any]
GROUP, VERSION = INFERENCE.api_version.split("/")
CRD_NAME = f"{INFERENCE.plural}.{GROUP}"


def _condition(field: str, type: str = "Ready") -> str:
    return f'.status.conditions[?(@.type=="{type}")].{field}'


COLUMNS: list[dict[str, object]] = [
    {"name": "Ready", "type": "string", "jsonPath": _condition("status")},
    {"name": "Reason", "type": "string", "jsonPath": _condition("reason")},
    {"name": "Degraded", "type": "string", "jsonPath": _condition("status", "Degraded")},
    {"name": "Prefill", "type": "string", "jsonPath": ".status.prefill.summary"},
    {"name": "Decode", "type": "string", "jsonPath": ".status.decode.summary"},
    {"name": "Model", "type": "string", "jsonPath": ".spec.model.uri"},
    {"name": "Zone", "type": "string", "jsonPath": ".status.zone"},
    {"name": "Problem", "type": "string", "jsonPath": _condition("reason", "Degraded"), "priority": 1},
    {"name": "Connector", "type": "string", "jsonPath": ".spec.kvTransfer.connector", "priority": 1},
    {"name": "Endpoint", "type": "string", "jsonPath": ".status.endpoint", "priority": 1},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def build_crd() -> Manifest:
    spec: Schema = structural_schema(Spec) | {"description": "What to serve, and on which hardware."}
    for rule in rules.RULES:
        node = spec
        for step in rule.steps:
            node = node["items"] if step == rules.EACH else node["properties"][step]
        validation: Manifest = {"rule": rule.cel, "message": rule.message}
        if rule.field:
            validation["fieldPath"] = rule.field
        if "oldSelf" in rule.cel:
            validation["optionalOldSelf"] = True  # or a new resource would skip the rule
        node.setdefault("x-kubernetes-validations", []).append(validation)
    status: Schema = structural_schema(Status) | {"description": "What is running, and what needs attention."}
    status["properties"]["conditions"] |= {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    status["default"] = {"observedGeneration": -1}  # kstatus calls a resource that has no status up to date
    schema = {
        "type": "object",
        "description": "A model served by prefill and decode vLLM engines, with the KV cache pushed between them.",
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
        "x-kubernetes-validations": [
            {"rule": f"self.metadata.name.matches('{rules.NAME_PATTERN}')", "message": rules.NAME_MESSAGE}
        ],
    }
    return custom_resource_definition(INFERENCE, schema, COLUMNS, short_names=["di"])


def custom_resource_definition(
    kind: Kind,
    schema: Schema,
    columns: list[dict[str, object]],
    short_names: Sequence[str] = (),
    subresources: Manifest | None = None,
) -> Manifest:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.plural}.{GROUP}",
            # Deleting a CRD deletes every resource of its kind.
            "annotations": {
                "helm.sh/resource-policy": "keep",
                "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
            },
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind.name,
                "plural": kind.plural,
                "singular": kind.name.lower(),
                **({"shortNames": list(short_names)} if short_names else {}),
            },
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}, **(subresources or {})},
                    "additionalPrinterColumns": columns,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def structural_schema(model: type[Part]) -> Schema:
    schema = model.model_json_schema()
    return _convert(schema, schema.pop("$defs", {}))


def _convert(node: Schema, definitions: dict[str, Schema]) -> Schema:
    """Rewrites a JSON Schema into the subset that Kubernetes takes.

    That has no references, no nulls, and no unions but integer-or-string.
    """
    node = {name: value for name, value in node.items() if name != "title"}
    if reference := node.pop("$ref", None):
        return _convert(definitions[reference.rpartition("/")[2]] | node, definitions)
    if node.get("default", ...) is None:
        del node["default"]
    if "anyOf" in node:
        options = [option for option in node.pop("anyOf") if option.get("type") != "null"]
        if len(options) == 1:
            return _convert(options[0] | node, definitions)
        limits = {name: value for option in options for name, value in option.items() if name != "type"}
        return limits | node | {"x-kubernetes-int-or-string": True}
    if "properties" in node:
        if node.pop("additionalProperties"):
            node["x-kubernetes-preserve-unknown-fields"] = True
        node["properties"] = {name: _convert(part, definitions) for name, part in node["properties"].items()}
        # A part that is left out gets the defaults of its fields, so that no rule has to ask whether it is there.
        defaults = {name: part["default"] for name, part in node["properties"].items() if "default" in part}
        if node.pop("default", None) is not None and defaults:
            node["default"] = defaults
        return node
    if node.get("default") in ([], {}):
        del node["default"]
    if node.get("additionalProperties") is True:
        del node["additionalProperties"]
        node["x-kubernetes-preserve-unknown-fields"] = True
    for name in node.keys() & {"items", "additionalProperties"}:
        node[name] = _convert(node[name], definitions)
    return node

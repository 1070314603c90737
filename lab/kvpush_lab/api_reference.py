"""docs/api.md, from the CRD's schema."""

import json
from collections.abc import Iterator

from kvpush_operator.api import reserved, rules
from kvpush_operator.api.crd import Schema, build_crd

INTRODUCTION = f"""<!-- Generated from operator/kvpush_operator/api by `make generate`. -->
# API reference

`kvpush.io/v1alpha1`, kind `DisaggregatedInference`, short name `di`. [Describe a model](resource.md) explains how the
fields work together. For `metadata.name`, {rules.NAME_MESSAGE}.

A field with no type is an object. A *Secret key* has the `name` of a Secret in the resource's namespace and a `key`
within it, and a *Secret name* has only the `name`. A *variable* has a `name`, and a `value` or a `valueFrom`, as in a
container.
"""
SPARED = """These are refused too. A flag is refused only if one role has it and the other does not; its values are
[compared later](limits.md#model-families). The operator goes on running a resource that was stored with one of them,
and it can be edited until its `args`, or that variable, next change."""
SPELLINGS = """`kubectl apply` and `kvpush render` refuse these with the field's path. A flag is also refused
with `_` for `-`, with `=value` or `.key`, or cut short."""
BOUNDS = {"minimum": "from {}", "maximum": "to {}", "maxItems": "at most {}", "maxProperties": "at most {}"}
# The types that the introduction describes once, each known by the names of its fields.
SHARED_TYPES = {("name", "key"): "Secret key", ("name",): "Secret name", ("name", "value", "valueFrom"): "variable"}


def api_reference() -> str:
    schema = build_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    lines = [INTRODUCTION]
    for part in ("spec", "status"):
        lines += [f"## {part}", "", *_items(schema[part], ""), ""]
    lines += ["## Refused flags and variables", "", SPELLINGS, "", "| Where | What | Why |", "|---|---|---|"]
    for where, table in (
        ("Anywhere", reserved.OWNED_FLAGS | reserved.OWNED_VARIABLES),
        ("In one role", reserved.SHARED_FLAGS | reserved.SHARED_VARIABLES),
    ):
        lines += [f"| {where} | `{'` `'.join(names.split())}` | {why} |" for why, names in table.items()]
    later = dict.fromkeys(rule.message for rule in rules.RULES if rule.spares_stored)
    lines += ["", SPARED, "", *(f"- {message}." for message in later)]
    return "\n".join(lines) + "\n"


def _items(schema: Schema, prefix: str) -> Iterator[str]:
    """Each item has its field's whole path, so that a search finds it."""
    for name, field in schema.get("properties", {}).items():
        facts = [_type(field), *["required"] * (name in schema.get("required", ()))]
        if "default" in field and "properties" not in field:
            facts.append(f"default `{json.dumps(field['default'])}`")
        summary = "" if facts == ["object"] else f" ({'; '.join(facts)})"
        is_twin = name == "decode" and not prefix
        meaning = " ".join(field["description"].split()) + " It has the fields of `prefill`." * is_twin
        yield f"{'  ' * prefix.count('.')}- `{prefix}{name}`{summary}: {meaning}"
        if name != "podTemplate" and not is_twin and not _shared_type(field):
            yield from _items(field.get("items", field), f"{prefix}{name}{'[]' * ('items' in field)}.")


def _shared_type(field: Schema) -> str | None:
    return SHARED_TYPES.get(tuple(field.get("items", field).get("properties", ())))


def _type(field: Schema) -> str:
    if values := field.get("items", field).get("enum"):
        return "list of " * ("items" in field) + ", ".join(f"`{value}`" for value in values)
    kind = _shared_type(field) or field.get("items", field).get("type", "integer or string")
    bounds = [words.format(field[bound]) for bound, words in BOUNDS.items() if bound in field]
    return " ".join([f"list of {kind}s" if "items" in field else kind, *bounds]).replace(" at most", ", at most")

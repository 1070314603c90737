"""docs/api.md, from the CRD's schema."""

import json
from collections.abc import Iterator

from kvpush_operator.api import reserved, rules
from kvpush_operator.api.crd import Schema, build_crd

INTRODUCTION = f"""<!-- Generated from operator/kvpush_operator/api by `make generate`. -->
# API reference

`kvpush.io/v1alpha1`, kind `DisaggregatedInference`, short name `di`. [The resource](resource.md) explains how the
fields work together. For `metadata.name`, {rules.NAME_MESSAGE}.
"""
SPARED = """These are refused too. A flag is refused only if one role has it and the other does not; its values are
[compared later](limits.md#model-families). The operator goes on running a resource that was stored with one of them,
and it can be edited until its `args`, or that variable, next change."""
SPELLINGS = """`kubectl apply` and `kvpush render` refuse these with the field's path. A flag is also refused
with `_` for `-`, with `=value` or `.key`, or cut short."""
BOUNDS = {"minimum": "from {}", "maximum": "to {}", "maxItems": "at most {}", "maxProperties": "at most {}"}


def api_reference() -> str:
    schema = build_crd()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    lines = [INTRODUCTION]
    for part in ("spec", "status"):
        lines += [f"## {part}", "", "| Field | Type | Default | Meaning |", "|---|---|---|---|"]
        lines += [*_rows(schema[part], ""), ""]
    lines += ["## Refused flags and variables", "", SPELLINGS, "", "| Where | What | Why |", "|---|---|---|"]
    for where, table in (
        ("Anywhere", reserved.OWNED_FLAGS | reserved.OWNED_VARIABLES),
        ("In one role", reserved.SHARED_FLAGS | reserved.SHARED_VARIABLES),
    ):
        lines += [f"| {where} | `{'` `'.join(names.split())}` | {why} |" for why, names in table.items()]
    later = dict.fromkeys(rule.message for rule in rules.RULES if rule.spares_stored)
    lines += ["", SPARED, "", *(f"- {message}." for message in later)]
    return "\n".join(lines) + "\n"


def _rows(schema: Schema, prefix: str) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        default = f"`{json.dumps(field['default'])}`" if "default" in field and "properties" not in field else ""
        default = "required" if name in schema.get("required", ()) else default
        is_twin = name == "decode" and not prefix
        meaning = " ".join(field["description"].split()) + " It has the fields of `prefill`." * is_twin
        yield f"| `{prefix}{name}` | {_type(field)} | {default} | {meaning} |"
        if name != "podTemplate" and not is_twin:
            yield from _rows(field.get("items", field), f"{prefix}{name}{'[]' * ('items' in field)}.")


def _type(field: Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    kind = f"list of {field['items']['type']}" if "items" in field else field.get("type", "integer or string")
    return ", ".join(
        [kind, *(words.format(field[bound]) for bound, words in BOUNDS.items() if bound in field)]
    ).replace(", to ", " to ")

"""Walks a value along Kubernetes' own schema, as the official client's models give it."""

import re
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from kubernetes.aio.client import models

from kvpush_operator.manifests.built_pods import Fault, Path

Rule = Callable[[Any], Iterator[Fault]]

SCALARS: dict[str, tuple[tuple[type, ...], str]] = {
    "str": ((str,), "a string"),
    "datetime": ((str,), "a string"),
    "int": ((int,), "a whole number"),
    "bool": ((bool,), "true or false"),
    "quantity": ((str, int, float), "a quantity, such as 2 or 512Mi"),
}
# The models call these strings, but Kubernetes takes a number too.
QUANTITIES = {
    "limits": "Dict[str, quantity]",
    "requests": "Dict[str, quantity]",
    "overhead": "Dict[str, quantity]",
    "sizeLimit": "quantity",
    "divisor": "quantity",
}
QUANTITY = re.compile(r"\+?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?\d{1,3})?")


def shape_faults(value: Any, type_name: str, path: Path = ()) -> Iterator[Fault]:
    """Finds unknown fields and wrong types. It asks for no field, since a template gives only what it changes."""
    for where, each, name in _walk(value, type_name, path):
        if name in SCALARS:
            kinds, wanted = SCALARS[name]
            if type(each) not in kinds or (name == "quantity" and not QUANTITY.fullmatch(str(each))):
                needs_quotes = name == "str" and isinstance(each, int | float)
                yield where, f"must be {wanted}{', so it needs quotes' if needs_quotes else ''}"
        elif name.startswith("List["):
            if not isinstance(each, list):
                yield where, "must be a list"
        elif name != "object" and not isinstance(each, dict):
            yield where, "must be a mapping"
        elif model := getattr(models, name, None):
            known = model.attribute_map.values()
            for field in (field for field in each if field not in known):
                guess = get_close_matches(str(field), known, n=1)
                yield (*where, field), f"unknown field{f': did you mean {guess[0]}?' if guess else ''}"


def rule_faults(value: Any, type_name: str, rules: Mapping[str, Rule], path: Path = ()) -> Iterator[Fault]:
    """Finds missing fields, and applies the rule for each part's type. The value must have no shape faults."""
    parts = [(where, each, name) for where, each, name in _walk(value, type_name, path) if hasattr(models, name)]
    missing = [
        ((*where, field), "required") for where, each, name in parts for field in _required(name) if field not in each
    ]
    yield from missing
    for where, each, name in () if missing else parts:
        yield from (((*where, *below), message) for below, message in (rules[name](each) if name in rules else ()))


def _required(type_name: str) -> list[str]:
    fields = getattr(models, type_name).model_fields.items()
    return [field.serialization_alias or name for name, field in fields if field.is_required()]


def _walk(value: Any, type_name: str, path: Path) -> Iterator[tuple[Path, Any, str]]:
    """Yields each part with the name of its type. It does not enter a part of the wrong shape."""
    yield path, value, type_name
    if type_name.startswith("List[") and isinstance(value, list):
        for place, item in enumerate(value):
            yield from _walk(item, type_name[len("List[") : -1], (*path, place))
    elif type_name.startswith("Dict[") and isinstance(value, dict):
        for key, item in value.items():
            yield from _walk(item, type_name[len("Dict[str, ") : -1], (*path, str(key)))
    elif isinstance(value, dict) and (model := getattr(models, type_name, None)):
        for attribute, field in model.attribute_map.items():
            if value.get(field) is not None:
                yield from _walk(value[field], QUANTITIES.get(field) or model.openapi_types[attribute], (*path, field))

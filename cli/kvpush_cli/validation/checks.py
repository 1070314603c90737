"""Small checks of fields, from which the rules are made. Each yields the faults that it finds."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from kvpush_common.kinds import Manifest
from kvpush_operator.api.base import DNS_LABEL, DNS_NAME
from kvpush_operator.manifests.built_pods import Fault, Path

_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
FORMATS = {
    "DNS label": rf"(?=.{{1,63}}$){DNS_LABEL}",
    "DNS name": rf"(?=.{{1,253}}$){DNS_NAME}",
    "label name": rf"((?=[^/]{{1,253}}/){DNS_NAME}/)?{_WORD}",
    "label value": rf"({_WORD})?",
    "port name": rf"(?=.{{1,15}}$)(?=.*[a-z])(?!.*--){DNS_LABEL}",
    "variable name": r"[ -<>-~]+",
    "field of a pod": r"metadata\.(name|namespace|uid|labels|annotations|(labels|annotations)\['.+'\])"
    r"|spec\.(nodeName|serviceAccountName)|status\.(hostIP|podIP)s?",
    "resource of a container, such as limits.cpu": r"(limits|requests)\.(cpu|memory|ephemeral-storage|hugepages-.+)",
}


def formatted(part: Manifest, format: str, *fields: str) -> Iterator[Fault]:
    for field in fields:
        if part.get(field) and not re.fullmatch(FORMATS[format], part[field]):
            yield (field,), f"must be a valid {format}"


def labelled(part: Manifest, field: str, are_annotations: bool = False) -> Iterator[Fault]:
    for name, value in part.get(field, {}).items():
        if not re.fullmatch(FORMATS["label name"], str(name).lower() if are_annotations else str(name)):
            yield (field, str(name)), "must be a valid label name"
        elif not are_annotations and not re.fullmatch(FORMATS["label value"], value):
            yield (field, str(name)), "must be a valid label value"


def one_of(part: Manifest, field: str, *allowed: str) -> Iterator[Fault]:
    if part.get(field) and part[field] not in allowed:
        yield (field,), f"must be {' or '.join(allowed)}"


def given(part: Manifest, field: str) -> Iterator[Fault]:
    """For a field that the schema calls optional, and the API server does not."""
    if not part.get(field):
        yield (field,), "required"


def reference(part: Manifest) -> Iterator[Fault]:
    yield from given(part, "name")
    yield from formatted(part, "DNS name", "name")


def in_range(part: Manifest, least: int, most: int, *fields: str) -> Iterator[Fault]:
    for field in fields:
        if isinstance(part.get(field), int) and not least <= part[field] <= most:
            yield (field,), f"must be from {least} to {most}"


def exactly_one(fields: set[str], what: str) -> Iterator[Fault]:
    if len(fields) != 1:
        yield (), f"must have exactly one {what}{': it has ' + ' and '.join(sorted(fields)) if fields else ''}"


def unique(items: list[tuple[Path, Any]]) -> Iterator[Fault]:
    counts = Counter(value for _, value in items)
    yield from ((path, f"{value} is used twice") for path, value in items if value and counts[value] > 1)

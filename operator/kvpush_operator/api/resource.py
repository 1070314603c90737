"""Turns a DisaggregatedInference, from a file or from the API server, into a checked value."""

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kvpush_common.kinds import Manifest
from kvpush_operator.api import rules
from kvpush_operator.api.base import QUANTITY
from kvpush_operator.api.spec import Recovery, Spec
from kvpush_operator.api.status import Status

# Pod templates may hold anything, and all resources share the operator's time. No example has 100 values.
MOST_VALUES, MOST_DEPTH = 10_000, 32


class InvalidResource(Exception):
    def __init__(self, problems: list[tuple[str, str]]) -> None:
        self.problems = [f"{path}: {message}" for path, message in problems]
        super().__init__("; ".join(self.problems))


@dataclass(frozen=True)
class Inference:
    name: str
    namespace: str | None
    uid: str | None  # none for a resource that is not in a cluster
    spec: Spec
    marks: Manifest = field(default_factory=dict, compare=False)  # its labels and annotations


def read_inference(manifest: Manifest, is_stored: bool = False) -> Inference:
    """Checks a manifest, or raises InvalidResource.

    With `is_stored`, the rules that were added after the first release are skipped, because the resource may be older
    than they are.
    """
    metadata = manifest.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    problems = []
    if not isinstance(name, str) or not re.fullmatch(rules.NAME_PATTERN, name):
        problems.append(("metadata.name", rules.NAME_MESSAGE))
    if _is_too_large(manifest.get("spec")):
        raise InvalidResource([("spec", f"it may have {MOST_VALUES:,} values, nested up to {MOST_DEPTH} deep")])
    try:
        spec = Spec.model_validate(_as_stored(manifest.get("spec")), by_name=False)
    except ValidationError as error:
        errors = (each for each in error.errors() if not _is_text_tried_as_a_number(each))
        raise InvalidResource(problems + list(map(_describe, errors))) from None
    if problems := problems + list(rules.violations(spec, is_stored)):
        raise InvalidResource(problems)
    assert isinstance(metadata, dict) and isinstance(name, str)
    marks = {each: metadata[each] for each in ("labels", "annotations") if metadata.get(each)}
    return Inference(name, metadata.get("namespace"), metadata.get("uid"), spec, marks)


def read_recovery(stored: Manifest) -> Recovery:
    """Reads that part alone, which the API server has checked. Recovery goes on while the rest of a spec is invalid."""
    return Recovery.model_validate(stored["spec"].get("recovery", {}), extra="ignore")


def read_status(stored: Manifest) -> Status:
    """One that cannot be read counts as empty, since the operator can work it out again."""
    try:
        return Status.model_validate(stored.get("status", {}), extra="ignore")
    except ValidationError:
        return Status()


def _is_too_large(spec: object) -> bool:
    level, values = [spec], 0
    for _ in range(MOST_DEPTH):
        parts = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = list(itertools.islice(itertools.chain.from_iterable(parts), MOST_VALUES + 1))
        if (values := values + len(level)) > MOST_VALUES:
            return True
    return bool(level)


def _as_stored(value: Any) -> Any:
    """Normalises a value as the API server does: an empty field is not set, and 2.0 is 2."""
    if isinstance(value, dict):
        return {name: _as_stored(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_text_tried_as_a_number(error: ErrorDetails) -> bool:
    """A field that takes either has an error for each, and only the one about text helps."""
    return isinstance(error["input"], str) and error["loc"][-1:] in (("int",), ("constrained-int",))


def _describe(error: ErrorDetails) -> tuple[str, str]:
    branches = ("int", "str", "constrained-int", "constrained-str")  # pydantic names the members of a union
    path = "".join(
        f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"] if part not in branches
    )
    plain = {
        "extra_forbidden": "unknown field",
        "missing": "required",
        "model_type": "must be a mapping of fields",
        "string_type": "must be a string",
    }
    if error["type"] == "string_type" and isinstance(error["input"], int | float):
        return (
            f"spec{path}",
            f"must be a string, so a {'boolean' if isinstance(error['input'], bool) else 'number'} needs quotes",
        )
    if error["type"] == "string_pattern_mismatch" and path == ".model.uri":
        return f"spec{path}", "must be hf://org/name, s3://bucket/path or pvc://claim/path"
    if error["type"] == "string_pattern_mismatch" and error.get("ctx", {}).get("pattern") == QUANTITY:
        return f"spec{path}", "must be a Kubernetes quantity, such as 64Gi"
    return f"spec{path}", plain.get(error["type"], error["msg"].replace("Input should", "must"))

"""Reads DisaggregatedInference resources from files, as people save them."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from kvpush_cli.exits import fail, warn
from kvpush_cli.validation.refusals import find_refusals
from kvpush_common.kinds import INFERENCE, Manifest
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference
from kvpush_operator.manifests.built_pods import dotted
from kvpush_operator.manifests.mistakes import find_mistakes

EXTENSIONS = (".json", ".yaml", ".yml")  # of the files that kubectl reads from a folder


def read_inferences(filenames: Sequence[str], is_recursive: bool = False) -> list[Inference]:
    """Reads and checks the files' resources, and prints any warnings. If any is invalid, it prints why and exits."""
    files = [file for filename in filenames for file in _files_at(filename, is_recursive)]
    by_file = {file: _read_resources(file) for file in dict.fromkeys(files)}
    if not any(by_file.values()):
        hint = (
            "" if is_recursive or not any(Path(each).is_dir() for each in filenames) else ". -R also reads subfolders"
        )
        fail(f"{', '.join(filenames)} holds no document with kind: {INFERENCE.name}{hint}")
    inferences: list[Inference] = []
    problems: list[str] = []
    for file, resources in by_file.items():
        for number, resource in enumerate(resources, start=1):
            where = f"{file}: " * (len(by_file) > 1) + f"resource {number}: " * (len(resources) > 1)
            try:
                inference = _checked(resource)
            except InvalidResource as error:
                problems += [where + problem for problem in error.problems]
                continue
            warn(*(f"{where}{dotted(path)}: {why}" for path, why in find_mistakes(inference)))
            if any((each.namespace, each.name) == (inference.namespace, inference.name) for each in inferences):
                warn(f"{where}metadata.name: {inference.name} is given twice. In one namespace, the last would win")
            inferences.append(inference)
    if problems:
        fail(*problems)
    return inferences


def _checked(resource: Manifest) -> Inference:
    if resource.get("apiVersion") != INFERENCE.api_version:
        raise InvalidResource([("apiVersion", f"must be {INFERENCE.api_version}, not {resource.get('apiVersion')!r}")])
    inference = replace(read_inference(resource), uid=None)  # an owner's uid holds in one cluster only
    if refusals := find_refusals(resource, inference):
        raise InvalidResource([(dotted(path), why) for path, why in refusals])
    return inference


def _files_at(filename: str, is_recursive: bool) -> list[str]:
    if filename == "-" or not (folder := Path(filename)).is_dir():
        return [filename]
    found = folder.rglob("*") if is_recursive else folder.glob("*")
    return sorted(str(file) for file in found if file.suffix in EXTENSIONS and not file.is_dir())


def _read_resources(filename: str) -> list[Manifest]:
    """Reads the resources, and skips other kinds so that the output of Helm or kustomize can be checked."""
    try:
        data = sys.stdin.buffer.read() if filename == "-" else Path(filename).read_bytes()
        return [document for document in _flatten(_parse(data)) if document.get("kind") == INFERENCE.name]
    except OSError as error:
        fail(f"cannot read {filename}: {error.strerror}")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        fail(f"{filename} is not valid YAML or JSON: {' '.join(str(error).split())}")


class _Loader(yaml.SafeLoader):
    """Reads YAML as kubectl does, where a date is a string."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _parse(data: bytes) -> list[Any]:
    try:
        return [json.loads(data)]  # JSON may be indented with tabs, which YAML refuses
    except ValueError:
        return list(yaml.load_all(data, _Loader))


def _flatten(documents: list[Any]) -> Iterator[Manifest]:
    for document in documents:
        if isinstance(document, list):
            yield from _flatten(document)
        elif isinstance(document, dict):
            items = document.get("items") if str(document.get("kind")).endswith("List") else None
            yield from _flatten(items) if isinstance(items, list) else [document]

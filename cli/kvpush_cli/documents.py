"""Reads DisaggregatedInference resources from files, as people save them."""

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from kvpush_cli.exits import fail
from kvpush_common.kinds import INFERENCE, Manifest
from kvpush_operator.api.resource import Inference, InvalidResource, read_inference


def read_inferences(filename: str) -> list[Inference]:
    """Reads and checks the file's resources. If any is invalid, it prints every problem and exits."""
    resources = _read_resources(filename)
    inferences: list[Inference] = []
    problems: list[str] = []
    for number, resource in enumerate(resources, start=1):
        try:
            inferences.append(replace(read_inference(resource), uid=None))  # an owner's uid holds in one cluster only
        except InvalidResource as error:
            where = f"resource {number}: " if len(resources) > 1 else ""
            problems += [where + problem for problem in error.problems]
    if problems:
        fail(*problems)
    return inferences


def _read_resources(filename: str) -> list[Manifest]:
    """Reads the resources, and skips other kinds so that the output of Helm or kustomize can be checked."""
    try:
        data = sys.stdin.buffer.read() if filename == "-" else Path(filename).read_bytes()
        documents = list(_flatten(_parse(data)))
    except OSError as error:
        fail(f"cannot read {filename}: {error.strerror}")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        fail(f"{filename} is not valid YAML or JSON: {' '.join(str(error).split())}")
    resources = [document for document in documents if document.get("kind") == INFERENCE.name]
    if not resources:
        fail(f"{filename} holds no document with kind: {INFERENCE.name}")
    for resource in resources:
        if resource.get("apiVersion") != INFERENCE.api_version:
            fail(f"apiVersion: must be {INFERENCE.api_version}, not {resource.get('apiVersion')!r}")
    return resources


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

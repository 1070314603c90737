"""`kvpush render`."""

import re
from dataclasses import replace
from typing import Any

import yaml

from kvpush_cli.documents import read_resources
from kvpush_cli.exits import fail
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import InvalidResource, read_inference
from kvpush_operator.manifests.children import build_children


class PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# kubectl reads more plain words as numbers and booleans than PyYAML does, such as the hash 603e2912. Quote those too.
_LOOKS_TYPED = re.compile(r"^([-+]?[\d._]+([eE][-+]?\d+)?|0[box][\da-fA-F_]+|[yYnN])$")
PlainDumper.add_implicit_resolver("tag:yaml.org,2002:float", _LOOKS_TYPED, None)


def render_file(filename: str, image: str) -> str:
    resources = read_resources(filename)
    children: list[Manifest] = []
    problems: list[str] = []
    for number, resource in enumerate(resources, start=1):
        try:
            inference = replace(read_inference(resource), uid=None)  # an owner's uid holds in one cluster only
        except InvalidResource as error:
            where = f"resource {number}: " if len(resources) > 1 else ""
            problems += [where + problem for problem in error.problems]
        else:
            children += build_children(inference, {role: inference.spec.desired(role) for role in Role}, image, image)
    if problems:
        fail(*problems)
    return yaml.dump_all(children, Dumper=PlainDumper, sort_keys=False, width=120)

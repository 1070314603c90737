"""`kvpush render`: prints the children that each resource in some files would get."""

import re
from typing import Any

import yaml

from kvpush_cli.documents import read_inferences
from kvpush_operator.manifests.children import build_children
from kvpush_operator.manifests.installation import Installation


class PlainDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


# kubectl reads more plain words as numbers and booleans than PyYAML does, such as the hash 603e2912. Quote those too.
_LOOKS_TYPED = re.compile(r"^([-+]?[\d._]+([eE][-+]?\d+)?|0[box][\da-fA-F_]+|[yYnN])$")
PlainDumper.add_implicit_resolver("tag:yaml.org,2002:float", _LOOKS_TYPED, None)


def render_files(filenames: list[str], is_recursive: bool, image: str) -> str:
    inferences = read_inferences(filenames, is_recursive)
    children = [child for each in inferences for child in build_children(each, Installation(image))]
    return yaml.dump_all(children, Dumper=PlainDumper, sort_keys=False, width=120)

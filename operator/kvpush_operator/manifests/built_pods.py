"""A resource's three kinds of pod as they would be made, and where in the resource each of their parts came from."""

from dataclasses import dataclass
from typing import Any

from kvpush_common import labels
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rules import ENGINE_CONTAINER, ROUTER_CONTAINER
from kvpush_operator.manifests.engines import build_stateful_set
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.merge import MERGE_KEYS
from kvpush_operator.manifests.router import build_router_deployment

Path = tuple[str | int, ...]
Fault = tuple[Path, str]


def dotted(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")


@dataclass(frozen=True)
class BuiltPod:
    role: str
    template: Manifest  # kvpush's, with the user's merged in
    sources: dict[str, Manifest]  # the user's templates, by the part of the spec that has each. The last one wins

    @property
    def container_name(self) -> str:
        return ROUTER_CONTAINER if self.role == labels.ROUTER_ROLE else ENGINE_CONTAINER

    @property
    def container(self) -> Manifest:
        """kvpush's own container, which comes first."""
        container: Manifest = self.template["spec"]["containers"][0]
        return container

    def origin(self, path: Path) -> Path:
        """Turns a path in the merged template into the path, in the resource, of the field that caused it."""
        found = [
            ("spec", part, "podTemplate", *_follow(self.template, each, path)) for part, each in self.sources.items()
        ]
        best = max(reversed(found), key=len)
        below = path[len(best) - 3 :]
        if path[:4] == ("spec", "containers", 0, "resources") and below and "claims" not in path:
            return ("spec", self.role, *path[3:])  # no template has it, so the role's own field does
        return (*best, *below)


def templates_of(inference: Inference) -> dict[str, Manifest]:
    parts = ("engine", *Role, labels.ROUTER_ROLE)
    return {str(part): getattr(inference.spec, part).pod_template.explicit() for part in parts}


def build_pods(inference: Inference) -> list[BuiltPod]:
    templates, installation = templates_of(inference), Installation("kvpush")
    owners = {("engine", str(role)): build_stateful_set(inference, role, 1, installation) for role in Role}
    router = {(labels.ROUTER_ROLE,): build_router_deployment(inference, installation)}
    return [
        BuiltPod(parts[-1], owner["spec"]["template"], {part: templates[part] for part in parts})
        for parts, owner in (*owners.items(), *router.items())
    ]


def _follow(merged: Any, source: Any, path: Path) -> Path:
    """Returns as much of the path as the source has. A list's items have other places there."""
    followed: list[str | int] = []
    for step in path:
        if isinstance(step, int):
            key = MERGE_KEYS.get(str(followed[-1]))
            wanted = merged[step].get(key) if key else merged[step]
            own: str | int | None = next(
                (n for n, item in enumerate(source) if (item.get(key) if key else item) == wanted), None
            )
        else:
            own = step if step in source else None
        if own is None:
            break
        followed.append(own)
        merged, source = merged[step], source[own]
    return tuple(followed)

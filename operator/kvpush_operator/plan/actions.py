"""What a plan can ask for. Each is a plain value, so a test can replay plans with no cluster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvpush_common import kinds
from kvpush_common.kinds import Kind, Manifest
from kvpush_operator.engines import Engine
from kvpush_operator.views.base import Object
from kvpush_operator.views.pods import Pod


@dataclass(frozen=True)
class Apply:
    """Makes a child match this manifest."""

    manifest: Manifest


@dataclass(frozen=True)
class CreatePod:
    manifest: Manifest


@dataclass(frozen=True)
class Patch:
    """A merge patch of that very object, and never of a later one with its name."""

    kind: Kind
    live: Object
    changes: Manifest
    subresource: str = ""


@dataclass(frozen=True)
class Delete:
    kind: Kind
    child: Object


@dataclass(frozen=True)
class DeletePod:
    pod: Pod
    force: bool = False  # without waiting for its kubelet to say that it has stopped


@dataclass(frozen=True)
class PostEvent:
    reason: str
    message: str
    is_warning: bool = False


@dataclass(frozen=True)
class EvictOne:
    """Evicts the first of these engines that its disruption budget allows, and posts that one's Event."""

    candidates: Sequence[tuple[Engine, PostEvent]]


@dataclass(frozen=True)
class ForgetEviction:
    """The engine that was last evicted serves again."""


@dataclass(frozen=True)
class RememberCounts:
    """Notes the pods that each current StatefulSet has been set to, by its uid."""

    counts: Mapping[str, int]


@dataclass(frozen=True)
class ReconcileAfter:
    """For a deadline that no event marks."""

    seconds: float


Action = (
    Apply
    | CreatePod
    | Patch
    | Delete
    | DeletePod
    | PostEvent
    | EvictOne
    | ForgetEviction
    | RememberCounts
    | ReconcileAfter
)


@dataclass(frozen=True)
class Steps:
    """Actions in order. If one fails, the rest of these are left, and other steps still run."""

    actions: Sequence[Action]
    is_for_spec: bool = False  # then a failure fails the reconcile, and shows in the status. Others are only retried


def annotate(kind: Kind, live: Object, name: str, value: str | None) -> list[Action]:
    """Returns no action if it has that value already. None removes the annotation."""
    is_due = live.metadata.annotations.get(name) != value and not live.is_terminating
    return [Patch(kind, live, {"metadata": {"annotations": {name: value}}})] if is_due else []


def label(pod: Pod, name: str, value: str | None) -> list[Action]:
    is_due = pod.metadata.labels.get(name) != value
    return [Patch(kinds.POD, pod, {"metadata": {"labels": {name: value}}})] if is_due else []

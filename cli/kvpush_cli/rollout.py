"""`kvpush rollout`: follows a rollout, lists the revisions, and puts an earlier one back into the spec."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvpush_cli.exits import CommandError, NoSuchResource, explain, fail
from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube, connect
from kvpush_operator.api.resource import InvalidResource, read_inference, read_status
from kvpush_operator.api.rollout import Revision, RolloutState
from kvpush_operator.api.status import Status
from kvpush_operator.plan.revision_history import last_good, restored, spec_of

MOST_CHANGES = 4
GIT_MANAGERS = ("argocd.argoproj.io/", "meta.helm.sh/", "kustomize.toolkit.fluxcd.io/", "helm.toolkit.fluxcd.io/")


class _Ended(Exception):
    pass


def show_progress(name: str, namespace: str | None, watch: bool, timeout: float | None) -> None:
    shown: list[str] = []

    def show(resource: Manifest | None) -> None:
        nonlocal shown
        if resource is None:
            raise CommandError(f"{name} has been deleted")
        status = read_status(resource)
        is_current = status.observed_generation == resource["metadata"]["generation"]
        if is_current and (stalled := status.condition("Stalled")):
            raise CommandError(stalled.message)
        lines = list(_progress_lines(status)) if is_current else ["Waiting for the operator to see the edit."]
        print(*(f"{line}\n" for line in lines if line not in shown), sep="", end="", flush=True)
        shown = lines
        if not watch or (is_current and not status.holds("Progressing")):
            raise _Ended

    async def follow(kube: Kube, resource: Manifest) -> None:
        at, own = resource["metadata"]["namespace"], f"metadata.name={name}"
        try:
            with contextlib.suppress(_Ended):
                show(resource)
                async with asyncio.timeout(timeout):
                    await kube.follow(kinds.INFERENCE, at, lambda found: show(found.get(name)), fieldSelector=own)
        except TimeoutError:
            raise CommandError(f"the rollout has not ended in {timeout:g} s") from None

    _run(name, namespace, follow)


def show_history(name: str, namespace: str | None, number: int | None, as_json: bool) -> None:
    async def show(_: Kube, resource: Manifest) -> None:
        status = read_status(resource)
        revisions = status.revisions or []
        if number is not None:
            print(json.dumps(json.loads(_numbered(revisions, number).spec), indent=2))
        elif as_json:
            print(json.dumps(_history(status), indent=2))
        else:
            table = Table("REVISION", "CREATED", "STATE", "CHANGES", box=None, pad_edge=False)
            for row in _history(status):
                changes = ", ".join(row["changes"][:MOST_CHANGES]) + ", …" * bool(row["changes"][MOST_CHANGES:])
                table.add_row(*map(Text, (str(row["revision"]), row["createdAt"] or "", row["state"], changes)))
            console = Console(highlight=False)
            console.width = console.width if console.is_terminal else 250
            console.print(table)

    _run(name, namespace, show)


def undo(name: str, namespace: str | None, number: int | None) -> None:
    async def write(kube: Kube, resource: Manifest) -> None:
        status, metadata = read_status(resource), resource["metadata"]
        revisions = status.revisions or []
        if status.observed_generation != metadata["generation"]:
            raise CommandError("the operator has yet to see the last edit. Try again in a moment")
        if not (target := last_good(revisions[:-1]) if number is None else _numbered(revisions, number)):
            raise CommandError("there is no earlier revision that was good. See: kvpush rollout history")
        spec = read_inference(resource, is_stored=True).spec
        before, after = (each.model_dump(mode="json", exclude_none=True) for each in (spec, restored(spec, target)))
        if before == after:
            print(f"{name} already asks for revision {target.number}.")
            return
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "spec": _merge_patch(before, after)}
        await kube.merge_patch(kinds.INFERENCE, metadata["namespace"], name, patch)
        print(f"{name} now asks for the engines of revision {target.number}.")
        if any(mark.startswith(GIT_MANAGERS) for part in ("labels", "annotations") for mark in metadata.get(part, {})):
            print("Argo CD, Flux or Helm manages it. Revert the change there too, or that will apply it again.")
        if spec.rollout.paused:
            print("Its rollout is paused. To go on, set rollout.paused to false.")

    _run(name, namespace, write)


def _run(name: str, namespace: str | None, act: Callable[[Kube, Manifest], Awaitable[None]]) -> None:
    async def run() -> None:
        async with connect() as kube:
            if (resource := await kube.get(kinds.INFERENCE, at := namespace or kube.namespace, name)) is None:
                raise NoSuchResource(name, at)
            await act(kube, resource)

    try:
        asyncio.run(run())
    except (CommandError, InvalidResource, *TRANSIENT_ERRORS) as error:
        fail(explain(error))


def _progress_lines(status: Status) -> Iterator[str]:
    conditions = status.condition("Progressing"), status.condition("Degraded") if status.holds("Degraded") else None
    yield from (each.message for each in conditions if each)
    for each in status.starting or ():
        yield f"  {each.pod}: {each.stage}" + (f" {each.percent}%" if each.percent is not None else "")


def _numbered(revisions: Sequence[Revision], number: int) -> Revision:
    if not (found := [each for each in revisions if each.number == number]):
        kept = ", ".join(str(each.number) for each in revisions) or "none"
        raise CommandError(f"there is no revision {number}. Those that are kept: {kept}")
    return found[0]


def _history(status: Status) -> list[dict[str, Any]]:
    """Each revision's changes are from the last good one before it."""
    revisions, rows = status.revisions or [], []
    for place, each in enumerate(revisions):
        state = "Good" if each.is_good else "Replaced before it passed"
        if each is revisions[-1] and status.rollout:
            state = "Running" if status.rollout.state is RolloutState.COMPLETE else status.rollout.state
        if each.failure:
            state = f"Failed {each.failure.check}: {each.failure.reason}"
        before = last_good(revisions[:place])
        patch = _merge_patch(*(spec_of(it).model_dump(mode="json", exclude_none=True) for it in (before or each, each)))
        row = {"revision": each.number, "createdAt": each.created_at, "state": state, "changes": list(_paths(patch))}
        rows.append(row | {"passed": each.passed, "message": each.failure.message if each.failure else None})
    return rows


def _merge_patch(before: Manifest, after: Manifest) -> Manifest:
    def change(old: object, new: object) -> object:
        return _merge_patch(old, new) if isinstance(old, dict) and isinstance(new, dict) else new

    return {
        name: change(before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    }


def _paths(patch: Manifest) -> Iterator[str]:
    for name, value in patch.items():
        yield from (f"{name}.{each}" for each in _paths(value)) if isinstance(value, dict) and value else [name]

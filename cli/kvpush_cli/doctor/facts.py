"""Reads what the checks need, with the user's own rights. It writes nothing."""

from collections.abc import Awaitable, Sequence
from typing import TypeVar

from kvpush_cli.doctor.findings import Facts, Unreadable
from kvpush_cli.doctor.needs import Needs
from kvpush_common import kinds, labels
from kvpush_common.kinds import Kind, Manifest
from kvpush_common.kube import Kube, KubeError
from kvpush_operator.api.crd import CRD_NAME
from kvpush_operator.manifests.installation import OPERATOR_LABELS

T = TypeVar("T")
LISTS: dict[Kind, dict[str, str]] = {
    kinds.NODE: {},
    kinds.DAEMON_SET: {},
    kinds.NODE_POOL: {},
    kinds.DEPLOYMENT: {"labelSelector": labels.as_selector(OPERATOR_LABELS)},
    kinds.POD: {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"},
}


async def gather_facts(kube: Kube, all_needs: Sequence[Needs]) -> Facts:
    facts = Facts(await kube.version())
    for kind, selectors in LISTS.items():
        facts.lists[kind] = await _if_allowed(_list(kube, kind, selectors))
    wanted: list[tuple[Kind, str | None, str]] = [(kinds.CRD, None, CRD_NAME)]
    for needs in all_needs:
        wanted += [(kinds.NAMESPACE, None, needs.namespace), (kinds.LOCAL_QUEUE, needs.namespace, "default")]
        wanted += [(reference.kind, needs.namespace, reference.name) for reference in needs.references]
    for address in wanted:
        facts.objects[address] = await _if_allowed(kube.get(*address))
    return facts


async def _list(kube: Kube, kind: Kind, selectors: dict[str, str]) -> list[Manifest]:
    try:
        return (await kube.list(kind, None, **selectors))[0]
    except KubeError as error:
        if error.status != 404:  # the cluster has no such kind
            raise
        return []


async def _if_allowed(read: Awaitable[T]) -> T | Unreadable:
    try:
        return await read
    except KubeError as error:
        if error.status != 403:
            raise
        return Unreadable(str(error))

"""Fills the cache by full lists, and by kopf's watches on the children and pods, which also report each change."""

import asyncio
import itertools
import logging
import ssl
from collections.abc import Callable, Sequence
from typing import Any, cast

import kopf

from kvpush_common import kinds, labels
from kvpush_common.kinds import Kind, Manifest
from kvpush_common.kube import PAGE_SIZE, Kube, KubeError
from kvpush_operator.observe.cache import Cache, Key, Listed
from kvpush_operator.views.base import Object

log = logging.getLogger(__name__)

WATCH_SECONDS = 60
RETRY_SECONDS = 2
STOP_SECONDS = 10  # more than the 5 s that kopf gives its tasks, since it cannot be cancelled within those
WORKER_IDLE_SECONDS = 0.05


class ConnectionInfo(kopf.ConnectionInfo):
    def as_ssl_context(self) -> ssl.SSLContext:
        """Python 3.13 refuses a CA with no key identifier, which some EKS clusters have. All other checks stay on."""
        context = super().as_ssl_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


class NoDiffs(kopf.StatusDiffBaseStorage):
    """kopf copies every object that it sees, to tell handlers what changed. Ours never ask, so this spares the copy."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


def selectors(kind: Kind) -> dict[str, str]:
    return {} if kind is kinds.INFERENCE else {"labelSelector": labels.INSTANCE}


async def list_into_cache(kube: Kube, cache: Cache, kind: Kind, scope: str | None) -> None:
    """Takes a page at a time. All the pods of a large cluster at once would double the operator's memory."""
    earlier_version, version = cache.listed_at(kind, scope), 0
    present: set[Listed] = set()
    restored: list[Manifest] = []  # swapped in all at once, so that no reconcile sees half of them
    async for page in kube.pages(kind, scope, **selectors(kind)):
        if (version := int(page.version)) < earlier_version:
            restored += page.items
        else:
            present |= cache.put_page(kind, page.items)
    if version < earlier_version:
        log.warning("resource versions have gone backwards, so the cache starts afresh", extra={"kind": kind.name})
        cache.forget(kind, scope)
        present = cache.put_page(kind, restored)
    cache.end_list(kind, scope, present, version)


async def watch(
    kube: Kube,
    cache: Cache,
    watched: Sequence[Kind],
    on_change: Callable[[Key, Manifest], None],
    namespaces: Sequence[str],
    stop: asyncio.Event,
) -> None:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # or it logs a line for every event
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = NoDiffs()
    settings.scanning.disabled = True  # which would need to list every namespace and CRD
    # Each watch ends on time, so that one that has gone silent is replaced.
    settings.watching.server_timeout = WATCH_SECONDS
    settings.watching.client_timeout = WATCH_SECONDS + 5
    settings.watching.connect_timeout = 10
    # kopf holds each object until its worker has idled for this long. After a list, that would be all of them at once.
    settings.queueing.idle_timeout = WORKER_IDLE_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    settings.networking.error_backoffs = itertools.repeat(RETRY_SECONDS)  # by default an outage ends the process

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        """kopf calls this again on a 401. If the token is still the same, it ends the process."""
        await kube.log_in_again()
        scheme, _space, token = (await kube.authorization() or "").partition(" ")
        configuration = kube.configuration
        return ConnectionInfo(
            server=configuration.host,
            ca_path=configuration.ssl_ca_cert,
            insecure=not configuration.verify_ssl,
            scheme=scheme or None,
            token=token or None,
            certificate_path=configuration.cert_file,
            private_key_path=configuration.key_file,
        )

    async def on_event(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
        manifest = {**event["object"], "apiVersion": param.api_version, "kind": param.name}
        is_deleted = event["type"] == "DELETED"
        on_change(cache.remove(param, Object.parse(manifest)) if is_deleted else cache.put(param, manifest), manifest)

    for kind in watched:
        kopf.on.event(kind.api_version, kind.plural, id=kind.plural, param=kind, registry=registry)(on_event)
        settings.watching.label_selectors[kind.api_version, kind.plural] = selectors(kind)["labelSelector"]

    @kopf.on.cleanup(registry=registry)
    async def limit_the_wait(**_: Any) -> None:
        """After a watch has failed for good, kopf can hang on the others. The leader would then lead on, blind."""
        deadline.reschedule(asyncio.get_running_loop().time() + STOP_SECONDS)

    try:
        async with asyncio.timeout(None) as deadline:
            await kopf.operator(
                registry=registry,
                settings=settings,
                standalone=True,
                identity=cast(Any, "kvpush"),  # or kopf asks for a user name, which an arbitrary uid does not have
                clusterwide=not namespaces,
                namespaces=namespaces,
                stop_flag=stop,
            )
    except TimeoutError:
        raise KubeError(500, "the watches have ended; the log says why") from None

"""Posts Kubernetes Events, and follows the few kinds that the status needs. A lost Event never fails a reconcile."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_operator.runtime.cache import Cache, Key
from kvpush_operator.views.events import Event

log = logging.getLogger(__name__)

MAX_MESSAGE = 1000
# Two faults show only in Events: a pod that may not be created, and a volume whose Secret is missing.
WARNINGS = ("involvedObject.kind=StatefulSet,reason=FailedCreate", "involvedObject.kind=Pod,reason=FailedMount")


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def post_event(kube: Kube, resource: Manifest, reason: str, message: str, is_warning: bool) -> None:
    about = {field: resource["metadata"][field] for field in ("name", "namespace", "uid")}
    log.info(message, extra={"resource": f"{about['namespace']}/{about['name']}", "reason": reason})
    event = {
        "apiVersion": kinds.EVENT.api_version,
        "kind": kinds.EVENT.name,
        "metadata": {"name": f"{about['name']}.{time.time_ns():x}", "namespace": about["namespace"]},
        "involvedObject": {"apiVersion": kinds.INFERENCE.api_version, "kind": kinds.INFERENCE.name, **about},
        "type": "Warning" if is_warning else "Normal",
        "reason": reason,
        "message": message[:MAX_MESSAGE],
        "source": {"component": "kvpush"},
        "firstTimestamp": timestamp(),
        "lastTimestamp": timestamp(),
        "count": 1,
    }
    try:
        await kube.create(kinds.EVENT, event)
    except TRANSIENT_ERRORS as error:
        log.warning("an Event was not posted", extra={"error": repr(error)})


async def follow_warnings(kube: Kube, cache: Cache, namespace: str | None, enqueue: Callable[[Key], None]) -> None:
    """Keeps the cache's warnings current. This is not a kopf watch, because kopf has one selector for each kind."""

    async def follow(selector: str) -> None:
        before: list[Event] = []

        def on_change(manifests: dict[str, Manifest]) -> None:
            nonlocal before
            now = [Event.parse(manifest) for manifest in manifests.values()]
            for key in cache.replace_warnings(before, now):
                enqueue(key)
            before = now

        await kube.follow(kinds.EVENT, namespace, on_change, fieldSelector=selector)

    await asyncio.gather(*map(follow, WARNINGS))

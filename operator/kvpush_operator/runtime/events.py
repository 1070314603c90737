"""Kubernetes Events: those that we post, and the few that we read. Losing one is no reason to fail anything."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_operator.planning.observed import WarningEvent
from kvpush_operator.runtime.cache import Cache, Key

log = logging.getLogger(__name__)

MAX_MESSAGE = 1000
# What shows in no object's status: a pod that may not be created, and a volume whose Secret is missing.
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
    async def follow(selector: str) -> None:
        known: dict[str, WarningEvent] = {}

        def on_change(events: dict[str, Manifest]) -> None:
            nonlocal known
            latest = dict(sorted(map(_read_warning, events.values())))
            for uid in known.keys() - latest.keys():
                cache.warnings.pop(uid, None)
            cache.warnings.update(latest)
            if changed := {uid for uid, _ in known.items() ^ latest.items()}:
                for key in cache.holding(changed):
                    enqueue(key)
            known = latest

        await kube.follow(kinds.EVENT, namespace, on_change, fieldSelector=selector)

    await asyncio.gather(*map(follow, WARNINGS))


def _read_warning(event: Manifest) -> tuple[str, WarningEvent]:
    seen_at = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
    return event["involvedObject"].get("uid", ""), WarningEvent(seen_at, event.get("message", ""))

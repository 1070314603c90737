"""Follows the few kinds of Event that the status needs."""

import asyncio
from collections.abc import Callable

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import Kube
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.views.events import Event

# Two faults show only in Events: a pod that may not be created, and a volume whose Secret is missing.
WARNINGS = ("involvedObject.kind=StatefulSet,reason=FailedCreate", "involvedObject.kind=Pod,reason=FailedMount")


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

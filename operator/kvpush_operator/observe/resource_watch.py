"""Watches the resources themselves. kopf watches their children.

A pod template may hold any JSON. kopf decodes with Python's own parser, which fails on deep nesting, and one such
resource would then end the watch for all of them.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

from kvpush_common import kinds
from kvpush_common.kube import WATCH_ERRORS, Kube, KubeError, pause_after
from kvpush_common.logs import describe_error
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.observe.watches import RETRY_SECONDS, WATCH_SECONDS, list_into_cache
from kvpush_operator.views.base import Object

log = logging.getLogger(__name__)

HOPELESS = (401, 403, 404)  # the operator then ends, so that it does not lead on blind


async def follow_resources(kube: Kube, cache: Cache, namespace: str | None, enqueue: Callable[[Key], None]) -> NoReturn:
    kind = kinds.INFERENCE
    while True:
        try:
            before = cache.resources()
            await list_into_cache(kube, cache, kind, namespace)
            for key in (*before, *cache.resources()):
                enqueue(key)
            version = str(cache.listed_at(kind, namespace))
            while True:
                async for event in kube.watch(kind, namespace, version, WATCH_SECONDS, allowWatchBookmarks="true"):
                    version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] == "DELETED":
                        enqueue(cache.remove(kind, Object.parse(event["object"])))
                    elif event["type"] != "BOOKMARK":
                        enqueue(cache.put(kind, event["object"]))
                await asyncio.sleep(0.1)  # in case a proxy ends each watch at once
        except WATCH_ERRORS as error:
            if isinstance(error, KubeError) and error.status in HOPELESS:
                raise
            log.warning("watching the resources failed", extra={"error": describe_error(error)})
            await asyncio.sleep(pause_after(error, RETRY_SECONDS))

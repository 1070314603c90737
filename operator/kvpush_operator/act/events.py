"""Posts Kubernetes Events. A lost Event never fails a reconcile."""

import logging
import time

from kvpush_common import kinds
from kvpush_common.kinds import Manifest
from kvpush_common.kube import TRANSIENT_ERRORS, Kube
from kvpush_common.logs import describe_error
from kvpush_operator.observe.clock import timestamp

log = logging.getLogger(__name__)

MAX_MESSAGE = 1000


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
        log.warning("an Event was not posted", extra={"error": describe_error(error)})

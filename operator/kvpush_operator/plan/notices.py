"""Finds what the status should mention, though it does not make the resource Degraded."""

import itertools
from collections.abc import Iterator, Sequence

from kvpush_common import labels
from kvpush_common.text import plain_text
from kvpush_operator.api.spec import Spec
from kvpush_operator.api.status import MeasuredStatus, Notice
from kvpush_operator.plan.observed import Observed
from kvpush_operator.plan.repairs import CAUSES
from kvpush_operator.plan.slow_engines import slow_engines
from kvpush_operator.revisions import pairing_key

MOST_OF_A_KIND = 8
LEAST_GOOD_PERCENT, FEWEST_REQUESTS = 90, 10  # in a minute
OUT_OF_DATE = "ConnectorOutOfDate"


def find_notices(
    spec: Spec, observed: Observed, image: str, mistakes: Sequence[str], measured: MeasuredStatus | None
) -> Iterator[Notice]:
    """`image` is the operator's own."""
    if measured and measured.requests >= FEWEST_REQUESTS and measured.good_percent < LEAST_GOOD_PERCENT:
        message = f"Under {LEAST_GOOD_PERCENT}% of the last minute's requests were served on time. See status.measured."
        yield Notice(reason="ObjectivesMissed", message=message)
    for name, how in itertools.islice(slow_engines(observed, measured).items(), MOST_OF_A_KIND):
        yield Notice(reason="SlowEngine", message=f"{name} {how}. Routers avoid it. Check its GPUs and its node's CPU.")
    pods = sorted((pod for pod in observed.pods if not pod.is_terminating), key=lambda pod: pod.name)
    due = [(pod, why) for pod in pods if (why := CAUSES.get(pod.annotation(labels.RESTART_DUE_ANNOTATION)))]
    for pod, why in due[:MOST_OF_A_KIND]:
        message = f"{pod.name} {why}. It is restarted once its disruption budget and the other engines allow."
        yield Notice(reason="RestartDue", message=message)
    yield from _old_connector(spec, observed, image)
    for mistake in mistakes[:MOST_OF_A_KIND]:
        yield Notice(reason="DoubtfulSetting", message=plain_text(mistake))


def _old_connector(spec: Spec, observed: Observed, image: str) -> Iterator[Notice]:
    key, sets = pairing_key(spec), sorted(observed.stateful_sets, key=lambda each: each.name)
    if any(each.has_unsafe_connector and each.pairing_key != key for each in sets):
        message = "Engines are being replaced, because their connector gives wrong tokens with a sliding window."
        yield Notice(reason=OUT_OF_DATE, message=message)
    elif old := next((each for each in sets if each.pairing_key == key and each.connector_image != image), None):
        message = f"Engines run the connector of {old.connector_image}, and the operator is {image}."
        yield Notice(reason=OUT_OF_DATE, message=f"{message} To roll them, change engine.restartToken.")

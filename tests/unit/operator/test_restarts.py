"""What the status says of crashes, and of all else that is worth a notice."""

from dataclasses import replace

import msgspec
import pytest

from kvpush_common.plan import Health, PlannedPair, plan_of
from kvpush_connector.contract import ENDED_WITH_PEER
from kvpush_operator.api.resource import read_inference
from kvpush_operator.api.status import EngineStatus, MeasuredStatus, Status
from kvpush_operator.plan.status import StatusContext, build_status, changes_to_announce
from kvpush_operator.views.pods import PodStatus
from tests.support.resources import resource
from tests.support.running import running

NOW, PLAIN = "2026-01-01T00:10:00Z", resource()


def after_crash(is_back, second=0, **ended):
    observed, last = running(PLAIN), {"terminated": {"finishedAt": f"2026-01-01T00:09:{second:02}Z", **ended}}
    container = {"name": "vllm", "ready": is_back, "restartCount": 1, "state": {"running": {}}, "lastState": last}
    status = PodStatus.parse(
        {"conditions": [{"type": "Ready", "status": str(is_back)}], "containerStatuses": [container]}
    )
    return replace(observed, pods=[msgspec.structs.replace(observed.pods[0], status=status), *observed.pods[1:]])


def status_after(previous, observed, now=NOW, image="kvpush:test", mistakes=()):
    return build_status(StatusContext(previous, 1, now, image), read_inference(PLAIN), observed, None, mistakes)


@pytest.mark.parametrize(
    ("ended", "words"),
    [
        ({"exitCode": 137, "message": "ValueError: an old one"}, "was ended by SIGKILL."),
        ({"exitCode": 2, "message": "usage\nvllm: error: unrecognized arguments: --x"}, "unrecognized arguments: --x."),
        ({"exitCode": 0}, "liveness probe"),
    ],
)
def test_the_first_crash_is_reported_once_with_its_cause_and_outlasts_its_pod(ended, words):
    before = Status(has_served=True)
    down = status_after(before, after_crash(False, **ended))
    assert (down.condition("Degraded").reason, words in down.condition("Degraded").message) == ("Crashed", True)
    assert [news.reason for news in changes_to_announce(before, down, NOW)] == ["Crashed"]
    back = status_after(status_after(down, after_crash(True, **ended)), running(PLAIN))
    assert (back.restarts.count, back.holds("Degraded"), list(changes_to_announce(down, back, NOW))) == (1, False, [])
    assert words in back.condition("Degraded").message
    next_day = status_after(back, running(PLAIN), "2026-01-02T00:00:00Z")
    assert (next_day.condition("Degraded").message, next_day.restarts) == ("Nothing needs attention.", back.restarts)


def test_a_crash_that_has_dropped_off_the_list_is_not_counted_again():
    status = Status()
    for second in [*range(40), 0]:
        status = status_after(status, after_crash(True, second, exitCode=1))
    assert (status.restarts.count, len(status.restarts.latest)) == (40, 16)


def test_a_pod_that_only_followed_its_stopped_peer_has_not_crashed():
    assert not status_after(Status(), after_crash(False, message=f"{ENDED_WITH_PEER} p-0, which was stopped")).restarts


def test_notices_name_missed_objectives_an_old_connector_and_doubtful_settings():
    missing = Status(measured=MeasuredStatus(requests=21, late_percent=100))
    status = status_after(missing, running(PLAIN), image="kvpush:new", mistakes=["spec.objectives: no"])
    assert [each.reason for each in status.notices] == ["ObjectivesMissed", "ConnectorOutOfDate", "DoubtfulSetting"]
    assert not status.holds("Degraded") and "ObjectivesMissed" in status.condition("Degraded").message


@pytest.mark.parametrize(("others_streams", "is_slow"), [(8, True), (2, False)])
def test_an_engine_that_is_slow_and_not_just_busy_is_named_and_its_link_is_not_blamed(others_streams, is_slow):
    manifest = resource(decode={"replicas": 2})
    observed = running(manifest)
    prefill, slow, other = (each.name for each in sorted(observed.engines, key=lambda e: (e.role != "prefill", e.name)))
    plan = plan_of({(prefill, slow): PlannedPair(0.5, slowdown=4), (prefill, other): PlannedPair(0.5)})
    plan = msgspec.structs.replace(plan, health=Health(True, "SlowPairs", "A link is slow."))
    figures = ((slow, 145, 4), (other, 31, others_streams))
    engines = [EngineStatus(name=name, step_milliseconds=step, streams=streams) for name, step, streams in figures]
    context = StatusContext(Status(measured=MeasuredStatus(engines=engines)), 1, NOW, "kvpush:test")
    status = build_status(context, read_inference(manifest), replace(observed, plan=plan), None)
    assert [(each.reason, each.message.split()[0]) for each in status.notices or ()] == [("SlowEngine", slow)] * is_slow
    assert ("No link is at fault" in status.condition("TransferHealthy").message) == is_slow

from collections import Counter

from kvpush_connector.metrics import IDLE_PEER_SECONDS, PushMetrics, PushRecord


def series(metrics, name):
    samples = (sample for family in metrics.collect() for sample in family.samples)
    totals = Counter()
    for sample in samples:
        if sample.name == name:
            totals[sample.labels["peer_engine_id"]] += sample.value
    return dict(totals)


def test_pushes_are_counted_by_peer():
    metrics = PushMetrics()
    for push in (PushRecord("a.1", True, 0.5, 100), PushRecord("a.1", True, 0.25, 50), PushRecord("b.1", False)):
        metrics.record(push)
    assert series(metrics, "kvpush_push_seconds_sum") == {"a.1": 0.75, "b.1": 0}
    assert series(metrics, "kvpush_push_bytes_total") == {"a.1": 150, "b.1": 0}
    assert series(metrics, "kvpush_push_failures_total") == {"a.1": 0, "b.1": 1}


def test_a_restarted_peer_replaces_its_old_series():
    metrics = PushMetrics()
    for peer in ("a.1", "b.1", "a.2"):
        metrics.record(PushRecord(peer, True, 0.1, 1))
    assert series(metrics, "kvpush_push_seconds_count").keys() == {"a.2", "b.1"}


def test_a_silent_peer_is_dropped_at_the_next_scrape():
    now = 0
    metrics = PushMetrics(lambda: now)
    metrics.record(PushRecord("a.1", True, 0.1, 1))
    now = IDLE_PEER_SECONDS + 1
    assert not [sample for family in metrics.collect() for sample in family.samples if "peer" in sample.labels]

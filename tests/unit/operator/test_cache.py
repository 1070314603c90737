"""Whatever order watch events, replies and lists arrive in, the cache never goes back in time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvpush_common import kinds
from kvpush_operator.observe.cache import Cache, Key
from kvpush_operator.views.base import Object

KEY, KIND = Key("ns", "qwen"), kinds.SERVICE


def service(version, uid="first", instance=KEY.name, **metadata):
    names = {"namespace": KEY.namespace, "name": "child", "uid": uid, "resourceVersion": str(version)}
    return {"metadata": names | {"labels": {"kvpush.io/instance": instance}} | metadata}


def take_list(cache, listed, version):
    cache.end_list(KIND, None, cache.put_page(KIND, listed), version)


def held_version(cache):
    entry = cache.get(KEY, KIND, "child")
    return entry and int(entry.view.metadata.resource_version)


DELETIONS = {
    "a watch event": lambda cache: cache.remove(KIND, Object.parse(service(9))),
    "our own delete": lambda cache: cache.remove(KIND, Object.parse(service(5)), deleted_by_us=True),
    "a list": lambda cache: take_list(cache, [], 9),
}
LATE_ARRIVALS = {
    "a reply": lambda cache: cache.put(KIND, service(7)),
    "a list": lambda cache: take_list(cache, [service(7)], 8),
}


@pytest.mark.parametrize("late", LATE_ARRIVALS)
@pytest.mark.parametrize("deletion", DELETIONS)
def test_a_deleted_object_stays_deleted_and_its_successor_is_stored(deletion, late):
    cache = Cache()
    cache.put(KIND, service(5))
    DELETIONS[deletion](cache)
    for _ in range(2):
        LATE_ARRIVALS[late](cache)
        assert held_version(cache) is None
    cache.put(KIND, service(10, uid="second"))
    assert held_version(cache) == 10


def test_an_object_that_only_lost_our_label_can_come_back():
    cache = Cache()
    cache.remove(KIND, Object.parse(service(5)))
    cache.put(KIND, service(6))
    assert held_version(cache) == 6


def test_an_object_that_a_finalizer_holds_is_seen_again():
    cache = Cache()
    cache.remove(KIND, Object.parse(service(5)), deleted_by_us=True)
    cache.put(KIND, service(6, deletionTimestamp="2026-01-01T00:00:00Z"))
    assert held_version(cache) == 6


def test_a_list_takes_an_object_away_from_the_resource_that_its_label_no_longer_names():
    cache = Cache()
    cache.put(KIND, service(5))
    take_list(cache, [service(6, instance="other")], 6)
    assert held_version(cache) is None


def test_a_list_drops_the_tombstones_that_it_makes_needless():
    cache = Cache()
    for number in range(1, 101):
        cache.remove(KIND, Object.parse(service(number, uid=str(number), name=f"child-{number}")))
    take_list(cache, [], 98)
    assert len(cache._tombstones[KIND]) == 2


@given(st.data(), st.lists(st.booleans(), min_size=1, max_size=10))
def test_it_holds_the_newest_state_that_it_has_been_told_of(data, exists):
    """One name, which at version N + 1 has an object if `exists[N]`. Each version is told in any way, or never."""
    states, uid = {}, None
    for version, is_there in enumerate(exists, 1):
        previous, uid = uid, (uid or f"uid-{version}") if is_there else None
        states[version] = uid, previous
    cache, newest = Cache(), 0
    for version, as_list in data.draw(st.lists(st.tuples(st.sampled_from(list(states)), st.booleans()), max_size=20)):
        uid, previous = states[version]
        if as_list or not (uid or previous):
            take_list(cache, [service(version, uid)] if uid else [], version)
        elif uid:
            cache.put(KIND, service(version, uid))
        else:
            cache.remove(KIND, Object.parse(service(version, previous)))
        newest = max(newest, version)
        assert held_version(cache) == (newest if states[newest][0] else None)


def test_it_can_start_afresh_when_versions_go_backwards():
    cache = Cache()
    take_list(cache, [service(900)], 1000)
    cache.remove(KIND, Object.parse(service(1001)))
    cache.forget(KIND, None)
    take_list(cache, [service(400)], 500)
    assert held_version(cache) == 400


def test_a_benchmarks_pod_is_noticed_and_is_neither_an_engine_nor_a_router():
    pod, cache = service(1), Cache()
    pod["metadata"]["labels"]["kvpush.io/role"] = "bench"
    for state in ("waiting", "running", "terminated"):
        containers = [{"name": "bench", "state": {state: {}}}, {"name": "proxy", "state": {"running": {}}}]
        cache.put(kinds.POD, pod | {"status": {"containerStatuses": containers}})
        assert cache.has_benchmark(KEY) is (state == "running") and not cache.pods(KEY)

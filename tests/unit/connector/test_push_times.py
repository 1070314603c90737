from kvpush_connector.engine.push_times import FRESH_SECONDS, PushTimes
from kvpush_connector.metrics import PushRecord
from kvpush_connector.transfer_params import PushTime


def test_only_the_latest_large_push_to_each_peer_is_listed_and_not_for_long():
    times = PushTimes()
    for peer, tokens, succeeded, is_first in [
        ("a.1", 600, True, False),
        ("a.1", 512, True, False),
        ("a.1", 64, True, False),
        ("b.1", 512, False, False),
        ("c.1", 512, True, True),
    ]:
        times.push_ended(PushRecord(peer, succeeded, 0.5, 1, tokens, is_first), now=0)
    assert (times.report(1), times.report(FRESH_SECONDS)) == ([PushTime("a", 512, 0.5, 2)], [])


def test_running_writes_count_from_when_they_had_the_link_and_never_during_a_handshake():
    times = PushTimes()
    for number in range(3):
        times.write_began(number, "a.1", 512, now=0)
    assert times.report(1) == []
    times.write_ended(0, has_landed=True, now=2)
    assert times.report(5) == [PushTime("a", 1024, 3, 0)]
    assert times.report(FRESH_SECONDS) == []

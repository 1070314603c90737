"""Requests that go first keep their order, at a cost that grows only with their number."""

from collections import deque
from types import SimpleNamespace

import pytest

from kvpush_connector.vllm_adapter.waiting import WaitingLine


class CountingQueue(deque):
    touched = 0

    def __iter__(self):
        self.touched += len(self)
        return super().__iter__()

    def remove_requests(self, requests):
        gone = set(map(id, requests))
        kept = [each for each in self if id(each) not in gone]
        self.clear()
        self.extend(kept)

    def prepend_request(self, request):
        self.touched += 1
        self.appendleft(request)


@pytest.mark.parametrize("sequences", [512, 5120])
def test_the_queue_is_walked_a_few_times_however_many_sequences_go_first(sequences):
    queue = CountingQueue([SimpleNamespace(request_id="waiting")])
    scheduler = SimpleNamespace(waiting=queue, schedule=lambda: None)
    line = WaitingLine(SimpleNamespace(scheduler=scheduler))
    for ids in (range(sequences), ["later"]):
        for each in ids:
            queue.append(raw := SimpleNamespace(request_id=each))
            line.put_first(SimpleNamespace(raw=raw, id=each))
        for _ in range(10):
            scheduler.schedule()
    assert queue.touched < 7 * sequences
    assert [each.request_id for each in queue] == [*range(sequences), "later", "waiting"]

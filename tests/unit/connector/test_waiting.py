"""Requests that go first keep their order and a few slots, at a cost that grows only with their number."""

from collections import deque
from types import SimpleNamespace

import pytest

from kvpush_connector.vllm_adapter.waiting import WaitingLine


class CountingQueue(deque):
    touched = 0
    add_request = deque.append

    def __iter__(self):
        self.touched += len(self)
        return super().__iter__()

    def peek_request(self):
        return self[0]

    def remove_requests(self, requests):
        gone = set(map(id, requests))
        kept = [each for each in self if id(each) not in gone]
        self.clear()
        self.extend(kept)

    def prepend_request(self, request):
        self.touched += 1
        self.appendleft(request)


class Engine:
    """Admits as vLLM does: first the requests whose KV has come, and then those that wait."""

    def __init__(self, slots):
        self.waiting, self.landed, self.running, self.max_num_active_reqs = CountingQueue(), deque(), [], slots
        self.line = WaitingLine(SimpleNamespace(scheduler=self))

    def schedule(self):
        while (queue := self.landed or self.waiting) and len(self.running) < self.max_num_active_reqs:
            self.running.append(queue.popleft().request_id)
        return SimpleNamespace(num_scheduled_tokens=dict.fromkeys(self.running, 1))

    def add(self, ids, goes_first=False):
        for each in ids:
            self.waiting.append(raw := SimpleNamespace(request_id=each))
            if goes_first:
                self.line.put_first(SimpleNamespace(raw=raw, id=each))

    def step(self, times=10):
        for _ in range(times):
            self.schedule()


@pytest.mark.parametrize("sequences", [512, 5120])
def test_the_queue_is_walked_a_few_times_however_many_sequences_go_first(sequences):
    engine = Engine(slots=0)
    engine.add(["waiting"])
    for ids in (range(sequences), ["later"]):
        engine.add(ids, goes_first=True)
        engine.step()
    assert engine.waiting.touched < 7 * sequences
    assert [each.request_id for each in engine.waiting] == [*range(sequences), "later", "waiting"]


def test_one_tenants_sequences_leave_slots_for_another_even_while_its_kv_is_on_its_way():
    engine = Engine(slots=64)
    engine.line.keep_slots()
    engine.add(range(500))
    engine.step()
    engine.add(["whole", "split"], goes_first=True)
    split = engine.waiting.pop()
    engine.step()
    engine.landed.append(split)
    engine.step()
    assert engine.running == [*range(60), "whole", "split"]
    assert [each.request_id for each in engine.waiting] == [*range(60, 500)]

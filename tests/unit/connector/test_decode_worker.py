"""When a decode rank says that it may be written to, and that a write has landed."""

import threading
from types import SimpleNamespace

from kvpush_connector.engine.decode_worker import DecodeWorker
from kvpush_connector.engine.steps import StepOrders
from kvpush_connector.handoff.messages import Peer
from kvpush_lab.processes import wait_until

PREFILL = Peer("prefill", "host", 1, ranks=8)


class Rank:
    keeps_connections, peer_slots_used = True, 0

    def __init__(self, gpu_may_still_use_free_blocks=False, writers=1):
        self.gpu_may_still_use_free_blocks, self.writers, self.agent_lock = (
            gpu_may_still_use_free_blocks,
            writers,
            threading.Lock(),
        )
        self.is_gpu_idle, self.notifications, self.added_by, self.is_reachable = False, [], [], True
        self.worker = DecodeWorker(self, None)

    def use_gpu(self):
        pass

    def mark_gpu_work(self):
        return SimpleNamespace(query=lambda: self.is_gpu_idle)

    def fetch_metadata(self, peer, to_write):
        if not self.is_reachable:
            raise TimeoutError
        return lambda: self.added_by.append(threading.current_thread())

    def count_writers(self, prefill):
        return self.writers

    def read_notifications(self):
        notifications, self.notifications = self.notifications, []
        return notifications

    def report_receives(self, landed, failed):
        return landed

    def step(self, *new_requests):
        self.worker.begin_step(StepOrders(receive=dict.fromkeys(new_requests, (PREFILL, ((1, 2, 3),)))))
        self.landed = self.worker.transfer_results()
        return self.worker.take_report()

    def report_on(self, request):
        return self.step(request) or wait_until(self.step, "a report", 10, interval=0.001)


def test_a_peer_is_added_outside_the_models_thread():
    rank = Rank()
    assert rank.report_on("a").armed == ["a"]
    assert len(rank.added_by) == 1 and threading.current_thread() not in rank.added_by


def test_a_failed_handshake_is_reported_once_and_the_next_request_tries_again():
    rank = Rank()
    rank.is_reachable = False
    assert rank.report_on("a").unreachable == ["a"]
    rank.is_reachable = True
    report = rank.report_on("b")
    assert (report.armed, report.unreachable) == (["b"], [])


def test_blocks_are_not_offered_while_an_earlier_requests_drafter_may_write_to_them():
    rank = Rank(gpu_may_still_use_free_blocks=True)
    rank.is_gpu_idle = True
    rank.report_on("connects")
    rank.is_gpu_idle = False
    assert (rank.step("a"), rank.step()) == (None, None)
    rank.is_gpu_idle = True
    assert rank.step().armed == ["a"]


def test_a_request_lands_when_every_rank_that_writes_here_has_sent_every_block():
    rank, landed = Rank(writers=2), []
    rank.report_on("a")
    for blocks in (3, 2, 1):
        rank.notifications = [("a", blocks)]
        rank.step()
        landed.append(rank.landed)
    assert landed == [set(), set(), {"a"}]

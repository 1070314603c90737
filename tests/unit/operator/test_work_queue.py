import asyncio
from itertools import pairwise

from kvpush_common.kube import KubeError
from kvpush_operator.observe.cache import Key
from kvpush_operator.runtime.work_queue import AT_ONCE, WorkQueue

BAD, GOOD = Key("ns", "bad"), Key("ns", "good")


async def test_a_failing_key_is_retried_ever_more_slowly_and_holds_up_no_other():
    queue, runs, done = WorkQueue(), [], asyncio.Event()

    async def handle(key):
        runs.append((key, asyncio.get_running_loop().time()))
        if len(runs) == 4:
            done.set()
        elif key == BAD:
            raise OSError("the API server is away")

    for key in (BAD, GOOD, GOOD):
        queue.add(key)
    worker = asyncio.create_task(queue.work(handle))
    await done.wait()
    worker.cancel()
    assert [key for key, _ in runs] == [BAD, GOOD, BAD, BAD]
    waits = [later - earlier for earlier, later in pairwise(at for key, at in runs if key == BAD)]
    assert waits[0] >= 0.19
    assert waits[1] >= 0.39


async def test_a_later_timer_does_not_replace_a_sooner_one():
    queue, ran = WorkQueue(), asyncio.Event()

    async def handle(key):
        ran.set()

    for seconds in (3600, 0.01, 3600):
        queue.add_after(GOOD, seconds)
    worker = asyncio.create_task(queue.work(handle))
    await asyncio.wait_for(ran.wait(), 30)
    worker.cancel()


async def test_a_key_that_changes_while_it_runs_is_run_again_but_never_twice_at_once():
    queue, log, done = WorkQueue(), [], asyncio.Event()

    async def handle(key):
        log.append("start")
        if len(log) == 1:
            queue.add(key)
        await asyncio.sleep(0)
        log.append("end")
        if len(log) == 4:
            done.set()

    queue.add(GOOD)
    workers = [asyncio.create_task(queue.work(handle)) for _ in range(2)]
    await done.wait()
    for worker in workers:
        worker.cancel()
    assert log == ["start", "end", "start", "end"]


async def test_a_reconcile_that_hangs_shows_and_a_cancelled_one_can_run_again():
    queue, began = WorkQueue(), asyncio.Event()

    async def hang(key):
        began.set()
        await asyncio.Event().wait()

    for _ in range(2):
        began.clear()
        worker = asyncio.create_task(queue.work(hang))
        queue.add(("ns", "a"))
        await began.wait()
        assert queue.longest_running_seconds() > 0
        worker.cancel()
        await asyncio.wait([worker])
        assert queue.longest_running_seconds() == 0


async def test_resources_that_wait_on_their_pods_do_not_hold_up_another():
    queue, ran = WorkQueue(), asyncio.Event()

    async def handle(key):
        ran.set() if key == GOOD else await asyncio.Event().wait()

    for key in (*(Key("ns", str(n)) for n in range(AT_ONCE)), GOOD):
        queue.add(key)
    workers = [asyncio.create_task(queue.work(handle)) for _ in range(AT_ONCE + 1)]
    await asyncio.wait_for(ran.wait(), 30)
    for worker in workers:
        worker.cancel()


async def test_a_retry_waits_for_as_long_as_the_api_server_asks(monkeypatch):
    queue, delay = WorkQueue(), asyncio.Future()
    monkeypatch.setattr(queue, "add_after", lambda key, seconds: delay.set_result(seconds))

    async def handle(key):
        raise KubeError(429, "too many requests", retry_after=7)

    queue.add(BAD)
    worker = asyncio.create_task(queue.work(handle))
    assert await delay == 7
    worker.cancel()

"""The periodic rounds, and what they share: the checked spec and the answers about nodes."""

import asyncio
from types import SimpleNamespace

from kvpush_common import kinds
from kvpush_operator.observe import nodes
from kvpush_operator.observe.cache import Key
from kvpush_operator.observe.specs import Specs
from kvpush_operator.runtime.rounds import Job, run_rounds
from kvpush_operator.views.pods import Pod
from tests.support.resources import resource

STUCK, WELL = Key("ns", "stuck"), Key("ns", "well")


def stored(uid="first", generation=1, version="1", **spec):
    metadata = {"name": "qwen", "uid": uid, "generation": generation, "resourceVersion": f"{generation}{version}"}
    return resource(**spec) | {"metadata": metadata}


async def test_a_round_that_hangs_delays_neither_another_job_nor_another_resource():
    placed, ran = Pod.parse({"metadata": {}, "spec": {"nodeName": "node"}}), asyncio.Queue()
    cache = SimpleNamespace(resources=lambda: [STUCK, WELL], resource=lambda _: stored(), pods=lambda _: [placed])

    def job(name):
        def new_round(key):
            async def run_round(_):
                if (key, name) == (STUCK, "solve"):
                    await asyncio.Future()
                ran.put_nowait((key, name))
                return 0

            return run_round

        return Job(name, 0.01, 100, new_round)

    running, seen = asyncio.create_task(run_rounds(cache, [job("solve"), job("check")])), []
    async with asyncio.timeout(10):
        while any(seen.count(each) < 2 for each in [(STUCK, "check"), (WELL, "solve"), (WELL, "check")]):
            seen.append(await ran.get())
    running.cancel()


def test_an_invalid_edit_keeps_the_last_valid_spec_but_a_successor_does_not_inherit_it():
    specs, invalid = Specs(), {"decode": {"replicas": -1}}
    first = specs.check(WELL, stored()).valid
    assert first and specs.check(WELL, stored()).valid is first
    edited = specs.check(WELL, stored(generation=2, **invalid))
    assert (edited.valid, edited.last_valid, "spec.decode.replicas" in edited.problem) == (None, first, True)
    assert specs.check(WELL, stored("second", 2, **invalid)).last_valid is None


def test_a_generation_that_comes_again_after_etcd_was_restored_is_read_again():
    specs = Specs()
    for replicas in (2, 3):
        edit = stored(generation=5, version=replicas, decode={"replicas": replicas})
        assert specs.check(WELL, edit).valid.spec.decode.replicas == replicas


async def test_a_node_is_read_once_for_all_and_a_kubelet_is_quiet_only_while_its_lease_stands_still(monkeypatch):
    now, renewed, reads = 0, "first", []

    async def get(kind, namespace, name):
        reads.append(kind)
        return {"metadata": {"name": name}, "spec": {"renewTime": renewed}}

    monkeypatch.setattr(nodes, "time", SimpleNamespace(monotonic=lambda: now))
    known = nodes.Nodes(SimpleNamespace(get=get))
    assert await known.read(["a"]) == await known.read(["a"]) and reads == [kinds.NODE]
    known.expire("a")
    assert await known.read(["a"]) and reads == [kinds.NODE] * 2
    assert not await known.are_all_quiet(["a"])
    now = nodes.QUIET_SECONDS
    assert await known.are_all_quiet(["a"])
    now, renewed = 2 * nodes.QUIET_SECONDS, "second"
    assert not await known.are_all_quiet(["a"])

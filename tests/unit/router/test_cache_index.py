"""How a router knows which endpoints have a prompt cached, and between which of them it may move."""

import random
from collections import Counter

import msgspec
import pytest

from kvpush_connector.cache_report import CacheReport
from kvpush_connector.contract import Role
from kvpush_connector.handoff.moves import SLOTS_FOR_LENDERS
from kvpush_connector.load_report import LoadReport
from kvpush_router.scheduling import cache_index
from kvpush_router.scheduling.cache_index import GUESS_SECONDS, CacheIndex
from kvpush_router.scheduling.latency_model import LatencyModel
from kvpush_router.scheduling.prefixes import CHUNK_BYTES, hash_prefix
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import MadeUpFleet, endpoint

A, B = endpoint("a", Role.DECODE), endpoint("b", Role.PREFILL)
TEXT = random.Random(1).randbytes(400_000)


def anchors(prompt, **more):
    return hash_prefix(prompt, **more).anchors().hashes


def reported(**prompts):
    index = CacheIndex()
    for each in (A, B):
        index.learn(each, CacheReport(1, True, anchors(prompts[each.name]) if each.name in prompts else ()), 0)
    return index


def test_a_router_that_has_just_started_finds_how_much_each_endpoint_has():
    found = reported(a=TEXT[:300_000], b=TEXT[:50_000] + b"x" * 250_000).find(hash_prefix(TEXT))
    assert list(found) == [A, B]
    assert 300_000 - CHUNK_BYTES <= found[A] <= 300_000 and 40_000 <= found[B] <= 50_000


def test_neither_the_same_length_nor_another_salt_matches():
    index = reported(a=TEXT)
    assert not index.find(hash_prefix(b"x" + TEXT[1:])) and not index.find(hash_prefix(TEXT, salt=b"tenant"))


def test_an_evicted_end_leaves_the_start_and_a_whole_report_replaces_all():
    index, kept = reported(a=TEXT), len(anchors(TEXT)) // 2
    index.learn(A, CacheReport(2, evicted=anchors(TEXT)[kept:]), 1)
    assert 0 < index.find(hash_prefix(TEXT))[A] < len(TEXT) / 2
    index.learn(A, CacheReport(1, is_whole=True), 2)
    assert not index.find(hash_prefix(TEXT))


def test_a_guess_lasts_only_until_a_report_could_have_shown_it():
    index = reported()
    for each in (A, B):
        index.note_sent(each, anchors(TEXT), 0)
    index.learn(A, CacheReport(2), 1)
    assert set(index.find(hash_prefix(TEXT))) == {A, B}
    index.learn(A, CacheReport(2), GUESS_SECONDS + 1)
    index.learn(B, CacheReport(2, added=anchors(TEXT)), GUESS_SECONDS + 1)
    assert set(index.find(hash_prefix(TEXT))) == {B}
    index.keep_only([A])
    assert not index.find(hash_prefix(TEXT))


def test_memory_is_bounded_for_an_endpoint_that_makes_no_reports(monkeypatch):
    monkeypatch.setattr(cache_index, "MOST_ANCHORS", 16 * 100)
    index, prompts = CacheIndex(), [f"{number:600}".encode()[::-1] for number in range(1000)]
    for prompt in prompts:
        index.note_sent(A, anchors(prompt), 0)
    is_found = [bool(index.find(hash_prefix(prompt))) for prompt in prompts]
    assert is_found[-1] and sum(is_found) <= 100


@pytest.mark.parametrize(("engines", "ranks"), [(2, 8), (16, 1), (64, 4), (128, 8)])
def test_every_endpoint_can_lend_and_none_meets_more_lenders_than_it_has_slots_for(engines, ranks):
    endpoints = [endpoint(f"{role}-{n}", role) for role in Role for n in range(engines)]
    for each in endpoints:
        each.identity = msgspec.structs.replace(each.identity, moves_prefixes=True, tensor_parallel_size=ranks)
    neighbours = MadeUpFleet(endpoints).snapshot.neighbours
    assert all(len(neighbours.borrowers_of(each)) >= 3 for each in endpoints)
    lenders = Counter(borrower for each in endpoints for borrower in neighbours.borrowers_of(each))
    assert max(lenders.values()) <= SLOTS_FOR_LENDERS


def lender_to_a_resume(tokens, holder):
    """Its stream has just broken off on d0, and is to go on on d2. No poll has failed yet, so d0 seems well."""
    endpoints = [endpoint(f"d{number}", Role.DECODE) for number in range(3)]
    for each in endpoints:
        each.identity = msgspec.structs.replace(each.identity, moves_prefixes=True, keeps_journals=True)
        each.lends = True
    fleet, prompt = MadeUpFleet(endpoints), TEXT[: 4 * tokens]
    for each in endpoints:
        fleet.placer.estimates.learn(each, LoadReport(step_seconds=0.01, seconds_per_token=1e-4), 0, 0)
    fleet.placer.caches.learn(fleet.endpoints[holder], CacheReport(1, True, anchors(prompt)), 0)
    handle = fleet.submit(RequestFacts(tokens, hash_prefix(prompt)))
    handle.begin_resume(endpoints[0], [endpoints[0]])
    model = LatencyModel(fleet.placer.estimates, handle.request, fleet.snapshot, 0, moves=True)
    return model.computing(endpoints[2]).lender


def test_a_resume_does_not_wait_for_a_prefix_from_the_endpoint_that_it_lost():
    assert lender_to_a_resume(100_000, holder="d0") is None


def test_a_resume_borrows_from_another_endpoint_only_if_that_saves_much():
    """A fault often takes several endpoints, and a dead lender costs seconds."""
    assert lender_to_a_resume(3000, holder="d1") is None
    assert lender_to_a_resume(100_000, holder="d1").name == "d1"

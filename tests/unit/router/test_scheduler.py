"""The order in which the scheduler tries placements, and what it learns from each outcome."""

import pytest

from kvpush_router.errors import Unservable
from kvpush_router.scheduling.outcome import EndpointFailed, HandoffFailed, Trouble
from kvpush_router.scheduling.placement import Reason, Split
from kvpush_router.scheduling.request import RequestFacts
from tests.support.fleets import fleet_of


def attempts_of_a_failing_request(fleet):
    placer, request = fleet.placer, fleet.placer.begin(RequestFacts(1000))
    while True:
        placement = placer.place(request, fleet.snapshot, now=0)
        refused = EndpointFailed(placement.endpoint, Trouble.ABSENT, "refused")
        outcome = HandoffFailed(Reason.DECODE_ERROR) if isinstance(placement, Split) else refused
        placer.report(request, placement, outcome, now=0)
        yield placement


def test_a_request_gets_two_pairs_with_no_endpoint_in_common_and_then_three_single_endpoints():
    attempts = attempts_of_a_failing_request(fleet_of(4, 4))
    first, second, *unsplit = (next(attempts) for _ in range(5))
    assert len({first.pair.prefill, first.pair.decode, second.pair.prefill, second.pair.decode}) == 4
    assert len({each.endpoint for each in unsplit}) == 3
    assert {each.reason for each in unsplit} == {Reason.DECODE_ERROR}
    with pytest.raises(Unservable):
        next(attempts)


def test_only_a_reservation_counts_as_load_and_each_phase_gives_its_part_back():
    fleet = fleet_of(1, 1)

    def loads():
        return [(each.requests, each.handoff_tokens) for each in fleet.endpoints.values()]

    placement = fleet.place(1000)
    assert loads() == [(0, 0), (0, 0)]
    reservation = fleet.placer.reserve(fleet.placer.begin(RequestFacts(1000)), placement, 0)
    assert loads() == [(1, 1000), (1, 1000)]
    reservation.end_prefill()
    assert loads() == [(0, 0), (1, 1000)]
    reservation.end_handoff()
    assert loads() == [(0, 0), (1, 0)]
    reservation.release()
    assert loads() == [(0, 0), (0, 0)]

"""During a rollout, pairing keys have unequal numbers of engines, and traffic has to follow."""

from kvpush_connector.contract import Role
from tests.support.fleets import MadeUpFleet, endpoint


def fleet_with(**counts):
    return MadeUpFleet(
        [
            endpoint(f"{key}-{role}-{number}", role, key)
            for key, sizes in counts.items()
            for role, size in zip(Role, sizes, strict=True)
            for number in range(size)
        ]
    )


def open_requests(fleet, count):
    for _ in range(count):
        fleet.place(100).endpoint.requests += 1
    return [each.requests for each in fleet.endpoints.values() if each.role is Role.DECODE]


def test_a_key_with_many_prefill_engines_does_not_swamp_its_one_decode_engine():
    loads = open_requests(fleet_with(old=(3, 1), new=(1, 3)), 200)
    assert max(loads) <= 1.3 * 50


def test_decode_engines_with_no_prefill_engine_take_their_share_but_only_under_load():
    assert open_requests(fleet_with(old=(0, 3), new=(1, 1)), 2) == [0, 0, 0, 2]
    assert max(open_requests(fleet_with(old=(0, 3), new=(1, 1)), 200)) <= 1.3 * 50

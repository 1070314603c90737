"""During a rollout, pairing keys have unequal numbers of engines, and traffic has to follow."""

import random

from kvpush_connector.contract import Connector, Identity, Role
from kvpush_router.engines import Engine
from kvpush_router.picker import Picker


def picker_with(**counts):
    picker = Picker(probing=False, chance=random.Random(1))
    identities = [
        Identity(f"{key}-{role}-{number}.1", role, Connector.KV_PUSH, "127.0.0.1", 1, 1, key)
        for key, sizes in counts.items()
        for role, size in zip(Role, sizes, strict=True)
        for number in range(size)
    ]
    picker.set_engines([Engine(each.name, each.role, each.connector, each) for each in identities])
    return picker


def open_requests(picker, count):
    for _ in range(count):
        (picker.idle_without_a_pair() or picker.pair(100, 0).decode).requests += 1
    return [engine.requests for engine in picker.engines if engine.role is Role.DECODE]


def test_a_key_with_many_prefill_engines_does_not_swamp_its_one_decode_engine():
    loads = open_requests(picker_with(old=(3, 1), new=(1, 3)), 200)
    assert max(loads) <= 1.3 * 50


def test_decode_engines_with_no_prefill_engine_take_their_share_but_only_under_load():
    assert open_requests(picker_with(old=(0, 3), new=(1, 1)), 2) == [0, 0, 0, 2]
    assert max(open_requests(picker_with(old=(0, 3), new=(1, 1)), 200)) <= 1.3 * 50

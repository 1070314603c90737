"""A plan that a release published is read whole, and planned on from."""

import json

from kvpush_common.plan import CONFIG_MAP_KEY, read_plan
from kvpush_connector.contract import Role
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.engines import Endpoint
from kvpush_operator.pairing.counters import Measurements
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner

# Run by the release: its own planner, on a fleet with a slow link, a slow engine and a failing pair.
PUBLISH_A_PLAN = """
import json
from kvpush_connector.contract import PushKind, Role
from kvpush_operator.api.spec import PairingPolicy
from kvpush_operator.pairing import counters, pool
from kvpush_operator.pairing.counters import Pushes
from kvpush_operator.pairing.findings import Fabric
from kvpush_operator.pairing.planner import Planner

News = getattr(counters, "News", None) or counters.Measurements
Member = getattr(pool, "Member", None) or pool.Endpoint
planner, members = Planner(), [Member(f"{role[0]}{n}", role) for role in Role for n in range(4)]
for second in range(30):
    news = News()
    for pair in planner.plan.pairs():
        (news.failed if pair == ("p1", "d1") else news.succeeded)[pair] += 1
        times = 5 if pair == ("p0", "d0") or "d3" in pair else 1
        for kind, tokens in ((PushKind.SMALL, 16), (PushKind.LARGE, 1000)):
            news.pushes[pair, kind] = Pushes(1, times * (0.01 + tokens / 1e4), tokens, tokens * 1e5)
    planner.update(members, news, PairingPolicy.LATENCY, Fabric(), second)
print(json.dumps({"data": planner.plan.to_config_map_data()}))
"""


def test_its_plan_is_read_whole_and_todays_planner_sees_no_reason_to_change_it(released):
    config_map = json.loads(released.python("-c", PUBLISH_A_PLAN))
    plan = read_plan(config_map)
    assert {pair.state for pair in plan.pairs().values()} == {"ok", "slow", "quarantined"}
    assert list(plan.slow_engines) == ["d3"]
    stored, written_again = (
        json.loads(data[CONFIG_MAP_KEY]) for data in (config_map["data"], plan.to_config_map_data())
    )
    assert stored.items() <= written_again.items()

    endpoints = [Endpoint(f"{role[0]}{n}", role) for role in Role for n in range(4)]
    assert Planner(plan).update(endpoints, Measurements(), PairingPolicy.LATENCY, Fabric(), now=0) is None

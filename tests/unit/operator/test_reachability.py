"""Which pods are lost, as rounds of polls go by."""

import pytest

from kvpush_common.router_contract import Contact, RouterReport
from kvpush_operator.plan.reachability import ReachabilityTracker
from kvpush_operator.views.pods import Pod

LOST_SECONDS = 60


def pod(name, node, is_ready=True, role="decode", **metadata):
    status = {"podIP": name, "conditions": [{"type": "Ready", "status": str(is_ready)}]}
    metadata |= {"name": name, "uid": name, "labels": {"kvpush.io/role": role}}
    return Pod.parse({"metadata": metadata, "spec": {"nodeName": node}, "status": status})


ROUTERS = [pod(name, "cpu", role="router") for name in ("r1", "r2")]
READY, MARKED = pod("e", "gpu"), pod("e", "gpu", is_ready=False)


def says(*contacts):
    return {f"r{n}": RouterReport(None, {READY.url: contact}) for n, contact in enumerate(contacts, start=1)}


def lost_after(*rounds):
    """Each round is its time, the pods, the reports and the unreachable nodes."""
    tracker = ReachabilityTracker()
    return [set(tracker.update(pods, said, nodes, (), LOST_SECONDS, now).lost) for now, pods, said, nodes in rounds]


def test_an_engine_is_lost_once_it_has_been_silent_for_long_enough_and_its_node_is_unreachable():
    silent = says(Contact.SILENT, Contact.SILENT)
    rounds = [(0, [READY], ()), (50, [MARKED], ["gpu"]), (59, [MARKED], ["gpu"]), (60, [MARKED], ["gpu"])]
    assert lost_after(*((now, ROUTERS + pods, silent, nodes) for now, pods, nodes in rounds)) == [set()] * 3 + [{"e"}]
    assert lost_after(*((now, [*ROUTERS, READY], silent, ()) for now in (0, 600))) == [set(), set()]


@pytest.mark.parametrize("contact", [Contact.SERVING, Contact.UNWELL])
def test_an_engine_that_any_router_reaches_is_left_alone(contact):
    rounds = [(now, [*ROUTERS, MARKED], says(Contact.SILENT, contact), ["gpu"]) for now in (0, 600)]
    assert lost_after(*rounds) == [set(), set()]


def test_one_missed_poll_in_a_long_partition_loses_nothing():
    polls = {0: Contact.SERVING, 600: Contact.SILENT, 602: Contact.SERVING, 700: Contact.SILENT}
    assert not any(lost_after(*((now, [*ROUTERS, MARKED], says(each), ["gpu"]) for now, each in polls.items())))


def test_an_engine_that_was_loading_gets_the_whole_time_from_when_its_node_went():
    rounds = [(now, [*ROUTERS, MARKED], {}, nodes) for now, nodes in ((0, ()), (600, ["gpu"]), (660, ["gpu"]))]
    assert lost_after(*rounds) == [set(), set(), {"e"}]


def test_an_engine_that_was_loading_is_lost_together_with_the_rest_of_its_node():
    loading, silent = pod("l", "gpu", is_ready=False), says(Contact.SILENT)
    rounds = [(0, READY, ()), (50, MARKED, ["gpu"]), (60, MARKED, ["gpu"])]
    assert lost_after(*((now, [*ROUTERS, each, loading], silent, nodes) for now, each, nodes in rounds))[-1] == {
        "e",
        "l",
    }


def test_routers_that_are_cut_off_too_are_replaced_first_and_their_successor_decides():
    cut_off, starting = pod("r0", "gpu", is_ready=False, role="router"), pod("r1", "cpu", False, role="router")
    assert lost_after(
        (0, [cut_off, MARKED], {}, ["gpu"]),
        (60, [cut_off, MARKED], {}, ["gpu"]),
        (62, [starting, MARKED], {}, ["gpu"]),
        (64, [ROUTERS[0], MARKED], says(Contact.SILENT), ["gpu"]),
    ) == [set(), {"r0"}, set(), {"e"}]


def test_a_pod_that_is_stuck_terminating_is_lost_too():
    stuck = pod("e", "gpu", is_ready=False, deletionTimestamp="2026-01-01T00:00:00Z")
    assert lost_after(*((now, [*ROUTERS, stuck], {}, ["gpu"]) for now in (0, 60))) == [set(), {"e"}]


def test_a_router_that_is_stuck_terminating_on_the_node_lends_an_engine_no_silence_and_holds_up_no_suspend():
    gone = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    old_router, stopping = pod("r0", "gpu", False, "router", **gone), pod("e", "gpu", False, **gone)
    polls = {0: Contact.SERVING, 600: Contact.SERVING, 602: Contact.SILENT}
    assert lost_after(*((now, [*ROUTERS, old_router, MARKED], says(each), ["gpu"]) for now, each in polls.items()))[
        -1
    ] == {"r0"}
    assert "e" in lost_after(*((now, [old_router, stopping], {}, ["gpu"]) for now in (0, 60)))[-1]


def test_no_engine_is_lost_when_it_is_the_operator_that_hears_nobody_any_more():
    reports = {0: says(Contact.SERVING, Contact.SERVING), 2: {}, 600: {}}
    assert not any(lost_after(*((now, [*ROUTERS, MARKED], said, ["gpu"]) for now, said in reports.items())))


def test_a_ready_engine_serves_once_a_router_uses_it_and_a_short_lapse_is_forgiven():
    tracker, polls = ReachabilityTracker(), {0: "silent", 2: "serving", 4: "silent", 6: "unwell", 8: "unwell"}
    rounds = (tracker.update([*ROUTERS, READY], says(Contact(each)), (), (), 60, now) for now, each in polls.items())
    assert [reachability.is_serving(READY) for reachability in rounds] == [False, True, True, True, False]


def test_a_router_that_is_a_round_behind_the_other_at_the_start_is_no_problem():
    tracker, refusing = ReachabilityTracker(), RouterReport("No engine.")
    for now in (0, 100):
        tracker.update(ROUTERS, {"r1": refusing, "r2": refusing}, (), (), 60, now)
    behind = [
        tracker.update(ROUTERS, {"r1": RouterReport(), "r2": refusing}, (), (), 60, now).refusals["r2"]
        for now in (102, 106)
    ]
    assert behind == [None, "No engine."]

import pytest

from kvpush_cli.doctor import node_fit
from kvpush_cli.doctor.needs import Needs
from kvpush_common.node_rules import selects, tolerates
from kvpush_operator.api.resource import read_inference
from tests.support.resources import resource

SPOT = {"karpenter.sh/capacity-type": "spot"}
QUICK = {role: {"drainTimeoutSeconds": 90} for role in ("prefill", "decode")}


@pytest.mark.parametrize(
    ("disk", "labels", "spec", "warned"),
    [
        ("80Gi", {}, {}, ["Disk"]),
        ("80Gi", {}, {"model": {"cacheClaimName": "models"}}, []),
        ("25Ti", SPOT, {}, ["Spot"]),
        ("25Ti", SPOT, QUICK, []),
    ],
)
def test_a_small_disk_and_a_drain_that_outlasts_spots_notice_are_named(disk, labels, spec, warned):
    nodes = [{"metadata": {"name": "n", "labels": labels}, "status": {"allocatable": {"ephemeral-storage": disk}}}]
    needs = Needs(read_inference(resource(**spec)), "ns")
    assert [it.check for it in (*node_fit.disk(needs, nodes), *node_fit.spot(needs, nodes)) if it.fix] == warned


@pytest.mark.parametrize(("operator", "tolerated"), [("Gt", ["9"]), ("Lt", ["1"]), ("Equal", ["5"])])
def test_a_toleration_may_compare_numbers(operator, tolerated):
    pod = {"tolerations": [{"key": "sla", "operator": operator, "value": "5"}]}
    taints = [{"key": "sla", "value": value, "effect": "NoSchedule"} for value in ("1", "5", "9", "high")]
    assert [taint["value"] for taint in taints if tolerates(pod, taint)] == tolerated


@pytest.mark.parametrize(("labels", "is_selected"), [({"gpu": ""}, True), ({}, False), ({"gpu": "yes"}, False)])
def test_a_selector_with_an_empty_value_needs_that_label(labels, is_selected):
    assert selects({"nodeSelector": {"gpu": ""}}, {"metadata": {"labels": labels}}) == is_selected

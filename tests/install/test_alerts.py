"""Each alert, by `promtool test rules`: silent on a healthy resource, and firing on its fault once it has lasted."""

import yaml

from kvpush_lab import paths
from kvpush_lab.fetch.debian import fetch_promtool
from kvpush_lab.processes import run
from tests.support.tiers import tier

ALERTS = paths.CHART / "files" / "alerts.yaml"
OURS = 'namespace="ns", resource="qwen"'
# The series, its values while healthy, and its values from the fault on.
OUTAGES = {
    "KVPushNotServing": (f"kvpush_resource_down{{{OURS}}}", "0x300", "1x300"),
    "KVPushServerErrors": (f"kvpush_router_server_errors_total{{{OURS}}}", "0+1x300", "310+10x300"),
}
FAULTS = OUTAGES | {
    "KVPushLowGoodput": (f'kvpush_router_results_total{{{OURS}, result="late"}}', "0+5x300", "1505+20x300"),
    "KVPushBrokenStreams": (f"kvpush_router_broken_streams_total{{{OURS}}}", "3x302", "4+1x298"),
    "KVPushRestarts": (f"kvpush_resource_restarts_total{{{OURS}}}", "3x302", "4x110 5x187"),
    "KVPushSlowPair": (f'kvpush_resource_pairs{{{OURS}, state="slow"}}', "0x300", "1x300"),
    "KVPushFailingPair": (f'kvpush_resource_pairs{{{OURS}, state="failing"}}', "0x300", "2x300"),
    "KVPushTransferUnhealthy": (f'kvpush_resource_condition{{{OURS}, type="TransferHealthy"}}', "-1x300", "0x300"),
    "KVPushFallbacks": (f"kvpush_router_fallbacks_total{{{OURS}}}", "0+1x300", "301+20x300"),
    "KVPushQuarantinedKV": (f'kvpush_resource_restarts_due{{{OURS}, reason="QuarantineRestart"}}', "0x300", "1x300"),
    "KVPushRolloutStuck": (f'kvpush_resource_condition{{{OURS}, type="Progressing"}}', "1x60 0x239", "1x300"),
    "KVPushDegraded": (f'kvpush_resource_condition{{{OURS}, type="Degraded"}}', "0x300", "1x300"),
    "KVPushOperatorDown": ("kvpush_operator_leader", "1x300", "_x300"),
}


def firing(alert, minute, expected):
    samples = [{"labels": "{}", "value": 1}] if expected else []
    expression = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": samples}


def test_each_alert_fires_on_its_fault_and_only_then(tmp_path):
    with tier():
        promtool = fetch_promtool()
    assert [rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]] == list(FAULTS)
    requests = {"series": f"kvpush_router_requests_total{{{OURS}}}", "values": "0+100x601"}
    good = {"series": f'kvpush_router_results_total{{{OURS}, result="good"}}', "values": "0+100x601"}
    tests = [
        {
            "name": alert,
            "interval": "1m",
            "input_series": [requests, good, {"series": series, "values": f"{healthy} {faulty}"}],
            "promql_expr_test": [
                firing(alert, minute, minute > (301 if alert in OUTAGES else 302)) for minute in (59, 300, 302, 430)
            ],
        }
        for alert, (series, healthy, faulty) in FAULTS.items()
    ]
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": tests}))
    assert "SUCCESS" in run(promtool, "test", "rules", tmp_path / "tests.yaml")

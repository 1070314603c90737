import json
import os
import subprocess

from kvpush_common.plan import PairState, PlannedPair, plan_of, read_plan
from kvpush_lab.client import Scrape, try_json
from kvpush_lab.processes import Daemon, free_port, wait_until
from kvpush_lab.stack import KVPUSH
from tests.support.cluster_state import settle
from tests.support.resources import pretend_resource


def plan(kubectl):
    return read_plan(kubectl.get("configmap", "qwen-pairing"))


def test_the_plan_follows_the_engines_survives_a_restart_and_is_repaired(kubectl, eventually, operator):
    kubectl.apply(pretend_resource(decode={"replicas": 2}))
    settle(kubectl, eventually)
    eventually(lambda: kubectl.get("di", "qwen")["status"].get("pairing", {}).get("active") == 2)
    before = plan(kubectl)
    assert [pair.weight for pair in before.pairs().values()] == [0.5, 0.5]

    operator.restart()
    kubectl.apply(pretend_resource(decode={"replicas": 1}))
    eventually(lambda: len(plan(kubectl).pairs()) == 1)
    after = plan(kubectl)
    assert after.version == before.version + 1
    eventually(
        lambda: [e for e in kubectl.items("events") if e["message"].startswith(f"Plan {after.version}: qwen-decode")]
    )

    kubectl.patch("configmap", "qwen-pairing", {"data": {"plan.json": "{"}})
    eventually(lambda: plan(kubectl) == after)


def test_a_router_follows_the_plan_by_watch_and_outlives_a_corrupt_one(kubectl, tmp_path):
    port, env = free_port(), os.environ | kubectl.environment()
    command = [KVPUSH, "router", "--instance=qwen", f"--namespace={kubectl.namespace}", f"--port={port}"]
    router, url = Daemon(command, tmp_path / "router.log", env), f"http://127.0.0.1:{port}"

    def publish(data, version):
        kubectl.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "qwen-pairing"}, "data": data})
        wait_until(lambda: Scrape(url).total("kvpush_router_plan_version") == version, "the plan", 5, [router])

    try:
        wait_until(lambda: try_json(f"{url}/health"), "the router", needs=[router])
        publish(plan_of({("p", "d"): PlannedPair(1, PairState.OK)}, version=7).to_config_map_data(), 7)
        publish({"plan.json": "[1, 2"}, 0)
        assert try_json(f"{url}/health")
    finally:
        router.kill()


def test_status_can_be_watched_and_names_a_missing_resource(kubectl, eventually):
    command, env = [KVPUSH, "status", "qwen", "-n", kubectl.namespace, "-o", "json", "--watch"], kubectl.environment()
    missing = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (missing.returncode, "there is no DisaggregatedInference 'qwen'" in missing.stderr) == (1, True)
    kubectl.apply(pretend_resource())
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as watching:
        try:
            assert json.loads(watching.stdout.readline())["pairs"] == []
            settle(kubectl, eventually)
            assert any(json.loads(line)["pairs"] for line in watching.stdout)
        finally:
            watching.kill()

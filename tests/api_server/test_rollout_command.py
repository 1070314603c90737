"""`kvpush rollout`, on what the real operator reports."""

import json
import subprocess

from kvpush_lab.stack import KVPUSH
from tests.support.cluster_state import engine_uids, reason, settle
from tests.support.pretend_nodes import MISTYPED, PretendKubelet
from tests.support.resources import pretend_resource


def test_a_held_back_revision_fails_the_wait_shows_in_the_history_and_is_undone_with_no_restart(kubectl, eventually):
    def rollout(*words):
        command = [KVPUSH, "rollout", *words, "qwen", "-n", kubectl.namespace]
        return subprocess.run(command, env=kubectl.environment(), capture_output=True, text=True)

    kubectl.apply(pretend_resource(engine={"args": ["--seed=1"]}))
    settle(kubectl, eventually)
    before = engine_uids(kubectl)
    kubectl.apply(pretend_resource(engine={"args": [MISTYPED], "image": "vllm:next"}, router={"replicas": 1}))
    eventually(lambda: reason(kubectl, "Progressing") == "HeldBack", PretendKubelet(kubectl))
    waited = rollout("status")
    assert waited.returncode == 1 and "spec.engine.args[0]" in waited.stderr
    rows = [(row["state"], row["changes"]) for row in json.loads(rollout("history", "-o", "json").stdout)]
    assert rows == [("Good", []), ("Failed Preflight: InvalidFlag", ["engine.image", "engine.args"])]

    assert rollout("undo").returncode == 0
    settle(kubectl, eventually)
    spec = kubectl.get("di", "qwen")["spec"]
    assert (spec["engine"]["args"], spec["engine"]["image"], spec["router"]["replicas"]) == (
        ["--seed=1"],
        "vllm:test",
        1,
    )
    assert engine_uids(kubectl) == before and rollout("status").returncode == 0

"""The Lua health check, in Argo CD's dialect and with its libraries, on what the real operator reports."""

import yaml
from lupa.lua51 import LuaRuntime

from kvpush_lab import paths
from tests.support.cluster_state import reason, settle
from tests.support.pretend_nodes import MISTYPED, PretendKubelet
from tests.support.resources import pretend_resource

PATCH = yaml.safe_load((paths.CHECKOUT / "examples" / "argocd" / "health-check.yaml").read_text())
SCRIPT = PATCH["data"]["resource.customizations.health.kvpush.io_DisaggregatedInference"]


def health(live):
    lua = LuaRuntime()
    lua.execute("debug.setmetatable('', nil); string, math, io, debug, coroutine, os, python = nil")
    lua.globals().obj = lua.table_from(live, recursive=True)
    verdict = lua.execute(SCRIPT)
    assert verdict.message
    return verdict.status


def test_each_stage_of_a_resources_life_has_its_health(kubectl, eventually):
    def now():
        return health(kubectl.get("di", "qwen"))

    def edit(**spec):
        """The API server's reply, which no operator has seen yet."""
        return yaml.safe_load(kubectl("apply", "-f", "-", "-o", "yaml", stdin=yaml.safe_dump(pretend_resource(**spec))))

    assert health(edit()) == "Progressing"
    eventually(lambda: reason(kubectl, "Progressing") == "StartingEngines")
    assert now() == "Progressing"
    settle(kubectl, eventually)
    assert now() == "Healthy"

    assert health(edit(engine={"image": "vllm:next"})) == "Progressing"  # its status still says Ready
    eventually(lambda: reason(kubectl, "Progressing") == "RollingOut")
    assert now() == "Progressing"
    edit(engine={"image": "vllm:next"}, rollout={"paused": True})
    eventually(lambda: reason(kubectl, "Progressing") == "Paused")
    assert now() == "Suspended"
    edit(engine={"image": "vllm:next"})
    settle(kubectl, eventually)

    edit(engine={"image": "vllm:next", "args": [MISTYPED]})
    eventually(lambda: reason(kubectl, "Progressing") == "HeldBack", PretendKubelet(kubectl))
    assert now() == "Degraded"

    edit(engine={"image": "vllm:next"}, decode={"replicas": 17})
    eventually(lambda: reason(kubectl, "Degraded") not in (None, "AsExpected"))
    assert now() == "Degraded"

    edit(engine={"image": "vllm:next"}, suspend=True)
    settle(kubectl, eventually)
    assert now() == "Suspended"

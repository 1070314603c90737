"""The operator, against an API server that lets a list's second page expire, and is slow to begin its watches."""

import asyncio
import json
import os

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kvpush_common import kinds
from kvpush_lab.processes import Daemon, free_port, wait_until
from kvpush_lab.stack import KVPUSH

NAMESPACE = kinds.Kind("v1", "Namespace", "namespaces")
DISCOVERY = {
    "/version": {"major": "1", "minor": "34"},
    "/api": {"versions": ["v1"]},
    "/apis": {"groups": []},
    "/api/v1": {
        "resources": [
            {"name": kind.plural, "kind": kind.name, "singularName": "", "namespaced": True, "verbs": ["list", "watch"]}
            for kind in (kinds.POD, kinds.SERVICE, kinds.CONFIG_MAP, NAMESPACE)
        ]
    },
}


async def answer(request):
    if request.path in DISCOVERY:
        return web.json_response(DISCOVERY[request.path])
    if "leases" in request.path:
        return web.json_response({"message": "it never leads"}, status=503)
    if "watch" in request.query:
        await asyncio.Future()
    if "continue" in request.query:
        return web.json_response({"kind": "Status", "code": 410, "reason": "Expired"}, status=410)
    more = {"continue": "token"} if request.path.endswith("/pods") else {}
    return web.json_response({"items": [], "metadata": {"resourceVersion": "1"} | more})


async def test_a_watch_that_fails_for_good_ends_the_operator(tmp_path):
    async with RawTestServer(answer) as server:
        config = {
            "current-context": "c",
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.port}"}}],
            "users": [{"name": "c", "user": {"token": "t"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        env, log = os.environ | {"KUBECONFIG": str(tmp_path / "config")}, tmp_path / "operator.log"
        operator = Daemon([KVPUSH, "operator", "--image=kvpush:test", f"--port={free_port()}"], log, env)
        try:
            await asyncio.to_thread(wait_until, lambda: operator.process.poll(), "the operator to exit")
        finally:
            operator.kill()
    assert "Expired" in log.read_text()

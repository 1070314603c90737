"""An engine container's command. It takes the arguments of `vllm serve`, adds kvpush's, and becomes vLLM."""

import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

from kvpush_connector import contract
from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.contract import LaunchRefusal
from kvpush_connector.fabric import FabricUnavailable, check_fabric

CONFIG_FLAG = "--kv-transfer-config"


def vllm_arguments(arguments: list[str], engine_id: str, own_address: str = "") -> list[str]:
    at = _place_of_config(arguments)
    config = json.loads(arguments[at]) | {"engine_id": engine_id}
    middleware = ["--middleware", "kvpush_connector.routes.EngineRoutes"]
    # vLLM listens on IPv4 alone unless it is told otherwise. "::" is every address of both families.
    needs_host = ":" in own_address and not any(each.partition("=")[0] == "--host" for each in arguments)
    host = ["--host", "::"] if needs_host else []
    return ["serve", *arguments[:at], json.dumps(config), *arguments[at + 1 :], *host, *middleware]


def _place_of_config(arguments: list[str]) -> int:
    if CONFIG_FLAG not in arguments[:-1]:
        raise ValueError(f"the launcher needs {CONFIG_FLAG} JSON")
    return arguments.index(CONFIG_FLAG) + 1


def _check(config: dict[str, Any]) -> None:
    """Checks vLLM's version and the fabric now, so that a fault does not wait for a long model load."""
    if config.get("kv_connector") == contract.Connector.KV_PUSH.class_name:
        check_vllm_version()
    for backend in config.get("kv_connector_extra_config", {}).get("backends", ()):
        if backend != "UCX":  # which is in NIXL's wheel, and promises no particular fabric
            check_fabric(backend, int(os.environ.get(contract.EFAS_VARIABLE, "0")))


def main() -> None:
    engine_id = contract.mint_engine_id(os.environ.get(contract.ENGINE_NAME_VARIABLE) or socket.gethostname())
    given = sys.argv[1:]
    try:
        arguments = vllm_arguments(given, engine_id, contract.side_channel()[0])
        _check(json.loads(given[_place_of_config(given)]))
    except UnknownVllm as error:
        sys.exit(f"kvpush: {LaunchRefusal.UNSUPPORTED_VLLM}: {error}")
    except FabricUnavailable as error:
        sys.exit(f"kvpush: {LaunchRefusal.FABRIC_UNAVAILABLE}: {error}")
    except ValueError as error:
        sys.exit(f"kvpush: {error}")
    # Set here and not in the pod, where it would replace the image's own PYTHONPATH.
    import_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_path))
    os.environ.setdefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", str(contract.KEEP_ALIVE_SECONDS))
    os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")  # NIXL can move a Mamba state in no other layout
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # which an image may turn on, and which would not load our middleware
    print(f"kvpush: starting engine {engine_id}", flush=True)
    # -P: the working directory of some images holds a vLLM source tree, which must not shadow the installed one.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments])

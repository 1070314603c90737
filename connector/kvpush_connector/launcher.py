"""An engine container's command. It takes the arguments of `vllm serve`, adds kvpush's, and starts vLLM.

It stays on as the parent of one server, in `lone_server`, or as the supervisor of several, in the package `group`.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvpush_connector import compiling, contract, start_stage
from kvpush_connector.caches import cache_variables
from kvpush_connector.compatibility import UnknownVllm, check_vllm_version
from kvpush_connector.contract import CONFIG_FLAG, LaunchRefusal
from kvpush_connector.fabric import FabricUnavailable, check_fabric
from kvpush_connector.internal_key import KEY_FILE_VARIABLE, KEY_VARIABLE, InternalKey
from kvpush_connector.lone_server import run_lone_server
from kvpush_connector.payload import PLUGIN_NAME
from kvpush_connector.preflight import run_preflight
from kvpush_connector.shape import Shape
from kvpush_connector.vllm_adapter.config_check import BadConfig, BadFlags
from kvpush_connector.weights import WEIGHTS_VARIABLE, WeightsUnavailable, hub_download, identify_weights, own_weights

# -P: the working directory of some images holds a vLLM source tree, which must not shadow the installed one.
VLLM = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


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


def _check(config: Mapping[str, Any]) -> None:
    """Checks vLLM's version and the fabric now, so that a fault does not wait for a long model load."""
    if config.get("kv_connector") == contract.Connector.KV_PUSH.class_name:
        check_vllm_version()
    for backend in config.get("kv_connector_extra_config", {}).get("backends", ()):
        if backend != "UCX":  # which is in NIXL's wheel, and promises no particular fabric
            check_fabric(backend, int(os.environ.get(contract.EFAS_VARIABLE, "0")))


def _prepare_environment() -> None:
    # Set here and not in the pod, where it would replace the image's own PYTHONPATH.
    import_path = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_path))
    os.environ.setdefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", str(contract.KEEP_ALIVE_SECONDS))
    os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")  # NIXL can move a Mamba state in no other layout
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # which an image may turn on, and which would not load our middleware
    if "VLLM_PLUGINS" in os.environ:  # it then loads only those that are listed
        os.environ["VLLM_PLUGINS"] += f",{PLUGIN_NAME}"
    compiling.make_shared_file()
    start_stage.make_shared_file()
    os.environ.update(cache_variables(os.environ, Path(os.path.expanduser("~"))))  # noqa: PTH111  # as vLLM finds it


def _start_from_peers(pod: str, arguments: list[str]) -> tuple[str, str] | None:
    """Starts the pod's file server, and takes what the peers have. Returns the model's repository and commit."""
    if contract.PEERS_VARIABLE not in os.environ:
        return None
    from kvpush_connector.files.copier import copy_from_peers  # which an engine with no peers need not wait to import

    subprocess.Popen([sys.executable, "-P", "-m", "kvpush_connector.files.server"])
    copy_from_peers(pod, download := hub_download(arguments))
    return download


def _command(name: str, arguments: list[str]) -> list[str]:
    engine_id = contract.mint_engine_id(name)
    print(f"kvpush: starting engine {engine_id}", flush=True)
    return [*VLLM, *vllm_arguments(arguments, engine_id, contract.side_channel()[0])]


def _read_flag(arguments: list[str], flag: str, default: int) -> tuple[int, list[str]]:
    """Returns the flag's value, and all the other arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", type=int, default=default)
    found, others = parser.parse_known_args(arguments)
    return found.value, others


def _supervise(shape: Shape, pod: str, arguments: list[str]) -> int:
    from kvpush_connector.group.group_status import Report
    from kvpush_connector.group.supervisor import Settings, Supervisor  # which a lone server need not wait to import

    port, others = _read_flag(arguments, "--port", 8000)  # each server gets its own
    (drain_seconds, _), env = _read_flag(arguments, "--shutdown-timeout", 0), os.environ
    own = Report(pod, env.get(contract.POD_UID_VARIABLE, ""), contract.side_channel()[0], own_weights().fingerprint)
    host = env.get(contract.FIRST_POD_HOST_VARIABLE, "{pod}")
    group_port = int(env.get(contract.GROUP_PORT_VARIABLE, contract.GROUP_PORT))
    settings = Settings(shape, own, host, port, group_port, drain_seconds)
    compiling.watch(compiling.a_child_compiles)
    return asyncio.run(Supervisor(settings, lambda server: _command(server.name, [*others, *server.flags])).run())


def main() -> None:
    pod, given = os.environ.get(contract.ENGINE_NAME_VARIABLE) or socket.gethostname(), sys.argv[1:]
    try:
        shape = Shape.from_json(os.environ.get(contract.SHAPE_VARIABLE, "{}"))
        if key_file := os.environ.get(KEY_FILE_VARIABLE):
            os.environ[KEY_VARIABLE] = InternalKey.read(Path(key_file)).text
        config = contract.handoff_config(json.loads(given[_place_of_config(given)]))
        _prepare_environment()
        if preflight_shape := os.environ.get(contract.PREFLIGHT_VARIABLE):
            return run_preflight(given, config, Shape.from_json(preflight_shape))
        _check(config)
        download = _start_from_peers(pod, given)
        weights, pinning = identify_weights(given)
    except WeightsUnavailable as error:
        advice = "Check model.uri and model.revision, and that the engine may read them"
        sys.exit(f"kvpush: {LaunchRefusal.MODEL_NOT_FOUND}: {advice}. {error}")
    except UnknownVllm as error:
        sys.exit(f"kvpush: {LaunchRefusal.UNSUPPORTED_VLLM}: {error}")
    except FabricUnavailable as error:
        sys.exit(f"kvpush: {LaunchRefusal.FABRIC_UNAVAILABLE}: {error}")
    except BadFlags as error:
        sys.exit(f"kvpush: {LaunchRefusal.INVALID_FLAG}: {error}")
    except BadConfig as error:
        sys.exit(f"kvpush: {LaunchRefusal.INVALID_CONFIG}: {error}")
    except (ValueError, OSError) as error:
        sys.exit(f"kvpush: {error}")
    if download:
        start_stage.write_note(start_stage.Note(download=download))
    os.environ[WEIGHTS_VARIABLE], given = msgspec.json.encode(weights).decode(), [*given, *pinning]
    sys.exit(_supervise(shape, pod, given) if shape.is_group else run_lone_server(_command(pod, given)))

"""Checks a new revision in a pod that has no GPU, so that a fault is found before any engine is stopped."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec

from kvpush_connector import contract
from kvpush_connector.compatibility import check_vllm_version
from kvpush_connector.contract import Connector, Identity, Role
from kvpush_connector.fabric import check_libraries
from kvpush_connector.last_error import leave_termination_message
from kvpush_connector.shape import Shape
from kvpush_connector.vllm_adapter.config_check import check_config
from kvpush_connector.weights import check_access


def run_preflight(arguments: list[str], config: Mapping[str, Any], shape: Shape) -> None:
    """Raises what the launcher reports. A pass leaves the identity that an engine would have, as far as it is known."""
    connector = Connector(config["kv_connector"].removesuffix("Connector"))
    if connector is Connector.KV_PUSH:
        check_vllm_version()
    for backend in config["kv_connector_extra_config"]["backends"]:
        check_libraries(backend)
    pinning = check_access(arguments)
    layout = check_config([*arguments, *pinning])
    name, role = os.environ.get(contract.ENGINE_NAME_VARIABLE, ""), Role.of(config["kv_role"])
    identity = Identity(
        name, role, connector, "", 0, shape.tensor, layout=layout, pipeline_parallel_size=shape.pipeline
    )
    leave_termination_message(message := contract.PREFLIGHT_PASSED + msgspec.json.encode(identity).decode())
    print(message, flush=True)

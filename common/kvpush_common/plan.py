"""The pairing plan, which the operator publishes in a ConfigMap and the routers watch."""

from typing import Annotated, Any, Literal

import msgspec

CONFIG_MAP_KEY = "plan.json"

Weight = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Plan(msgspec.Struct, frozen=True):
    format: Literal[1] = 1
    # By engine name: the share of each prefill engine's requests that should go to each decode engine.
    weights: dict[str, dict[str, Weight]] = {}

    def to_config_map_data(self) -> dict[str, str]:
        return {CONFIG_MAP_KEY: msgspec.json.encode(self, order="sorted").decode()}


def config_map_name(instance: str) -> str:
    return f"{instance}-pairing"


def read_plan(config_map: dict[str, Any] | None) -> Plan | None:
    """None when the plan is missing, corrupt or in a format that this version does not know."""
    try:
        return msgspec.json.decode((config_map or {})["data"][CONFIG_MAP_KEY], type=Plan)
    except (KeyError, msgspec.DecodeError):
        return None

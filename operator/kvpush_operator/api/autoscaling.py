"""The parts of the spec that say how to follow the load, and the rules between them."""

from collections.abc import Iterator
from math import prod
from typing import Annotated, Any

from pydantic import Field

from kvpush_connector.contract import Connector, Role
from kvpush_operator.api.base import Int, Part
from kvpush_operator.api.rule import Rule

MOST_REPLICAS = 256  # in one role
SIZES = ("tensor", "pipeline", "data")


class Objectives(Part):
    time_to_first_token_milliseconds: Annotated[Int, Field(ge=1, le=3_600_000)] | None = None
    """The longest that a request should wait for its first token."""
    time_per_output_token_milliseconds: Annotated[Int, Field(ge=1, le=60_000)] | None = None
    """The longest that an answer's further tokens should take, on average."""


class RoleAutoscaling(Part):
    min_replicas: Annotated[Int, Field(ge=0, le=MOST_REPLICAS)] = 1
    """The fewest engines while the model is awake. 0 needs autoscaling.idleSecondsToZero, and then acts as 1."""
    max_replicas: Annotated[Int, Field(ge=1, le=MOST_REPLICAS)]
    """The most engines."""


class Autoscaling(Part):
    max_gpus: Annotated[Annotated[Int, Field(ge=1, le=1_000_000)] | None, Field(alias="maxGPUs")] = None
    """The autoscaler keeps both roles' engines within this many GPUs, and moves GPUs to the role that needs them."""
    idle_seconds_to_zero: Annotated[Int, Field(ge=1, le=604_800)] | None = None
    """After this long with no request, every engine stops. The next request starts them, and waits in the queue."""


def autoscaling_rules() -> Iterator[Rule]:
    for role in Role:
        yield from _role_rules(role)
    has_budget = "has(self.autoscaling) && has(self.autoscaling.maxGPUs)"
    yield Rule(
        "",
        "only the autoscaler keeps to this budget: set prefill.autoscaling, decode.autoscaling or both",
        f"!({has_budget}) || has(self.prefill.autoscaling) || has(self.decode.autoscaling)",
        lambda spec: "maxGPUs" not in spec["autoscaling"] or any("autoscaling" in spec[role] for role in Role),
        ".autoscaling.maxGPUs",
    )
    yield Rule(
        "",
        "the roles' fewest engines need more GPUs than this: raise it, or lower their minReplicas or replicas",
        f"!({has_budget}) || {' + '.join(map(_fewest_gpus_cel, Role))} <= self.autoscaling.maxGPUs",
        lambda spec: sum(_fewest_gpus(spec[role]) for role in Role) <= spec["autoscaling"].get("maxGPUs", 2**63),
        ".autoscaling.maxGPUs",
    )


def _role_rules(role: str) -> Iterator[Rule]:
    own = f"self.{role}.autoscaling"
    yield Rule(
        f"{role}.autoscaling",
        "minReplicas cannot be above maxReplicas",
        "self.minReplicas <= self.maxReplicas",
        lambda limits: limits["minReplicas"] <= limits["maxReplicas"],
        ".minReplicas",
    )
    yield Rule(
        "",
        "the roles go to zero only together: set autoscaling.idleSecondsToZero, or make this at least 1",
        f"!has({own}) || {own}.minReplicas > 0 || (has(self.autoscaling) && has(self.autoscaling.idleSecondsToZero))",
        lambda spec: (
            spec[role].get("autoscaling", {}).get("minReplicas") != 0 or "idleSecondsToZero" in spec["autoscaling"]
        ),
        f".{role}.autoscaling.minReplicas",
    )
    yield Rule(
        "",
        "only the KVPush connector reports the load that the autoscaler needs: use that, or an HPA",
        f"!has({own}) || self.kvTransfer.connector == '{Connector.KV_PUSH}'",
        lambda spec: "autoscaling" not in spec[role] or spec["kvTransfer"]["connector"] == Connector.KV_PUSH,
        f".{role}.autoscaling",
    )


def _fewest_gpus(role: Any) -> int:
    engines = max(1, role["autoscaling"]["minReplicas"]) if "autoscaling" in role else role.get("replicas", 1)
    return int(engines * prod(role["parallelism"][size] for size in SIZES))


def _fewest_gpus_cel(role: str) -> str:
    own = f"self.{role}"
    autoscaled = f"({own}.autoscaling.minReplicas > 0 ? {own}.autoscaling.minReplicas : 1)"
    engines = f"(has({own}.autoscaling) ? {autoscaled} : (has({own}.replicas) ? {own}.replicas : 1))"
    return " * ".join([engines, *(f"{own}.parallelism.{size}" for size in SIZES)])

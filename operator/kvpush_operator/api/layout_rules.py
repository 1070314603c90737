"""The rules about how engines spread over GPUs and nodes. They refuse a layout that could never start."""

from collections.abc import Iterator
from typing import Any

from kvpush_common.quantity import whole_number
from kvpush_connector.shape import Shape
from kvpush_operator.api.profiles import PROFILES, Backend
from kvpush_operator.api.rule import Rule

MOST_GPUS = 512  # in one engine
MOST_ENDPOINTS = 512  # in one role. The pairing plan must fit in a ConfigMap
RANKS = "(self.parallelism.tensor * self.parallelism.pipeline)"  # of one endpoint
NODE = "self.hardware.gpusPerNode"


def layout_rules() -> Iterator[Rule]:
    yield Rule(
        "decode.parallelism.pipeline",
        "vLLM cannot receive KV into a pipeline: use parallelism.tensor, which may span nodes, or parallelism.data",
        "self == 1",
        lambda stages: stages == 1,
    )
    for role in ("prefill", "decode"):
        yield from _shape_rules(role)
        yield _no_ray(role)
        yield Rule(
            f"{role}.kvOffload.cpu",
            "give an amount of memory, such as 64Gi: at least 1Mi, and less than 1Pi",
            "[quantity(string(self))].all(q, !q.isLessThan(quantity('1Mi')) && q.isLessThan(quantity('1Pi')))",
            lambda amount: 2**20 <= whole_number(amount) < 2**50,
        )
    yield _one_backend()


def _shape(role: Any) -> Shape:
    sizes = role["parallelism"]
    return Shape.on_nodes(sizes["tensor"], sizes["pipeline"], sizes["data"], role["hardware"]["gpusPerNode"])


def _shape_rules(role: str) -> Iterator[Rule]:
    def nodes_cel(things: str, on_each: str) -> str:
        return f"(({things} + {on_each} - 1) / {on_each})"

    data = "self.parallelism.data"
    yield Rule(
        role,
        "data must divide evenly among the nodes that the engine needs: on nodes of 8 GPUs, with tensor 1, use up to 8"
        " or a multiple of 8",
        f"{RANKS} > {NODE} || {data} % {nodes_cel(data, f'({NODE} / {RANKS})')} == 0",
        lambda part: _shape(part).endpoint_pods > 1 or _shape(part).is_even,
        ".parallelism.data",
    )
    yield Rule(
        role,
        "tensor times pipeline must divide evenly among its nodes: use a multiple of hardware.gpusPerNode",
        f"{RANKS} % {nodes_cel(RANKS, NODE)} == 0",
        lambda part: _shape(part).endpoint_pods == 1 or _shape(part).is_even,
        ".parallelism.tensor",
    )
    pod_ranks, tensor = f"({RANKS} / {nodes_cel(RANKS, NODE)})", "self.parallelism.tensor"
    yield Rule(
        role,
        "a stage would be cut between two nodes: change pipeline, or set hardware.gpusPerNode to the tensor size",
        f"{tensor} > {NODE} || {RANKS} % {nodes_cel(RANKS, NODE)} != 0 || {pod_ranks} % {tensor} == 0",
        _keeps_stages_whole,
        ".parallelism.pipeline",
    )
    yield Rule(
        role,
        f"an engine may have at most {MOST_GPUS} GPUs, which is tensor times pipeline times data",
        f"{RANKS} * {data} <= {MOST_GPUS}",
        lambda part: _shape(part).endpoint_ranks * _shape(part).data <= MOST_GPUS,
        ".parallelism",
    )
    yield Rule(
        role,
        f"a role may have at most {MOST_ENDPOINTS} endpoints, which is replicas times parallelism.data",
        f"!has(self.replicas) || self.replicas * {data} <= {MOST_ENDPOINTS}",
        lambda part: part.get("replicas", 1) * part["parallelism"]["data"] <= MOST_ENDPOINTS,
        ".replicas",
    )


def _keeps_stages_whole(role: Any) -> bool:
    shape = _shape(role)
    return shape.tensor > role["hardware"]["gpusPerNode"] or not shape.is_even or shape.pod_ranks % shape.tensor == 0


def _no_ray(role: str) -> Rule:
    def names_ray(spec: Any) -> bool:
        args = (*spec["engine"].get("args", ()), *spec[role].get("args", ()))
        return any(arg == "ray" or arg.endswith("backend=ray") for arg in args)

    is_lone = f"self.parallelism.data == 1 && {RANKS} <= {NODE}".replace("self", f"self.{role}")
    is_ray = "a == 'ray' || a.endsWith('backend=ray')"
    uses = (f"(has(self.{part}.args) && self.{part}.args.exists(a, {is_ray}))" for part in ("engine", role))
    return Rule(
        "",
        "kvpush starts the ranks of such an engine itself: remove the flag that chooses Ray",
        f"({is_lone}) || !({' || '.join(uses)})",
        lambda spec: not _shape(spec[role]).is_group or not names_ray(spec),
        f".{role}.parallelism",
    )


def _one_backend() -> Rule:
    on_ucx = [str(name) for name, profile in PROFILES.items() if profile.backend is Backend.UCX]

    def is_on_ucx_cel(role: str) -> str:
        return f"(self.{role}.hardware.?profile.orValue(self.hardware.profile) in {on_ucx})"

    def is_on_ucx(spec: Any, role: str) -> bool:
        return spec[role]["hardware"].get("profile", spec["hardware"]["profile"]) in on_ucx

    return Rule(
        "",
        "prefill's and decode's hardware.profile have different backends, and KV needs one: set kvTransfer.backend",
        f"has(self.kvTransfer.backend) || {is_on_ucx_cel('prefill')} == {is_on_ucx_cel('decode')}",
        lambda spec: "backend" in spec["kvTransfer"] or is_on_ucx(spec, "prefill") == is_on_ucx(spec, "decode"),
        ".kvTransfer.backend",
    )

"""Lists the kinds of engine that a role could have: one for each tensor size that fits its GPUs' memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvpush_capacity.errors import CapacityError
from kvpush_capacity.hardware import BLOCK_TOKENS, Hardware
from kvpush_capacity.sizing.estimated import GPUS, Flags, estimate
from kvpush_capacity.sizing.measured import Figure, measure, rescale
from kvpush_capacity.sizing.model_shape import ModelShape
from kvpush_connector.contract import Identity, Role
from kvpush_operator.api.profiles import GPU_RESOURCE
from kvpush_operator.api.spec import Spec

TENSOR_SIZES = 1, 2, 4, 8  # within a node


@dataclass(frozen=True)
class Kind:
    tensor: int
    gpus: int
    endpoints: int  # each is simulated as an engine of its own
    hardware: Hardware  # of one endpoint
    measured: frozenset[Figure] = frozenset()
    is_rescaled: bool = False  # its estimates are corrected by what was measured at another tensor size


def flags_of(spec: Spec, role: Role) -> Flags:
    return Flags.of([*spec.engine.args, *spec.role(role).args])


def kinds_for(
    role: Role, spec: Spec, shape: ModelShape | None, running: Mapping[Role, Sequence[Identity]]
) -> list[Kind]:
    """Only a plain tensor group can be estimated. Any other engine keeps its sizes, and must be running."""
    own, gpu = spec.role(role), GPUS.get(spec.profile_name_of(role))
    is_plain = own.parallelism.pipeline == own.parallelism.data == 1
    tensors = {own.parallelism.tensor}
    if GPU_RESOURCE not in own.resources.limits and not own.resources.requests:  # which would be for the present size
        tensors |= {each for each in TENSOR_SIZES if each <= own.hardware.gpus_per_node}
    estimates = {
        tensor: estimate(shape, gpu, tensor, flags_of(spec, role))
        for tensor in sorted(tensors)
        if shape and gpu and is_plain and shape.heads % tensor == 0
    }
    alike = [each for other in Role if _size(spec, other) == _size(spec, role) for each in running.get(other, ())]
    present = estimates.get(own.parallelism.tensor)
    found = measure(running.get(role) or alike, alike, present) if alike else None
    if found and present:
        estimates = {tensor: rescale(each, found[0], present) for tensor, each in estimates.items()}
    kinds = {
        tensor: Kind(tensor, tensor, 1, each, is_rescaled=bool(found))
        for tensor, each in estimates.items()
        if each.cache_tokens >= each.most_tokens + BLOCK_TOKENS
    }
    if found:
        sizes = own.parallelism
        kinds[sizes.tensor] = Kind(sizes.tensor, own.gpus, sizes.data, found[0], frozenset(found[1]))
    if not kinds and not own.replicas and role is Role.PREFILL and running.get(Role.DECODE):
        borrowed = kinds_for(Role.DECODE, spec, shape, running)
        kinds = {each.tensor: each for each in borrowed if each.endpoints == 1 and each.gpus <= each.tensor}
    if not kinds:
        raise CapacityError(_why_none(role, is_plain, shape, bool(gpu), estimates))
    return list(kinds.values())


def can_pair(prefill: Kind, decode: Kind, shape: ModelShape | None) -> bool:
    """Sizes that are running are taken to pair. See `pair_rules` for the others."""
    if max(prefill.tensor, decode.tensor) % min(prefill.tensor, decode.tensor):
        return False
    if shape is None or prefill.tensor == decode.tensor:
        return True
    if shape.attention_layers < shape.layers:  # the rules for windows and states need more than the shape shows
        return bool(prefill.measured and decode.measured)
    return decode.tensor <= max(prefill.tensor, shape.kv_heads or decode.tensor)


def _size(spec: Spec, role: Role) -> object:
    return spec.profile_name_of(role), spec.role(role).parallelism


def _why_none(
    role: Role, is_plain: bool, shape: ModelShape | None, has_gpu: bool, estimates: Mapping[int, Hardware]
) -> str:
    deploy = (
        "Deploy it with KVPush, run `kvpush bench` on it so that its engines time their steps, and then size it by name"
    )
    if not is_plain:
        return f"{role}'s pipeline or data parallelism cannot be estimated. {deploy}"
    if not has_gpu:
        return f"{role}'s hardware profile names no GPU, so its speed cannot be estimated. {deploy}"
    if not (shape and estimates):
        return f"{role} has no measured step times. Give the model's hub name or its folder as --model"
    tensor, largest = max(estimates.items())
    if largest.cache_tokens:
        return (
            f"even with {tensor} GPUs, {role}'s cache holds {largest.cache_tokens:,} tokens, and the model's context is"
            f" {largest.most_tokens:,}. Lower --max-model-len in engine.args, and give the resource with -f"
        )
    return f"the model's {shape.weight_bytes / 1e9:,.0f} GB do not fit {tensor} such GPUs. {deploy}"

"""Everything that one resource becomes."""

from kvpush_common import kinds, labels, plan
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import engines, meta, router


def build_children(inference: Inference, replicas: dict[Role, int], image: str, connector_image: str) -> list[Manifest]:
    """In the order to apply them. The engines' connector may come from an older image than the router does."""
    return [
        *(engines.build_stateful_set(inference, role, replicas[role], connector_image) for role in Role),
        *(engines.build_engine_service(inference, role) for role in Role),
        *router.build_router_access(inference),
        router.build_router_service(inference),
        router.build_router_deployment(inference, image),
    ]


def build_plan_config_map(inference: Inference, pairing_plan: plan.Plan) -> Manifest:
    name, own_labels = plan.config_map_name(inference.name), {labels.INSTANCE: inference.name}
    return meta.child(kinds.CONFIG_MAP, inference, name, own_labels, data=pairing_plan.to_config_map_data())

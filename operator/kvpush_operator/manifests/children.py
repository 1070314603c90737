"""Builds all the Kubernetes objects that one resource becomes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from kvpush_common import kinds, labels, plan
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_connector.internal_key import InternalKey
from kvpush_connector.shape import Shape
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import engines, meta, router
from kvpush_operator.manifests.budgets import build_budgets
from kvpush_operator.manifests.groups import build_peers_service
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.network_policy import build_network_policy
from kvpush_operator.views.workloads import NO_PINS, Pins


def build_children(
    inference: Inference,
    installation: Installation,
    replicas: Mapping[Role, int] | None = None,
    *,
    must_stay: Mapping[str, int] | None = None,
    cut_off_roles: Collection[str] = (),
    template_versions: Mapping[Role, int] | None = None,
    connector_images: Mapping[Role, str | None] | None = None,
    running_shapes: Collection[tuple[Role, Shape]] = (),
    lifts_gates: bool = False,
    is_asleep: bool = False,
    internal_key: InternalKey | None = None,
    pins: Pins = NO_PINS,
    marks: Mapping[Role, Mapping[str, str]] | None = None,
) -> list[Manifest]:
    """Returns the children, in the order to apply them.

    The arguments from `replicas` on describe what is running, and a new resource needs none of them. `must_stay` gives
    the pods that a drain must leave, by a budget's name. The Services of `cut_off_roles` list their pods whether they
    are ready or not. `running_shapes` has those of older revisions, which must stay reachable. `lifts_gates` says that
    an operator will place the pods of each engine together. `is_asleep` tells the routers to hold requests until there
    are engines. `internal_key` is one that an operator has put in its Secret. `marks` are more labels for each
    role's Service.
    """
    spec = inference.spec
    replicas = replicas or {role: spec.desired(role) for role in Role}
    versions = dict.fromkeys(Role, engines.TEMPLATE_VERSION) | dict(template_versions or {})
    shapes = [*running_shapes, *((role, spec.role(role).shape) for role in Role)]
    ports = {role: max(shape.pod_endpoints for of, shape in shapes if of is role) for role in Role}

    def stateful_set(role: Role) -> Manifest:
        own = replace(installation, image=(connector_images or {}).get(role) or installation.image)
        has_key = internal_key is not None
        return engines.build_stateful_set(
            inference, role, replicas[role], own, versions[role], lifts_gates, has_key, pins
        )

    sets = [stateful_set(role) for role in Role]
    services = [
        engines.build_engine_service(inference, r, ports[r], r in cut_off_roles, is_asleep, (marks or {}).get(r, {}))
        for r in Role
    ]
    return [
        *([build_network_policy(inference, installation, max(ports.values()))] if spec.network_policy.enabled else []),
        *([build_peers_service(inference)] if any(shape.pods > 1 for _, shape in shapes) else []),
        *([*services, *sets] if is_asleep else [*sets, *services]),  # routers hear of it before the engines stop
        *router.build_router_access(inference),
        router.build_router_service(inference, labels.ROUTER_ROLE in cut_off_roles),
        router.build_router_deployment(inference, installation, internal_key),
        *build_budgets(inference, must_stay or {}, cut_off_roles),
    ]


def build_plan_config_map(inference: Inference, pairing_plan: plan.Plan) -> Manifest:
    name, own_labels = plan.config_map_name(inference.name), {labels.INSTANCE: inference.name}
    return meta.child(kinds.CONFIG_MAP, inference, name, own_labels, data=pairing_plan.to_config_map_data())

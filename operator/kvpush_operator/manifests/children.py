"""Builds all the Kubernetes objects that one resource becomes."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from kvpush_common import kinds, labels, plan
from kvpush_common.kinds import Manifest
from kvpush_connector.contract import Role
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import engines, meta, router
from kvpush_operator.manifests.budgets import build_budgets
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.network_policy import build_network_policy


def build_children(
    inference: Inference,
    installation: Installation,
    replicas: Mapping[Role, int] | None = None,
    connector_image: str | None = None,
    stuck_roles: Collection[str] = (),
    *,
    must_stay: Mapping[str, int] | None = None,
    cut_off_roles: Collection[str] = (),
    template_versions: Mapping[Role, int] | None = None,
) -> list[Manifest]:
    """Returns the children, in the order to apply them.

    The arguments from `replicas` on describe what is running, and a new resource needs none of them. A drain may evict
    all but one pod of each of `stuck_roles`, and `must_stay` gives such a number for any budget. The Services of
    `cut_off_roles` list their pods whether they are ready or not.
    """
    spec = inference.spec
    replicas = replicas or {role: spec.desired(role) for role in Role}
    for_engines = replace(installation, image=connector_image or installation.image)
    versions = dict.fromkeys(Role, engines.TEMPLATE_VERSION) | dict(template_versions or {})
    return [
        *([build_network_policy(inference, installation)] if spec.network_policy.enabled else []),
        *(engines.build_stateful_set(inference, role, replicas[role], for_engines, versions[role]) for role in Role),
        *(engines.build_engine_service(inference, role, role in cut_off_roles) for role in Role),
        *router.build_router_access(inference),
        router.build_router_service(inference, labels.ROUTER_ROLE in cut_off_roles),
        router.build_router_deployment(inference, installation),
        *build_budgets(inference, dict.fromkeys(stuck_roles, 1) | dict(must_stay or {}), cut_off_roles),
    ]


def build_plan_config_map(inference: Inference, pairing_plan: plan.Plan) -> Manifest:
    name, own_labels = plan.config_map_name(inference.name), {labels.INSTANCE: inference.name}
    return meta.child(kinds.CONFIG_MAP, inference, name, own_labels, data=pairing_plan.to_config_map_data())

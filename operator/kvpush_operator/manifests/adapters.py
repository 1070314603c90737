"""Writes `model.adapters` as an engine's pod is told of them."""

import msgspec

from kvpush_connector.adapter_report import WantedAdapter
from kvpush_connector.contract import Role
from kvpush_operator.api.rules import ENGINE_CONTAINER
from kvpush_operator.api.spec import Adapter, Spec
from kvpush_operator.manifests.weights import CACHE_PATH, MODEL_PATH
from kvpush_operator.revisions import digest


def origin_of(adapter: Adapter) -> str:
    return digest(adapter.uri, adapter.revision)


def adapters_annotation(spec: Spec, role: Role, commits: dict[str, str] | None = None) -> str | None:
    """`commits` has those that engines have resolved, by origin. One on a claim that is not mounted is left out."""
    wanted = [
        WantedAdapter(each.name, origin := origin_of(each), source, (commits or {}).get(origin) or each.revision)
        for each in spec.model.adapters
        if (source := source_of(spec, role, each))
    ]
    return msgspec.json.encode(wanted).decode() if wanted else None


def source_of(spec: Spec, role: Role, adapter: Adapter) -> str | None:
    """Returns None if it is on a claim that the role's pods do not mount. Mounting one would restart them."""
    scheme, _, location = adapter.uri.rstrip("/").partition("://")
    if scheme != "pvc":
        return location if scheme == "hf" else adapter.uri
    claim, _, path = location.partition("/")
    return f"{folder}/{path}" if (folder := _mounted_claims(spec, role).get(claim)) else None


def _mounted_claims(spec: Spec, role: Role) -> dict[str | None, str]:
    """Returns the folder of each claim that is mounted whole."""
    pods = [part.pod_template.spec.explicit() for part in (spec.engine, spec.role(role))]
    claims, folders = dict[str, str](), dict[str | None, str]()
    for volume in (each for pod in pods for each in pod.get("volumes", ())):
        match volume:
            case {"name": str(name), "persistentVolumeClaim": {"claimName": str(claim)}}:
                claims[name] = claim
    own = (each for pod in pods for each in pod.get("containers", ()) if each["name"] == ENGINE_CONTAINER)
    for mount in (each for container in own for each in container.get("volumeMounts", ())):
        if not mount.keys() & {"subPath", "subPathExpr"}:
            folders[claims.get(str(mount.get("name")))] = mount["mountPath"]
    model = spec.model
    models_claim = model.location.partition("/")[0] if model.scheme == "pvc" else None
    return folders | {model.cache_claim_name: CACHE_PATH, models_claim: MODEL_PATH}

"""How a pod gets its resource's internal key. It mounts only that one entry of the namespace's Secret."""

from kvpush_common.kinds import Manifest
from kvpush_connector.internal_key import KEY_FILE_VARIABLE
from kvpush_operator.api.resource import Inference
from kvpush_operator.manifests import pods

SECRET_NAME = "kvpush-internal-keys"  # the chart's RBAC names it
VOLUME, FOLDER, FILE = "kvpush-internal-key", "/kvpush/internal-key", "key"


def add_internal_key(pod: Manifest, inference: Inference) -> None:
    """Takes the spec of a pod with one container, before a user's template is merged into it."""
    secret = {"secretName": SECRET_NAME, "items": [{"key": inference.name, "path": FILE}]}
    (container,) = pod["containers"]
    pod.setdefault("volumes", []).append({"name": VOLUME, "secret": secret})
    container.setdefault("volumeMounts", []).append({"name": VOLUME, "mountPath": FOLDER, "readOnly": True})
    container["env"].append(pods.env_value(KEY_FILE_VARIABLE, f"{FOLDER}/{FILE}"))

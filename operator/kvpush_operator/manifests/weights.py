"""Builds the arguments, variables and volumes by which an engine gets its model's weights."""

from dataclasses import dataclass, field

from kvpush_common.kinds import Manifest
from kvpush_connector.contract import CACHE_VARIABLE
from kvpush_operator.api.spec import Model
from kvpush_operator.manifests.pods import env_secret, env_value

MODEL_PATH = "/kvpush/model"
CACHE_PATH = "/kvpush/cache"


@dataclass
class Weights:
    args: list[str]  # starting with the model itself
    env: list[Manifest] = field(default_factory=list)
    volumes: list[Manifest] = field(default_factory=list)
    mounts: list[Manifest] = field(default_factory=list)

    def mount_claim(self, volume: str, claim: str, path: str, **options: bool) -> None:
        self.volumes.append({"name": volume, "persistentVolumeClaim": {"claimName": claim, **options}})
        self.mounts.append({"name": volume, "mountPath": path, **options})


def build_weights(model: Model, keeps_caches: bool) -> Weights:
    """With `keeps_caches`, downloads and compiled kernels outlive the container, and on a claim the pod too."""
    if model.scheme == "hf":
        weights = Weights([model.location, *(["--revision", model.revision] if model.revision else [])])
    elif model.scheme == "s3":
        weights = Weights([model.uri, "--load-format", "runai_streamer"])
    else:
        claim, _, path = model.location.partition("/")
        weights = Weights([f"{MODEL_PATH}/{path}".rstrip("/")])
        weights.mount_claim("kvpush-model", claim, MODEL_PATH, readOnly=True)
    if model.token_secret_ref:
        weights.env.append(env_secret("HF_TOKEN", model.token_secret_ref))
    if model.cache_claim_name:
        weights.env.append(env_value("HF_HOME", CACHE_PATH))
        weights.mount_claim("kvpush-cache", model.cache_claim_name, CACHE_PATH)
    if keeps_caches:
        weights.env.append(env_value(CACHE_VARIABLE, CACHE_PATH))  # see kvpush_connector.caches
        if model.cache_claim_name:
            weights.env.append(env_value("VLLM_CACHE_ROOT", f"{CACHE_PATH}/vllm"))
        else:
            weights.volumes.append({"name": "kvpush-cache", "emptyDir": {}})
            weights.mounts.append({"name": "kvpush-cache", "mountPath": CACHE_PATH})
    return weights

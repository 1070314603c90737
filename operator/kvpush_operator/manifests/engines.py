"""The StatefulSet of one role at one revision, and the headless Service of a role."""

import json

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector import contract
from kvpush_connector.contract import Role
from kvpush_connector.payload import LAUNCH_SCRIPT
from kvpush_operator.api.profiles import BACKEND_ENVIRONMENT, EFA_RESOURCE, Backend
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rules import ENGINE_CONTAINER, INSTALLER_CONTAINER
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests import meta, pods
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.merge import merge_list, merge_templates
from kvpush_operator.manifests.placement import build_resources, build_scheduling
from kvpush_operator.manifests.weights import Weights, build_weights
from kvpush_operator.revisions import pairing_key, revision

SIDE_CHANNEL_PORT = 5600
CONNECTOR_PATH = "/kvpush/connector"
POD_INFO_PATH = "/kvpush/pod"
MODEL_LOAD_SECONDS = 2 * 3600
# A StatefulSet keeps the version that it was made with, so that an upgrade changes no running revision's pods.
# Version 2 spreads engines over nodes.
TEMPLATE_VERSION = 2


def build_engine_service(inference: Inference, role: Role, lists_unready: bool = False) -> Manifest:
    selector = meta.selector(inference, role)
    port = {"name": labels.HTTP_PORT_NAME, "port": labels.HTTP_PORT, "targetPort": labels.HTTP_PORT_NAME}
    spec = {
        "clusterIP": "None",
        "selector": selector,
        "ports": [port],
        "publishNotReadyAddresses": lists_unready or None,
    }
    own_labels = selector | ({labels.SUSPENDED: "true"} if inference.spec.suspend else {})
    return meta.child(
        kinds.SERVICE, inference, meta.child_name(inference, role), own_labels, spec=pods.without_empty(spec)
    )


def build_stateful_set(
    inference: Inference, role: Role, replicas: int, installation: Installation, version: int = TEMPLATE_VERSION
) -> Manifest:
    spec = inference.spec
    selector = meta.selector(inference, role) | {labels.REVISION: revision(spec, role)}
    own_labels = selector | {labels.PAIRING_KEY: pairing_key(spec)}
    annotations = {
        "kubectl.kubernetes.io/default-container": ENGINE_CONTAINER,
        labels.RANKS_ANNOTATION: str(spec.role(role).parallelism.tensor),
    }
    metadata = {"labels": own_labels, "annotations": annotations}
    ours = {"metadata": metadata, "spec": _pod(inference, role, installation, version)}
    stateful_set = meta.child(
        kinds.STATEFUL_SET,
        inference,
        meta.child_name(inference, role, selector[labels.REVISION]),
        own_labels,
        spec={
            "replicas": replicas,
            "serviceName": meta.child_name(inference, role),
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},  # an edit makes a new StatefulSet; nothing else may restart pods
            "selector": {"matchLabels": selector},
            "template": merge_templates(ours, spec.engine.pod_template, spec.role(role).pod_template),
        },
    )
    stateful_set["metadata"]["annotations"] = {
        labels.IMAGE_ANNOTATION: installation.image,
        labels.TEMPLATE_VERSION_ANNOTATION: str(version),
    }
    return stateful_set


def _pod(inference: Inference, role: Role, installation: Installation, version: int) -> Manifest:
    spec, weights = inference.spec, build_weights(inference.spec.model)
    topology = {"path": "topology", "fieldRef": {"fieldPath": f"metadata.annotations['{labels.TOPOLOGY_ANNOTATION}']"}}
    shared_memory = f"{spec.profile.shared_memory_gib * spec.role(role).parallelism.tensor}Gi"
    return pods.without_empty(
        {
            **build_scheduling(inference, role, pairing_key(spec), spreads=version >= 2),
            "serviceAccountName": spec.engine.service_account_name,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
            "imagePullSecrets": installation.pull_secrets_for(spec),
            "terminationGracePeriodSeconds": pods.grace_period(spec.role(role).drain_timeout_seconds),
            "initContainers": [_connector_installer(installation.image)],
            "containers": [_engine(spec, role, weights)],
            "volumes": [
                {"name": "kvpush-connector", "emptyDir": {}},
                {"name": "kvpush-pod", "downwardAPI": {"items": [topology]}},
                {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}},
                *weights.volumes,
            ],
        }
    )


def _connector_installer(image: str) -> Manifest:
    return {
        "name": INSTALLER_CONTAINER,
        "image": image,
        "command": ["kvpush", "install-connector", CONNECTOR_PATH],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "128Mi"}},
        "securityContext": pods.RESTRICTED,
        "volumeMounts": [{"name": "kvpush-connector", "mountPath": CONNECTOR_PATH}],
    }


def _engine(spec: Spec, role: Role, weights: Weights) -> Manifest:
    security: Manifest = {"allowPrivilegeEscalation": False}
    if spec.profile.has_gpus:
        security["capabilities"] = {"add": ["IPC_LOCK"]}  # RDMA pins the memory that it registers
    return pods.without_empty(
        {
            "name": ENGINE_CONTAINER,
            "image": spec.engine.image,
            # Always explicit: some images start vLLM from a shell script that does not pass SIGTERM on.
            "command": ["python3", f"{CONNECTOR_PATH}/{LAUNCH_SCRIPT}"],
            "args": _arguments(spec, role, weights),
            "env": _environment(spec, role, weights),
            "ports": [pods.HTTP_CONTAINER_PORT, {"name": "side-channel", "containerPort": SIDE_CHANNEL_PORT}],
            "resources": build_resources(spec.profile, spec.role(role)),
            "securityContext": security,
            "startupProbe": pods.http_probe("/health", period=2, failures=MODEL_LOAD_SECONDS // 2),
            "readinessProbe": pods.http_probe("/health", period=2, failures=3),
            "livenessProbe": pods.http_probe("/health", period=10, failures=6, timeout=10),
            "lifecycle": pods.PRE_STOP,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [
                {"name": "kvpush-connector", "mountPath": CONNECTOR_PATH, "readOnly": True},
                {"name": "kvpush-pod", "mountPath": POD_INFO_PATH, "readOnly": True},
                {"name": "shm", "mountPath": "/dev/shm"},
                *weights.mounts,
            ],
        }
    )


def _arguments(spec: Spec, role: Role, weights: Weights) -> list[str]:
    transfer, own = spec.kv_transfer, spec.role(role)
    extra = transfer.extra_config.explicit()
    if not transfer.push_while_prefilling:
        extra[contract.CHUNKED_PUSH_SETTING] = False
    config = contract.kv_transfer_config(transfer.connector, role, spec.backend, extra)
    return [
        *weights.args,
        *("--served-model-name", *spec.model.names),
        *("--port", str(labels.HTTP_PORT)),
        *("--tensor-parallel-size", str(own.parallelism.tensor)),
        *("--kv-transfer-config", json.dumps(config, sort_keys=True)),
        *("--shutdown-timeout", str(own.drain_timeout_seconds)),
        *spec.engine.args,
        *own.args,
    ]


def _environment(spec: Spec, role: Role, weights: Weights) -> list[Manifest]:
    limits = build_resources(spec.profile, spec.role(role)).get("limits", {})
    efas = limits.get(EFA_RESOURCE) if spec.backend is Backend.LIBFABRIC else None
    ours = [
        pods.env_field("VLLM_NIXL_SIDE_CHANNEL_HOST", "status.podIP"),
        pods.env_value("VLLM_NIXL_SIDE_CHANNEL_PORT", str(SIDE_CHANNEL_PORT)),
        pods.env_field(contract.ENGINE_NAME_VARIABLE, "metadata.name"),
        pods.env_field(contract.POD_UID_VARIABLE, "metadata.uid"),
        pods.env_value(contract.PAIRING_KEY_VARIABLE, pairing_key(spec)),
        pods.env_value(contract.TOPOLOGY_FILE_VARIABLE, f"{POD_INFO_PATH}/topology"),
        *(pods.env_value(name, value) for name, value in BACKEND_ENVIRONMENT[spec.backend].items()),
        *([pods.env_value(contract.EFAS_VARIABLE, str(efas))] if efas else []),
        *weights.env,
    ]
    return merge_list("env", ours, [variable.explicit() for variable in (*spec.engine.env, *spec.role(role).env)])

"""The StatefulSet of one role at one revision, and the headless Service of a role."""

import json
from collections.abc import Mapping

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_connector import contract
from kvpush_connector.contract import Role
from kvpush_connector.payload import LAUNCH_SCRIPT
from kvpush_operator.api.profiles import BACKEND_ENVIRONMENT, EFA_RESOURCE, Backend
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rules import ENGINE_CONTAINER, INSTALLER_CONTAINER
from kvpush_operator.api.spec import Spec
from kvpush_operator.manifests import groups, meta, pods
from kvpush_operator.manifests.adapters import adapters_annotation
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.internal_key import add_internal_key
from kvpush_operator.manifests.merge import merge_list, merge_templates
from kvpush_operator.manifests.placement import build_resources, build_scheduling, offload_gib
from kvpush_operator.manifests.weights import Weights, build_weights
from kvpush_operator.revisions import pairing_key, revision
from kvpush_operator.views.workloads import NO_PINS, Pins

CONNECTOR_PATH = "/kvpush/connector"
POD_INFO_PATH = "/kvpush/pod"
ADAPTERS_PATH = "/kvpush/adapters"
MODEL_LOAD_SECONDS = 2 * 3600
# A StatefulSet keeps the version that it was made with, so that an upgrade changes no running revision's pods.
# Version 2 spreads engines over nodes, 3 keeps their caches on a volume, and 4 adds the internal key, the pins and the
# file server.
# A new one takes the version of those that it must pair with: an engine with the key cannot pair with one without.
TEMPLATE_VERSION = 4


def build_engine_service(
    inference: Inference, role: Role, pod_endpoints: int, lists_unready: bool, is_asleep: bool, marks: Mapping[str, str]
) -> Manifest:
    """`marks` are labels that tell the routers how far to trust each revision."""
    selector = meta.selector(inference, role)
    # By name, so that each pod is listed with only the ports that it has.
    ports = [
        {"name": name, "port": port, "targetPort": name} for name, port in labels.http_ports(pod_endpoints).items()
    ]
    spec = {
        "clusterIP": "None",
        "selector": selector,
        "ports": ports,
        "publishNotReadyAddresses": lists_unready or None,
    }
    states = {
        labels.SUSPENDED: inference.spec.suspend,
        labels.ASLEEP: is_asleep,
        labels.ONE_ROLE: inference.spec.has_one_role,
    }
    own_labels = selector | {label: "true" for label, holds in states.items() if holds} | dict(marks)
    return meta.child(
        kinds.SERVICE, inference, meta.child_name(inference, role), own_labels, spec=pods.without_empty(spec)
    )


def build_stateful_set(
    inference: Inference,
    role: Role,
    replicas: int,
    installation: Installation,
    version: int = TEMPLATE_VERSION,
    is_gated: bool = False,
    has_internal_key: bool = False,
    pins: Pins = NO_PINS,
) -> Manifest:
    """`replicas` counts engines. With `is_gated`, the pods of an engine that has several wait for the operator."""
    spec, own = inference.spec, inference.spec.role(role)
    spans_pods, shape = own.shape.pods > 1, {labels.SHAPE_ANNOTATION: own.shape.to_json()} if own.is_wide else {}
    followed = pins if version >= 4 else NO_PINS
    selector = meta.selector(inference, role) | {labels.REVISION: revision(spec, role)}
    own_labels = selector | {labels.PAIRING_KEY: pairing_key(spec)}
    annotations = {
        "kubectl.kubernetes.io/default-container": ENGINE_CONTAINER,
        labels.RANKS_ANNOTATION: str(own.parallelism.tensor),
        **pods.without_empty({labels.COMMIT_ANNOTATION: followed.commit}),
        **shape,
    }
    metadata = {"labels": own_labels | ({labels.SPANS_PODS: "true"} if spans_pods else {}), "annotations": annotations}
    gates = {"schedulingGates": [{"name": labels.GATE}]} if spans_pods and is_gated else {}
    ours: Manifest = {"metadata": metadata, "spec": _pod(inference, role, installation, version, followed.zone) | gates}
    if version >= 4:  # the kubelet reads the annotation whenever it starts the container
        commit = pods.env_field(contract.COMMIT_VARIABLE, f"metadata.annotations['{labels.COMMIT_ANNOTATION}']")
        ours["spec"]["containers"][0]["env"].append(commit)
        _add_file_server(ours["spec"], inference)
    if has_internal_key and version >= 4:
        add_internal_key(ours["spec"], inference)
    stateful_set = meta.child(
        kinds.STATEFUL_SET,
        inference,
        meta.child_name(inference, role, selector[labels.REVISION]),
        own_labels,
        spec={
            "replicas": replicas * own.shape.pods,
            "serviceName": groups.peers_service_name(inference) if spans_pods else meta.child_name(inference, role),
            "podManagementPolicy": "Parallel",
            "updateStrategy": {"type": "OnDelete"},  # an edit makes a new StatefulSet; nothing else may restart pods
            "selector": {"matchLabels": selector},
            "template": merge_templates(ours, spec.engine.pod_template, own.pod_template),
        },
    )
    if version >= 4 and (adapters := adapters_annotation(spec, role)):
        stateful_set["spec"]["template"]["metadata"]["annotations"][labels.ADAPTERS_ANNOTATION] = adapters
    stateful_set["metadata"]["annotations"] = {
        labels.IMAGE_ANNOTATION: installation.image,
        labels.TEMPLATE_VERSION_ANNOTATION: str(version),
        **pods.without_empty({labels.ZONE_ANNOTATION: pins.zone, labels.COMMIT_ANNOTATION: pins.commit}),
        **shape,
    }
    return stateful_set


def _add_file_server(pod: Manifest, inference: Inference) -> None:
    """See `kvpush_connector.files`. The roles' Services resolve to the pods that are ready, of every revision."""
    (container,) = pod["containers"]
    variables = {
        contract.PEERS_VARIABLE: ",".join(meta.child_name(inference, role) for role in Role),
        contract.ADAPTERS_FILE_VARIABLE: f"{POD_INFO_PATH}/adapters",
        contract.ADAPTERS_FOLDER_VARIABLE: ADAPTERS_PATH,
    }
    container["env"] += [pods.env_value(name, value) for name, value in variables.items()]
    container["ports"].append({"name": labels.FILES_PORT_NAME, "containerPort": contract.FILES_PORT})
    container["volumeMounts"].append({"name": "kvpush-adapters", "mountPath": ADAPTERS_PATH})
    pod["volumes"].append({"name": "kvpush-adapters", "emptyDir": {}})
    (about_pod,) = (each["downwardAPI"] for each in pod["volumes"] if "downwardAPI" in each)
    about_pod["items"].append(_annotation_file("adapters", labels.ADAPTERS_ANNOTATION))


def _annotation_file(name: str, annotation: str) -> Manifest:
    return {"path": name, "fieldRef": {"fieldPath": f"metadata.annotations['{annotation}']"}}


def _pod(inference: Inference, role: Role, installation: Installation, version: int, zone: str | None) -> Manifest:
    spec, weights = inference.spec, build_weights(inference.spec.model, keeps_caches=version >= 3)
    topology = _annotation_file("topology", labels.TOPOLOGY_ANNOTATION)
    own = spec.role(role)  # vLLM keeps its offload tier in /dev/shm
    shared_memory = f"{spec.profile_of(role).shared_memory_gib * own.shape.pod_ranks + offload_gib(own)}Gi"
    return pods.without_empty(
        {
            **build_scheduling(inference, role, pairing_key(spec), version, zone),
            "serviceAccountName": spec.engine.service_account_name,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
            "imagePullSecrets": installation.pull_secrets_for(spec),
            "terminationGracePeriodSeconds": pods.grace_period(spec.role(role).drain_timeout_seconds),
            "initContainers": [_connector_installer(installation.image)],
            "containers": [_engine(inference, role, weights)],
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


def _engine(inference: Inference, role: Role, weights: Weights) -> Manifest:
    spec, shape = inference.spec, inference.spec.role(role).shape
    side_channel = {"name": "side-channel", "containerPort": contract.SIDE_CHANNEL_PORT}
    security: Manifest = {"allowPrivilegeEscalation": False}
    if spec.profile_of(role).has_gpus:
        security["capabilities"] = {"add": ["IPC_LOCK"]}  # RDMA pins the memory that it registers
    return pods.without_empty(
        {
            "name": ENGINE_CONTAINER,
            "image": spec.engine.image,
            # Always explicit: some images start vLLM from a shell script that does not pass SIGTERM on.
            "command": ["python3", f"{CONNECTOR_PATH}/{LAUNCH_SCRIPT}"],
            "args": _arguments(spec, role, weights),
            "env": _environment(inference, role, weights),
            "ports": [pods.HTTP_CONTAINER_PORT, side_channel, *groups.group_ports(shape)],
            "resources": build_resources(spec.profile_of(role), spec.role(role)),
            "securityContext": security,
            **groups.engine_probes(shape, MODEL_LOAD_SECONDS),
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
    offload_bytes = own.offload_bytes * own.shape.endpoint_pods // own.shape.pod_endpoints  # vLLM takes an endpoint's
    config = contract.kv_transfer_config(transfer.connector, role, spec.backend, extra, offload_bytes)
    return [
        *weights.args,
        *("--served-model-name", *spec.model.names),
        *("--port", str(labels.HTTP_PORT)),
        *groups.parallelism_flags(own.parallelism),
        *(contract.CONFIG_FLAG, json.dumps(config, sort_keys=True)),
        *("--shutdown-timeout", str(own.drain_timeout_seconds)),
        *spec.engine.args,
        *own.args,
    ]


def _environment(inference: Inference, role: Role, weights: Weights) -> list[Manifest]:
    spec = inference.spec
    limits = build_resources(spec.profile_of(role), spec.role(role)).get("limits", {})
    efas = limits.get(EFA_RESOURCE) if spec.backend is Backend.LIBFABRIC else None
    ours = [
        pods.env_field(contract.SIDE_CHANNEL_HOST_VARIABLE, "status.podIP"),
        pods.env_value(contract.SIDE_CHANNEL_PORT_VARIABLE, str(contract.SIDE_CHANNEL_PORT)),
        pods.env_field(contract.ENGINE_NAME_VARIABLE, "metadata.name"),
        pods.env_field(contract.POD_UID_VARIABLE, "metadata.uid"),
        pods.env_value(contract.PAIRING_KEY_VARIABLE, pairing_key(spec)),
        pods.env_value(contract.TOPOLOGY_FILE_VARIABLE, f"{POD_INFO_PATH}/topology"),
        *(pods.env_value(name, value) for name, value in BACKEND_ENVIRONMENT[spec.backend].items()),
        *([pods.env_value(contract.EFAS_VARIABLE, str(efas))] if efas else []),
        *groups.group_environment(inference, role),
        *weights.env,
    ]
    return merge_list("env", ours, [variable.explicit() for variable in (*spec.engine.env, *spec.role(role).env)])

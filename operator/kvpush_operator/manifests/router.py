"""Builds the routers' Deployment, their Service, and the RBAC for the little that they read."""

from kvpush_common import kinds, labels, plan
from kvpush_common.kinds import Manifest
from kvpush_connector.internal_key import InternalKey
from kvpush_operator.api.resource import Inference
from kvpush_operator.api.rules import ROUTER_CONTAINER
from kvpush_operator.api.spec import Router
from kvpush_operator.manifests import meta, pods
from kvpush_operator.manifests.installation import Installation
from kvpush_operator.manifests.internal_key import add_internal_key
from kvpush_operator.manifests.merge import merge_templates

API_KEY_FOLDER, API_KEY_FILE, TENANT_KEYS_FOLDER = "/kvpush/api-key", "keys", "/kvpush/tenant-keys"
TLS_FOLDER = "/kvpush/tls"


def router_name(inference: Inference) -> str:
    return meta.child_name(inference, labels.ROUTER_ROLE)


def build_router_access(inference: Inference) -> list[Manifest]:
    name, own_labels = router_name(inference), meta.selector(inference, labels.ROUTER_ROLE)
    follow = ["list", "watch"]
    own_plan = [plan.config_map_name(inference.name)]
    rules = [
        {"apiGroups": ["discovery.k8s.io"], "resources": [kinds.ENDPOINT_SLICE.plural], "verbs": follow},
        {"apiGroups": [""], "resources": [kinds.CONFIG_MAP.plural], "resourceNames": own_plan, "verbs": follow},
    ]
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kinds.ROLE.name, "name": name},
        "subjects": [{"kind": kinds.SERVICE_ACCOUNT.name, "name": name}],  # in the binding's own namespace
    }
    return [
        meta.child(kinds.SERVICE_ACCOUNT, inference, name, own_labels),
        meta.child(kinds.ROLE, inference, name, own_labels, rules=rules),
        meta.child(kinds.ROLE_BINDING, inference, name, own_labels, **binding),
    ]


def build_router_service(inference: Inference, is_cut_off: bool = False) -> Manifest:
    """While routers are cut off, Kubernetes calls them not ready, so the operator's own label selects them instead."""
    wanted, selector = inference.spec.router.service, meta.selector(inference, labels.ROUTER_ROLE)
    port_name = labels.HTTPS_PORT_NAME if inference.spec.router.tls_secret_ref else labels.HTTP_PORT_NAME
    spec = {
        "type": wanted.type,
        "loadBalancerClass": wanted.load_balancer_class,
        "selector": selector | ({labels.ANSWERING: "true"} if is_cut_off else {}),
        "publishNotReadyAddresses": is_cut_off or None,
        "ports": [{"name": port_name, "port": wanted.port, "targetPort": port_name}],
    }
    service = meta.child(
        kinds.SERVICE, inference, inference.name, wanted.labels | selector, spec=pods.without_empty(spec)
    )
    if wanted.annotations:
        service["metadata"]["annotations"] = wanted.annotations
    return service


def build_router_deployment(
    inference: Inference, installation: Installation, internal_key: InternalKey | None = None
) -> Manifest:
    spec, selector = inference.spec, meta.selector(inference, labels.ROUTER_ROLE)
    other_routers = {"labelSelector": {"matchLabels": selector}, "topologyKey": "kubernetes.io/hostname"}
    apart = [{"weight": 100, "podAffinityTerm": other_routers}]
    pod = {
        "serviceAccountName": router_name(inference),
        "enableServiceLinks": False,
        "nodeSelector": {"kubernetes.io/arch": "amd64"},  # the image is built for the GPU nodes
        "imagePullSecrets": installation.pull_secrets_for(spec),
        "terminationGracePeriodSeconds": pods.grace_period(spec.router.drain_timeout_seconds),
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": apart}},
        "containers": [_container(inference, installation.image)],
        "volumes": list(_key_volumes(spec.router).values()),
    }
    ours: Manifest = {"metadata": {"labels": selector}, "spec": pods.without_empty(pod)}
    if internal_key:
        add_internal_key(ours["spec"], inference)
        ours["metadata"]["annotations"] = {labels.METRICS_TOKEN_ANNOTATION: internal_key.metrics_token}
    return meta.child(
        kinds.DEPLOYMENT,
        inference,
        router_name(inference),
        selector,
        spec={
            "replicas": spec.router.replicas,
            "revisionHistoryLimit": 2,
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "selector": {"matchLabels": selector},
            "template": merge_templates(ours, spec.router.pod_template),
        },
    )


def _key_volumes(router: Router) -> dict[str, Manifest]:
    """By where each is mounted. The kubelet keeps a volume current, so routers need no right to read Secrets.

    The API keys are optional, or the kubelet would keep serving those of a Secret that has been deleted.
    """
    volumes = {}
    if key := router.api_key_secret_ref:
        secret = {"secretName": key.name, "items": [{"key": key.key, "path": API_KEY_FILE}], "optional": True}
        volumes[API_KEY_FOLDER] = {"name": "kvpush-api-key", "secret": secret}
    if tenants := router.tenant_keys_secret_ref:
        volumes[TENANT_KEYS_FOLDER] = {
            "name": "kvpush-tenant-keys",
            "secret": {"secretName": tenants.name, "optional": True},
        }
    if tls := router.tls_secret_ref:
        items = [{"key": name, "path": name} for name in ("tls.crt", "tls.key")]
        volumes[TLS_FOLDER] = {"name": "kvpush-tls", "secret": {"secretName": tls.name, "items": items}}
    return volumes


def _ports(router: Router) -> list[Manifest]:
    """The port named http is always plain, so probes, Prometheus and the operator need not trust the certificate."""
    if not router.tls_secret_ref:
        return [pods.HTTP_CONTAINER_PORT]
    ports = {labels.HTTPS_PORT_NAME: labels.HTTP_PORT, labels.HTTP_PORT_NAME: labels.MONITORING_PORT}
    return [{"name": name, "containerPort": port} for name, port in ports.items()]


def _container(inference: Inference, image: str) -> Manifest:
    router = inference.spec.router
    flags = {
        "instance": inference.name,
        "namespace": "$(POD_NAMESPACE)",
        "host": "",  # every address, of both families
        "port": labels.HTTP_PORT,
        "fallback-policy": router.fallback_policy,
        "roles": router.roles,
        "min-remote-prefill-tokens": router.min_remote_prefill_tokens,
        "max-queued-requests": router.max_queued_requests,
        "queue-timeout": router.queue_timeout_seconds,
        "probes-per-minute": inference.spec.pairing.probes_per_minute,
        "ttft-objective-ms": inference.spec.objectives.time_to_first_token_milliseconds,
        "tpot-objective-ms": inference.spec.objectives.time_per_output_token_milliseconds,
        "drain-timeout": router.drain_timeout_seconds,
        "log-level": router.log_level,
        "api-key-file": router.api_key_secret_ref and f"{API_KEY_FOLDER}/{API_KEY_FILE}",
        "tenant-keys": router.tenant_keys_secret_ref and TENANT_KEYS_FOLDER,
        "tls-cert-file": router.tls_secret_ref and f"{TLS_FOLDER}/tls.crt",
        "tls-key-file": router.tls_secret_ref and f"{TLS_FOLDER}/tls.key",
        "monitoring-port": router.tls_secret_ref and labels.MONITORING_PORT,
    }
    arguments = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    for tenant in router.tenants:
        own = {
            "weight": tenant.weight,
            "tokens-per-minute": tenant.tokens_per_minute,
            "max-concurrent-requests": tenant.max_concurrent_requests,
        }
        arguments += [f"--tenant-{name}={tenant.name}={value}" for name, value in own.items() if value]
    if router.cors.allowed_origins is not None:
        arguments += [f"--allowed-origin={origin}" for origin in router.cors.allowed_origins or [""]]
    switches = {
        "--no-resume-streams": not router.resume_streams,
        "--no-isolate-tenant-caches": not router.isolate_tenant_caches,
    }
    mounts = [{"name": each["name"], "mountPath": at, "readOnly": True} for at, each in _key_volumes(router).items()]
    container = {
        "name": ROUTER_CONTAINER,
        "image": image,
        "command": ["kvpush", "router"],
        "args": [*arguments, *(name for name, is_on in switches.items() if is_on)],
        "env": [pods.env_field("POD_NAMESPACE", "metadata.namespace")],
        "volumeMounts": mounts,
        "ports": _ports(router),
        "resources": {"requests": {"cpu": "500m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}},
        "securityContext": pods.RESTRICTED,
        "startupProbe": pods.http_probe("/health", period=1, failures=300),
        "readinessProbe": pods.http_probe("/health", period=2, failures=3),
        "livenessProbe": pods.http_probe("/health", period=10, failures=6),
        "lifecycle": pods.PRE_STOP,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return pods.without_empty(container)

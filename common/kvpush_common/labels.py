"""The labels, annotations and port that kvpush puts on what it makes, and by which it finds those objects again.

A resource's own labels are never copied to its children.
"""

from collections.abc import Mapping

MANAGED_BY, MANAGER = "app.kubernetes.io/managed-by", "kvpush"
PREFIX = "kvpush.io/"
INSTANCE = "kvpush.io/instance"  # the resource's name
ROLE = "kvpush.io/role"  # prefill, decode, router, bench or preflight
PAIRING_KEY = "kvpush.io/pairing-key"
REVISION = "kvpush.io/revision"
ASLEEP = "kvpush.io/asleep"  # on the engines' Services, while requests should wait for engines to start
SUSPENDED = (
    "kvpush.io/suspended"  # on the engines' Services. Kubernetes copies it to the EndpointSlices that routers read
)
ONE_ROLE = "kvpush.io/one-role"  # on those too, if the other role is to have no engines
# These too. A revision's hash follows each of the first two. See the operator's `plan.trial`.
UNVERIFIED_PREFIX = "unverified.kvpush.io/"  # no KV may reach or leave its engines
SHARE_PREFIX = "share.kvpush.io/"  # the percentage of new sessions that its engines get
CANARY = "kvpush.io/canary"  # names the comparison for which routers count
PREFLIGHT = "kvpush.io/preflight"  # on such a pod: the number of the revision, a dash, and the role
BUDGET = "kvpush.io/budget"  # on engines' pods. It moves each from one disruption budget to another in one write
ANSWERING = "kvpush.io/answering"  # on routers' pods. It stands in for readiness while their kubelets are cut off
SPANS_PODS = "kvpush.io/spans-pods"  # on the pods of an engine that has several, like the next three
ENGINE = "kvpush.io/engine"  # the name of the engine's first pod. The operator adds it as it lifts the gate
FOLLOWS = "kvpush.io/follows"  # added with that, on every pod but the first
GATE = "kvpush.io/place-together"  # a scheduling gate

IMAGE_ANNOTATION = "kvpush.io/connector-image"  # on a StatefulSet, like the next four
TEMPLATE_VERSION_ANNOTATION = "kvpush.io/template-version"
HAS_SERVED_ANNOTATION = "kvpush.io/has-served"  # one of its engines has been ready, so its revision can work
GAVE_WAY_ANNOTATION = "kvpush.io/gave-way-at"  # when it was last scaled to zero, to free GPUs for an old engine
FAILING_SINCE_ANNOTATION = "kvpush.io/failing-since"  # the time from which a pod that gave way had been failing
ZONE_ANNOTATION = "kvpush.io/zone"  # on a StatefulSet, like the next. See the operator's `plan.pins`
COMMIT_ANNOTATION = "kvpush.io/model-commit"  # on its pods too
RESTART_DUE_ANNOTATION = "kvpush.io/restart-due"  # on an engine's pod, like the next two. It gives the reason
RANKS_ANNOTATION = "kvpush.io/ranks"
TOPOLOGY_ANNOTATION = "kvpush.io/topology"
ADAPTERS_ANNOTATION = "kvpush.io/adapters"  # on an engine's pods: those that it should have
SHAPE_ANNOTATION = "kvpush.io/shape"  # on the StatefulSet and the pods of a role that `is_wide`
SPEC_COUNT_ANNOTATION = "kvpush.io/spec-replicas"  # on what others may scale. See the operator's `plan.counts`
METRICS_TOKEN_ANNOTATION = "kvpush.io/metrics-token"  # on a router's pod, where Prometheus's discovery reads it
NAMESPACES_ANNOTATION = "kvpush.io/namespaces"  # on the operator's Lease: those that it serves, or none for all

ROUTER_ROLE = "router"
BENCH_ROLE = "bench"  # of the pod from which `kvpush bench` sends its load
PREFLIGHT_ROLE = "preflight"  # of a pod that checks a new revision with no GPU
FILES_PORT_NAME = "files"
HTTP_PORT_NAME = "http"
HTTP_PORT = 8000
HTTPS_PORT_NAME = "https"  # a router with TLS has it at `HTTP_PORT`. Its port named http is then the next one
MONITORING_PORT = 8001
MOST_POD_ENDPOINTS = 8


def http_ports(endpoints: int) -> dict[str, int]:
    """Returns the port of each of a pod's endpoints, by its name."""
    return {f"{HTTP_PORT_NAME}-{n}" if n else HTTP_PORT_NAME: HTTP_PORT + n for n in range(endpoints)}


def as_selector(wanted: Mapping[str, str]) -> str:
    """Writes labels as the text that selects them, as in `kubectl get -l`."""
    return ",".join(f"{name}={value}" for name, value in wanted.items())


def of_role(instance: str, role: str) -> dict[str, str]:
    """Returns the labels that select one role's pods."""
    return {INSTANCE: instance, ROLE: str(role)}

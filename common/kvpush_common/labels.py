"""The labels, annotations and port that kvpush puts on what it makes, and by which it finds those objects again.

A resource's own labels are never copied to its children.
"""

INSTANCE = "kvpush.io/instance"  # the resource's name
ROLE = "kvpush.io/role"  # prefill, decode or router
PAIRING_KEY = "kvpush.io/pairing-key"
REVISION = "kvpush.io/revision"
SUSPENDED = (
    "kvpush.io/suspended"  # on the engines' Services. Kubernetes copies it to the EndpointSlices that routers read
)
ANSWERING = "kvpush.io/answering"  # on routers' pods. It stands in for readiness while their kubelets are cut off

IMAGE_ANNOTATION = "kvpush.io/connector-image"  # on a StatefulSet, like the next four
TEMPLATE_VERSION_ANNOTATION = "kvpush.io/template-version"
HAS_SERVED_ANNOTATION = "kvpush.io/has-served"  # one of its engines has been ready, so its revision can work
GAVE_WAY_ANNOTATION = "kvpush.io/gave-way-at"  # when it was last scaled to zero, to free GPUs for an old engine
FAILING_SINCE_ANNOTATION = "kvpush.io/failing-since"  # the time from which a pod that gave way had been failing
RANKS_ANNOTATION = "kvpush.io/ranks"  # on an engine's pod, like the next
TOPOLOGY_ANNOTATION = "kvpush.io/topology"

ROUTER_ROLE = "router"
HTTP_PORT_NAME = "http"
HTTP_PORT = 8000


def of_role(instance: str, role: str) -> dict[str, str]:
    """Returns the labels that select one role's pods."""
    return {INSTANCE: instance, ROLE: str(role)}

"""Draws resources whose free-form parts are built from right and wrong pieces, as people write them."""

from hypothesis import strategies as st

from tests.support.resources import resource

TERM = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}}
REQUIRED, PREFERRED = (f"{how}DuringSchedulingIgnoredDuringExecution" for how in ("required", "preferred"))
SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}


def node_term(**requirement):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [{"key": "pool", **requirement}]}]}}}


POD = {
    "nodeSelector": [{"pool": "gpu"}, {"pool": 1}, {"bad key": "a"}, {"pool": "a b"}, ["pool"]],
    "nodeSelecter": [{"pool": "gpu"}],
    "node_selector": [{"pool": "gpu"}],
    "tolerations": [
        *(
            [each]
            for each in (
                {"operator": "Exists"},
                {"key": "a", "value": "b"},
                {"value": "b"},
                {"key": "a", "effect": "No"},
            )
        ),
        [{"key": "a", "operator": "Exists", "value": "b"}],
        [{"key": "a", "operator": "Exists", "tolerationSeconds": 5}],
        [{"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}],
        "all",
    ],
    "affinity": [
        node_term(operator="In", values=["a"]),
        node_term(operator="In"),
        node_term(operator="Is", values=["a"]),
        node_term(operator="Exists", values=["a"]),
        {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": []}}},
        {"podAntiAffinity": {REQUIRED: [TERM]}},
        {"podAntiAffinity": {REQUIRED: [{"labelSelector": {}}]}},
        *({"podAntiAffinity": {PREFERRED: [{"weight": weight, "podAffinityTerm": TERM}]}} for weight in (1, 101)),
    ],
    "topologySpreadConstraints": [[SPREAD], [SPREAD | {"maxSkew": 0}], [SPREAD | {"whenUnsatisfiable": "Skip"}]],
    "volumes": [
        [{"name": "data", **source}]
        for source in (
            {},
            {"emptyDir": {"sizeLimit": 1000}},
            {"emptyDir": {"sizeLimit": "1GB"}},
            {"emptyDir": {}, "hostPath": {"path": "/a"}},
            {"hostPath": {}},
            {"secret": {"secretName": "a", "defaultMode": 256}},
            {"secret": {"name": "a"}},
            {"configMap": {}},
            {"name": "Data"},
            {"configMap": {"name": "a", "defaultMode": 644}},
            *({"hostPath": {"path": "/a", "type": type}} for type in ("Directory", "directory")),
            {"ephemeral": {"volumeClaimTemplate": {"spec": {"resources": {"requests": {"storage": "1Gi"}}}}}},
        )
    ],
    "initContainers": [
        [{"name": "wait", "image": "a", **fields}]
        for fields in (
            {},
            {"name": "vllm"},
            {"image": ""},
            {"readinessProbe": {"exec": {"command": ["true"]}}},
            {"readinessProbe": {"exec": {"command": ["true"]}}, "restartPolicy": "Always"},
        )
    ],
    "restartPolicy": ["Always", "Never"],
    "activeDeadlineSeconds": [60],
    "dnsPolicy": ["Default", "None", "clusterFirst"],
    "hostAliases": [[{"ip": ip, "hostnames": ["a"]}] for ip in ("10.0.0.1", "here")],
    "hostIPC": [True, "true"],
    "terminationGracePeriodSeconds": [60, "60"],
    "securityContext": [{"fsGroup": 1}, {"fsGroup": -1}, {"privileged": True}, {"seccompProfile": {"type": "Default"}}],
    "resourceClaims": [[{"name": "gpu", "resourceClaimTemplateName": "a"}], [{"name": "gpu"}]],
}
CONTAINER = {
    "name": ["server", "Server"],
    "ports": [
        *(
            [{"containerPort": port, "name": name}]
            for port in (8000, 9000)
            for name in ("http", "api", "a-very-long-port-name")
        ),
        [{"containerPort": 70000}],
        [{"containerPort": "9000"}],
        [{"name": "a"}],
    ],
    "securityContext": [
        {"privileged": True},
        {"privileged": True, "allowPrivilegeEscalation": False},
        {"capabilities": {"add": ["SYS_PTRACE", "CAP_SYS_ADMIN"]}},
        {"runAsUser": "root"},
        {"seccompProfile": {"type": "Localhost"}},
    ],
    "volumeMounts": [
        [{"name": "data", "mountPath": "/a", **more}]
        for more in ({}, {"subPath": "../b"}, {"name": "shm"}, {"name": "shm", "mountPropagation": "Bidirectional"})
    ],
    "env": [
        [{"name": "A", **more}]
        for more in (
            {"value": "1"},
            {"value": 1},
            {"name": "A=B"},
            {"valueFrom": {}},
            *(
                {"valueFrom": {"fieldRef": {"fieldPath": path}}}
                for path in ("spec.nodeName", "spec.node", "metadata.labels")
            ),
            *({"valueFrom": {"resourceFieldRef": {"resource": name}}} for name in ("limits.cpu", "cpu")),
            {"valueFrom": {"configMapKeyRef": {"key": "a"}}},
            {"valueFrom": {"secretKeyRef": {"name": "a"}}},
        )
    ],
    "envFrom": [[{"secretRef": {"name": "a"}}], [{"prefix": "A"}], [{"secretRef": {}}]],
    "resources": [
        {"limits": {"cpu": 64}},
        {"limits": {"cpu": 0.25}},
        {"requests": {"example.com/device": 1}},
        {"limits": {"gpu": 1}},
        {"claims": [{"name": "gpu"}]},
    ],
    "livenessProbe": [
        {"periodSeconds": 30},
        {"periodSeconds": -1},
        {"successThreshold": 2},
        {"tcpSocket": {"port": 8000}},
        {"tcpSocket": {}},
    ],
    "lifecycle": [{"preStop": {"exec": {"command": ["true"]}}}, {"postStart": {}}],
    "imagePullPolicy": ["Always", "always"],
}
METADATA = {
    "labels": [{"team": "a"}, {"team": "a b"}, {"kvpush.io/role": "x"}],
    "annotations": [{"A/b": "c d"}, {"a b": "c"}],
}
ELSEWHERE = {
    "networkPolicy": [
        {"metricsFrom": [peer]}
        for peer in (
            {"podSelector": {}},
            {},
            {"podSelector": {"app": "a"}},
            {"ipBlock": {"cidr": "10.0.0.0/8"}},
            {"ipBlock": {"cidr": "10.0.0.1"}},
        )
    ],
    "prefill": [
        {"resources": {"limits": {"nvidia.com/gpu": 0}}},
        {"resources": {"limits": {"cpu": -1}}},
        {"resources": {"limits": {"nvidia.com/gpu": "0.5"}}},
        {"resources": {"requests": {"memory": "2Gi"}, "limits": {"memory": "1Gi"}}},
        {"resources": {"requests": {"hugepages-2Mi": "2Mi"}}},
        {"env": [{"name": "A", "valueFrom": {"secretRef": {"name": "a"}}}]},
    ],
    "router": [{"service": {"labels": {"a": value}}} for value in ("b", "b/c")],
}
PLACES = {"pod": POD, "container": CONTAINER, "metadata": METADATA, "elsewhere": ELSEWHERE}
PIECES = [
    (place, field, value) for place, fields in PLACES.items() for field, values in fields.items() for value in values
]


def resource_with(part, pieces):
    chosen = {place: {field: value for where, field, value in pieces if where == place} for place in PLACES}
    container = {"name": "router" if part == "router" else "vllm"} | chosen["container"]
    template = {"metadata": chosen["metadata"], "spec": chosen["pod"] | {"containers": [container]}}
    spec = chosen["elsewhere"]
    return resource(**spec | {part: spec.get(part, {}) | {"podTemplate": template}})


def mixed_resources(pieces):
    parts = st.sampled_from(["engine", "decode", "router"])
    return st.builds(resource_with, parts, st.lists(st.sampled_from(pieces), min_size=2, max_size=5))

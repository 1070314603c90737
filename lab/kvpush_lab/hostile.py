"""Resources and edits that the API server accepts, and that are made to break an operator. None gets a node."""

import json

from kvpush_common import kinds, labels
from kvpush_common.kinds import Manifest
from kvpush_lab.cluster.kubectl import Kubectl
from kvpush_lab.processes import wait_until

DIGITS = "9" * 5000
DEPTH = 9900  # the API server allows 10,000
NESTED = "[" * DEPTH + "]" * DEPTH
ANNOTATIONS = {
    labels.RANKS_ANNOTATION: DIGITS,
    labels.SHAPE_ANNOTATION: f'{{"x":{NESTED}}}',
    labels.TOPOLOGY_ANNOTATION: f'{{"x":{NESTED}}}',
    labels.GAVE_WAY_ANNOTATION: "never",
    labels.ZONE_ANNOTATION: "$(no zone)",
}
POD_TEMPLATES: dict[str, Manifest] = {
    "annotated": {"metadata": {"annotations": ANNOTATIONS}},
    "nested": {"spec": {"overhead": "NESTED"}},
    "vast": {"spec": {"tolerations": [{"key": f"k{n}"} for n in range(30_000)]}},
    "mistyped": {"spec": {"nodeSelector": 7, "affinity": [], "containers": [{"name": "vllm", "resources": "all"}]}},
}


def apply_hostile_resources(kubectl: Kubectl) -> None:
    """Returns once the operator has given each a status."""
    for name, template in POD_TEMPLATES.items():
        spec = {
            "model": {"uri": "hf://any"},
            "engine": {"image": "localhost/absent:1", "podTemplate": template},
            "decode": {"parallelism": {"tensor": 16}},
            "placement": {"zone": "nowhere"},
            "router": {"replicas": 0},
        }
        kind = {"apiVersion": kinds.INFERENCE.api_version, "kind": kinds.INFERENCE.name}
        text = json.dumps(kind | {"metadata": {"name": name}, "spec": spec}).replace('"NESTED"', NESTED)
        kubectl("create", "--raw", kinds.INFERENCE.path(kubectl.namespace), "-f", "-", stdin=text)
    own = f"{labels.INSTANCE}=annotated"
    wait_until(lambda: len(kubectl.items("pods", own)) == 3, "the pods of a hostile resource")
    kubectl("annotate", "pods,statefulsets", "-l", own, "--overwrite", *(f"{k}={v}" for k, v in ANNOTATIONS.items()))
    kubectl("wait", "--for=jsonpath={.status.observedGeneration}=1", *(f"di/{name}" for name in POD_TEMPLATES))

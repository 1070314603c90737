from kvpush_lab.deploy import current_conditions
from kvpush_operator.runtime.main import RESYNC_SECONDS
from tests.support.pretend_nodes import PretendKubelet

# How long a test waits for the operator. Three control planes may share two cores, so this is generous. It is less
# than the time between two resyncs, which would otherwise hide a change that the operator did not react to.
PATIENCE_SECONDS = RESYNC_SECONDS / 2
CHILDREN = "statefulsets,deployments,services,serviceaccounts,roles,rolebindings,configmaps,pdb,networkpolicies"
ENGINES = "kvpush.io/role in (prefill,decode)"


def reason(kubectl, type, name="qwen"):
    return current_conditions(kubectl, name).get(type, {}).get("reason")


def message(kubectl, type, name="qwen"):
    return current_conditions(kubectl, name)[type]["message"]


def settle(kubectl, eventually):
    eventually(lambda: reason(kubectl, "Progressing") == "UpToDate", PretendKubelet(kubectl))


def engine_uids(kubectl, selector=ENGINES):
    return {pod["metadata"]["uid"] for pod in kubectl.items("pods", selector)}


def events(kubectl, why, name="qwen"):
    about = [event for event in kubectl.items("events") if event["involvedObject"]["name"] == name]
    return [event for event in about if event["reason"] == why]

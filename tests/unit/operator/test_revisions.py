import pytest

from kvpush_connector.contract import Role
from kvpush_operator.api.resource import read_inference
from kvpush_operator.revisions import pairing_key, revision
from tests.support.resources import resource


def hashes(**edit):
    spec = read_inference(resource(**edit)).spec
    return {"key": pairing_key(spec), **{role: revision(spec, role) for role in Role}}


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        ({"model": {"revision": "abc"}}, {"key", "prefill", "decode"}),
        ({"engine": {"image": "vllm:next"}}, {"key", "prefill", "decode"}),
        ({"engine": {"args": ["--kv-cache-dtype=fp8"]}}, {"key", "prefill", "decode"}),
        ({"engine": {"restartToken": "today"}}, {"key", "prefill", "decode"}),
        ({"networkPolicy": {"enabled": False}}, set()),
        ({"kvTransfer": {"connector": "NixlPull"}}, {"key", "prefill", "decode"}),
        ({"placement": {"zone": "us-west-2b"}}, {"key", "prefill", "decode"}),
        ({"engine": {"serviceAccountName": "other"}}, {"prefill", "decode"}),
        ({"prefill": {"args": ["--max-num-seqs=8"]}}, {"prefill"}),
        ({"decode": {"parallelism": {"tensor": 2}}}, {"decode"}),
        ({"decode": {"parallelism": {"data": 16, "expert": True}}}, {"decode"}),
        ({"prefill": {"hardware": {"profile": "p5"}, "kvOffload": {"cpu": "1Gi"}}}, {"prefill"}),
        ({role: {"hardware": {"profile": "gpu"}} for role in Role}, {"key", "prefill", "decode"}),  # another backend
        ({"decode": {"parallelism": {"data": 1, "expert": False}, "hardware": {"gpusPerNode": 8}}}, set()),
        ({"prefill": {"replicas": 5}, "router": {"replicas": 3}, "pairing": {"policy": "Uniform"}}, set()),
        ({"suspend": True, "rollout": {"maxSurge": 1}}, set()),
        ({"hardware": {"profile": "p5en"}, "decode": {"drainTimeoutSeconds": 120, "args": []}}, set()),
    ],
)
def test_an_edit_changes_only_the_hashes_that_it_must(edit, changed):
    before, after = hashes(), hashes(**edit)
    assert {name for name in before if before[name] != after[name]} == changed


def test_the_hashes_are_pinned_since_a_change_restarts_every_engine():
    assert hashes() == {"key": "72f4a63d", "prefill": "71baf9fe", "decode": "71baf9fe"}


def test_a_shared_flag_that_both_roles_give_for_themselves_is_in_the_pairing_key():
    def key(*args):
        return pairing_key(read_inference(resource(prefill={"args": list(args)}, decode={"args": list(args)})).spec)

    assert key("--seed", "1") == key() != key("--dtype", "half") != key("--dtype", "float")
    assert key("--dtype", "half") == key("--dtype", "half", "--seed", "1")

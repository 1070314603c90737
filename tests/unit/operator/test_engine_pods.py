import json

import pytest

from tests.support.resources import child, children, engine_pod, named, resource


def container(pod):
    return named(pod["spec"]["containers"])["vllm"]


def flag(pod, name):
    args = container(pod)["args"]
    return args[args.index(name) + 1]


def environment(pod):
    return {name: item.get("value", item.get("valueFrom")) for name, item in named(container(pod)["env"]).items()}


@pytest.mark.parametrize(
    ("profile", "instance_type", "efas"),
    [
        ("p5en", "p5en.48xlarge", 16),
        ("p5", "p5.48xlarge", 32),
        ("p5e", "p5e.48xlarge", 32),
        ("p6-b200", "p6-b200.48xlarge", 8),
        ("p6-b300", "p6-b300.48xlarge", 16),
    ],
)
def test_eight_ranks_take_every_device_of_an_aws_node_and_still_fit(profile, instance_type, efas):
    pod = engine_pod(hardware={"profile": profile}, prefill={"parallelism": {"tensor": 8}})
    requests, limits = (container(pod)["resources"][side] for side in ("requests", "limits"))
    assert pod["spec"]["nodeSelector"] == {"node.kubernetes.io/instance-type": instance_type}
    assert (limits["nvidia.com/gpu"], limits["vpc.amazonaws.com/efa"]) == ("8", str(efas))
    assert 160 < int(requests["cpu"]) < 188
    allocatable_less_hugepages = (1_937_332 - 42_242) * (2 if profile == "p6-b300" else 1)
    assert 0.9 < int(requests["memory"].removesuffix("Gi")) * 1024 / allocatable_less_hugepages < 0.99
    assert not any("hugepages" in name for name in limits)


def test_a_p5en_pod_has_what_efa_needs():
    pod = engine_pod()
    spec, vllm, env = pod["spec"], container(pod), environment(pod)
    assert json.loads(flag(pod, "--kv-transfer-config"))["kv_connector_extra_config"] == {"backends": ["LIBFABRIC"]}
    assert (env["FI_PROVIDER"], env["FI_EFA_USE_HUGE_PAGE"], env["FI_EFA_ENABLE_SHM_TRANSFER"]) == ("efa", "0", "0")
    assert env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    assert not env.keys() & {"LD_LIBRARY_PATH", "PYTHONPATH", "FI_EFA_USE_DEVICE_RDMA", "RDMAV_FORK_SAFE"}
    assert vllm["securityContext"] == {"allowPrivilegeEscalation": False, "capabilities": {"add": ["IPC_LOCK"]}}
    assert named(spec["volumes"])["shm"]["emptyDir"]["medium"] == "Memory"
    assert named(vllm["volumeMounts"])["shm"]["mountPath"] == "/dev/shm"
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert spec["enableServiceLinks"] is False
    assert spec["automountServiceAccountToken"] is False
    assert vllm["command"] == ["python3", "/kvpush/connector/launch.py"]
    assert vllm["startupProbe"]["periodSeconds"] * vllm["startupProbe"]["failureThreshold"] >= 3600


def test_both_roles_must_share_a_zone_and_prefer_the_nearest_network_layer():
    prefill, decode = engine_pod("prefill"), engine_pod("decode")
    affinity = prefill["spec"]["affinity"]["podAffinity"]
    (required,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]
    assert required["topologyKey"] == "topology.kubernetes.io/zone"
    for pod in (prefill, decode):
        assert required["labelSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    preferred = sorted(affinity["preferredDuringSchedulingIgnoredDuringExecution"], key=lambda term: term["weight"])
    assert [term["podAffinityTerm"]["topologyKey"][-7:] for term in preferred] == ["layer-1", "layer-2", "layer-3"]


@pytest.mark.parametrize(("profile", "limits"), [("gpu", {"nvidia.com/gpu": "1"}), ("cpu", None)])
def test_generic_profiles_ask_nothing_of_aws(profile, limits):
    pod = engine_pod(hardware={"profile": profile})
    assert container(pod).get("resources", {}).get("limits") == limits
    assert "nodeSelector" not in pod["spec"]
    assert "requiredDuringSchedulingIgnoredDuringExecution" not in pod["spec"]["affinity"]["podAffinity"]
    assert "FI_PROVIDER" not in environment(pod)
    assert "UCX" in flag(pod, "--kv-transfer-config")


@pytest.mark.parametrize(("role", "kv_role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
@pytest.mark.parametrize("connector", ["KVPush", "NixlPush", "NixlPull"])
def test_each_role_gets_its_transfer_config(role, kv_role, connector):
    pod = engine_pod(role, kvTransfer={"connector": connector, "extraConfig": {"kv_lease_duration": 60}})
    config = json.loads(flag(pod, "--kv-transfer-config"))
    assert (config["kv_connector"], config["kv_role"]) == (f"{connector}Connector", kv_role)
    assert ("kv_connector_module_path" in config) == (connector == "KVPush")
    assert config["kv_connector_extra_config"]["kv_lease_duration"] == 60


def test_one_setting_turns_the_chunked_push_off():
    config = json.loads(flag(engine_pod(kvTransfer={"pushWhilePrefilling": False}), "--kv-transfer-config"))
    assert config["kv_connector_extra_config"]["push_while_prefilling"] is False


def test_weights_from_the_hub():
    token = {"name": "hub", "key": "token"}
    pod = engine_pod(model={"revision": "abc123", "tokenSecretRef": token, "cacheClaimName": "cache"})
    assert container(pod)["args"][0] == flag(pod, "--served-model-name") == "Qwen/Qwen3-32B"
    assert flag(pod, "--revision") == "abc123"
    assert environment(pod)["HF_TOKEN"] == {"secretKeyRef": token}
    assert environment(pod)["HF_HOME"] == named(container(pod)["volumeMounts"])["kvpush-cache"]["mountPath"]


def test_weights_from_s3():
    pod = engine_pod(model={"uri": "s3://models/llama/70b/", "revision": "v2"}, engine={"serviceAccountName": "reader"})
    assert container(pod)["args"][0] == "s3://models/llama/70b/"
    assert (flag(pod, "--load-format"), flag(pod, "--served-model-name")) == ("runai_streamer", "70b")
    assert "--revision" not in container(pod)["args"]
    assert pod["spec"]["serviceAccountName"] == "reader"


def test_weights_from_a_claim():
    pod = engine_pod(model={"uri": "pvc://weights/llama/70b"})
    mount = named(container(pod)["volumeMounts"])["kvpush-model"]
    assert container(pod)["args"][0] == mount["mountPath"] + "/llama/70b"
    claim = named(pod["spec"]["volumes"])["kvpush-model"]["persistentVolumeClaim"]
    assert claim == {"claimName": "weights", "readOnly": True}


def test_templates_merge_in_order_and_lose_nothing_of_ours():
    shared = {
        "metadata": {"labels": {"team": "a", "kvpush.io/role": "x"}, "annotations": {"who": "engine"}},
        "spec": {
            "tolerations": [{"key": "reserved", "operator": "Exists"}],
            "containers": [
                {"name": "sidecar", "image": "busybox"},
                {"name": "vllm", "env": [{"name": "A", "value": "1"}], "readinessProbe": {"tcpSocket": {"port": 1}}},
            ],
            "volumes": [{"name": "shm", "hostPath": {"path": "/dev/shm"}}],
        },
    }
    own = {"metadata": {"annotations": {"who": "role"}}}
    pod = engine_pod(engine={"podTemplate": shared}, prefill={"podTemplate": own})
    assert pod["metadata"]["annotations"]["who"] == "role"
    assert (pod["metadata"]["labels"]["team"], pod["metadata"]["labels"]["kvpush.io/role"]) == ("a", "prefill")
    assert [each["key"] for each in pod["spec"]["tolerations"]] == ["nvidia.com/gpu", "reserved"]
    assert list(named(pod["spec"]["containers"])) == ["vllm", "sidecar"]
    assert {"A", "FI_PROVIDER"} <= environment(pod).keys()
    assert "httpGet" not in container(pod)["readinessProbe"]
    assert "emptyDir" not in named(pod["spec"]["volumes"])["shm"]


def test_a_roles_own_settings_come_last_and_stay_its_own():
    spec = {
        "engine": {"args": ["--max-model-len=8192"], "env": [{"name": "A", "value": "both"}]},
        "decode": {"args": ["--max-num-seqs", "64"], "env": [{"name": "A", "value": "decode"}]},
    }
    assert container(engine_pod("decode", **spec))["args"][-3:] == ["--max-model-len=8192", "--max-num-seqs", "64"]
    assert [environment(engine_pod(role, **spec))["A"] for role in ("prefill", "decode")] == ["both", "decode"]


def test_a_users_resources_never_contradict_the_profiles():
    theirs = {"requests": {"memory": "500Gi", "vpc.amazonaws.com/efa": 4}, "limits": {"cpu": "4"}}
    assert container(engine_pod(prefill={"resources": theirs}))["resources"] == {
        "requests": {"nvidia.com/gpu": "1", "memory": "500Gi", "vpc.amazonaws.com/efa": 4},
        "limits": {"nvidia.com/gpu": "1", "vpc.amazonaws.com/efa": 4, "cpu": "4"},
    }


def test_long_names_give_distinct_children_that_fit():
    one, other = (child(resource("a" * 62 + last), "StatefulSet", "prefill")["metadata"]["name"] for last in "bc")
    assert one != other
    assert len(one) <= 52


def test_the_resources_own_labels_and_annotations_reach_no_child():
    manifest = resource()
    manifest["metadata"] |= {"labels": {"app.kubernetes.io/instance": "tracked"}, "annotations": {"id": "tracked"}}
    assert "tracked" not in json.dumps(children(manifest))

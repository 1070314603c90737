"""Resources that must be refused, each with the field to blame, and near misses that must not be."""

from tests.support.resources import resource


def container(**fields):
    return {"podTemplate": {"spec": {"containers": [{"name": "vllm", **fields}]}}}


def tensor(size):
    return {"parallelism": {"tensor": size}}


def autoscaled(fewest, most):
    return {"autoscaling": {"minReplicas": fewest, "maxReplicas": most}}


def sizes(**parallelism):
    return {"parallelism": parallelism}


OWNED = [
    *("--tensor-parallel-size", "--tensor_parallel-size=2", "--tensor-par", "-tp", "-tp=2", "--port=1", "--model"),
    *("--served_model_name", "--kv-transfer-config.kv_role", "--config", "--api-key=k", "-pp", "-dp=2", "-n2"),
    *("--data-parallel-size=2", "--decode-context-parallel-size", "--max-num-seqs 8", " --enforce-eager ", "--"),
]
EAGLE, NGRAM = '{"method": "eagle3", "model": "org/head"}', '{"method": "ngram", "num_speculative_tokens": 3}'
# The first release accepted these, so the operator still runs a stored resource that has them.
IN_ONE_ROLE_ALONE = [
    resource(**{role: {"args": args}})
    for role in ("prefill", "decode")
    for args in (
        ["--speculative-config", EAGLE],
        [f"--speculative_config={EAGLE}"],
        ["-sc.method=mtp"],
        ["--spec-method", "mtp"],
        ["--attention-config.backend=FLASHINFER"],
        ["--enable-auto-tool-choice"],
        ["--limit_mm_per_prompt.image=1"],
    )
]
IN_ONE_ROLE_ALONE.append(resource(prefill={"args": ["-sc", NGRAM]}, decode={"args": ["-sc", EAGLE]}))
RAY = "--distributed-executor-backend"
RUST_FRONTEND = resource(engine={"env": [{"name": "VLLM_USE_RUST_FRONTEND", "value": "1"}]})
TEMPLATE = "podTemplate.spec.containers[0]"
REFUSED = [
    *((resource(engine={"args": ["--seed=1", flag]}), "spec.engine.args[1]") for flag in OWNED),
    (resource(decode={"args": ["-tp"]}), "spec.decode.args[0]"),
    *((resource(decode={"args": [flag]}), "spec.decode.args") for flag in ("--kv_cache_dtype=fp8", "-qfp8")),
    (resource(prefill={"args": ["--dtype=half"]}, decode={"args": ["--dtype=float"]}), "spec.prefill.args"),
    (resource(prefill={"args": ["--dtype", "half"]}, decode={"args": ["--dtype", "float"]}), "spec.prefill.args"),
    *((resource(model={"servedNames": [name]}), "spec.model.servedNames[0]") for name in ("-x", "a$(B)", "a\nb", " a")),
    *((manifest, "spec.engine.args") for manifest in IN_ONE_ROLE_ALONE),
    (RUST_FRONTEND, "spec.engine.env[0].name"),
    (resource(decode=autoscaled(3, 2)), "spec.decode.autoscaling.minReplicas"),
    (resource(prefill=autoscaled(0, 2)), "spec.prefill.autoscaling.minReplicas"),
    (resource(decode={"autoscaling": {"minReplicas": 2}}), "spec.decode.autoscaling.maxReplicas"),
    (resource(decode=autoscaled(1, 2), kvTransfer={"connector": "NixlPull"}), "spec.decode.autoscaling"),
    (resource(autoscaling={"maxGPUs": 8}), "spec.autoscaling.maxGPUs"),
    (resource(decode=autoscaled(2, 4) | tensor(4), autoscaling={"maxGPUs": 8}), "spec.autoscaling.maxGPUs"),
    *((resource(name), "name") for name in ("qwen3.5", "7b", "a" * 64)),
    *((resource(prefill=tensor(size)), "spec.prefill.parallelism.tensor") for size in (9, 20, 128)),
    (resource(prefill=sizes(tensor=3, pipeline=3)), "spec.prefill.parallelism.tensor"),
    *((resource(decode=sizes(data=size)), "spec.decode.parallelism.data") for size in (0, 9, 20, 256)),
    (resource(prefill=sizes(tensor=4, pipeline=3)), "spec.prefill.parallelism.pipeline"),
    (resource(engine={"args": ["serve", "Qwen/Qwen3-8B"]}), "spec.engine.args"),
    (resource(decode={"args": ["vllm", "serve"]}), "spec.decode.args"),
    (resource(decode=tensor(16), engine={"args": [RAY, "ray"]}), "spec.decode.parallelism"),
    (resource(prefill=sizes(data=2) | {"args": ["--data-parallel-backend=ray"]}), "spec.prefill.parallelism"),
    (resource(decode=sizes(tensor=4, data=3)), "spec.decode.parallelism.data"),
    (resource(decode=sizes(data=6) | {"hardware": {"gpusPerNode": 0}}), "spec.decode.hardware.gpusPerNode"),
    (resource(decode=sizes(data=5) | {"hardware": {"gpusPerNode": 4}}), "spec.decode.parallelism.data"),
    (resource(decode=sizes(tensor=8, data=128)), "spec.decode.parallelism"),
    (resource(decode=sizes(data=32) | {"replicas": 17}), "spec.decode.replicas"),
    (resource(decode=sizes(expert="yes")), "spec.decode.parallelism.expert"),
    (resource(prefill={"hardware": {"profile": "gpu"}}), "spec.kvTransfer.backend"),
    (resource(prefill={"hardware": {"profile": "h100"}}), "spec.prefill.hardware.profile"),
    *(
        (resource(prefill={"kvOffload": {"cpu": amount}}), "spec.prefill.kvOffload.cpu")
        for amount in (0, -1, 64, "64m", "64GB", "1Ei", "1e30")
    ),
    (resource(prefill=tensor(2), decode=tensor(3)), "spec.decode.parallelism.tensor"),
    (resource(decode=sizes(pipeline=2)), "spec.decode.parallelism.pipeline"),
    (resource(decode={"replicas": 257}), "spec.decode.replicas"),
    (resource(decode={"args": ["--seed", 1]}), "spec.decode.args[1]"),
    (resource(decode={"args": ["x"] * 129}), "spec.decode.args"),
    (resource(decode={"resources": {"limits": {"memory": "1GB"}}}), "spec.decode.resources.limits.memory"),
    (resource(rollout={"maxUnavailable": "0%"}), "spec.rollout"),
    (resource(rollout={"maxSurge": -1}), "spec.rollout.maxSurge"),
    (resource(placement={"zone": "a", "zoneID": "b"}), "spec.placement"),
    (resource(router={"tenants": [{"name": "search", "weight": 3}]}), "spec.router"),
    (resource(router={"tenantKeysSecretRef": {"name": "a"}, "tenants": [{"name": "a"}] * 2}), "spec.router.tenants"),
    (resource(router={"cors": {"allowedOrigins": ["https://a.example/"]}}), "spec.router.cors.allowedOrigins[0]"),
    (resource(router={"service": {"loadBalancerClass": "nlb"}}), "spec.router.service"),
    (resource(engine={"env": [{"name": "VLLM_NIXL_SIDE_CHANNEL_HOST"}]}), "spec.engine.env[0].name"),
    (resource(engine={"env": [{"name": "A", "value": "", "valueFrom": {}}]}), "spec.engine.env[0]"),
    (resource(prefill={"env": [{"name": "VLLM_KV_CACHE_LAYOUT"}]}), "spec.prefill.env[0].name"),
    (resource(engine=container(image="other")), f"spec.engine.{TEMPLATE}.image"),
    (resource(prefill=container(command=[])), f"spec.prefill.{TEMPLATE}.command"),
    (resource(decode=container(env=[{"name": "KVPUSH_PAIRING_KEY"}])), f"spec.decode.{TEMPLATE}.env[0].name"),
    (
        resource(decode=container(volumeMounts=[{"name": "a", "mountPath": "/kvpush/model"}])),
        f"spec.decode.{TEMPLATE}.volumeMounts[0].mountPath",
    ),
    (resource(router=container(name="router", args=["x"])), f"spec.router.{TEMPLATE}.args"),
    (
        resource(engine={"podTemplate": {"spec": {"volumes": [{"name": "kvpush-model"}]}}}),
        "spec.engine.podTemplate.spec.volumes[0].name",
    ),
    (resource(engine={"podTemplate": {"spec": {"containers": "vllm"}}}), "spec.engine.podTemplate.spec.containers"),
    (resource(engine={"podTemplate": {"tolerations": []}}), "spec.engine.podTemplate.tolerations"),
    (resource(kvTransfer={"extraConfig": {"backends": ["UCX"]}}), "spec.kvTransfer.extraConfig.backends"),
    (
        resource(kvTransfer={"extraConfig": {"bidirectional_kv_xfer": True}}),
        "spec.kvTransfer.extraConfig.bidirectional_kv_xfer",
    ),
]

ACCEPTED = [
    resource(decode=autoscaled(2, 4) | tensor(4), autoscaling={"maxGPUs": 9}),
    resource(prefill=autoscaled(0, 2), autoscaling={"idleSecondsToZero": 600}),
    resource(autoscaling={"idleSecondsToZero": 600}, kvTransfer={"connector": "NixlPull"}),
    resource("a" * 63),
    resource(prefill=sizes(tensor=4, pipeline=3) | {"hardware": {"gpusPerNode": 4}}, decode={"args": [RAY, "ray"]}),
    resource(prefill=sizes(tensor=8, pipeline=2), decode=tensor(16)),
    resource(prefill=sizes(data=12, expert=True), decode=sizes(data=32) | {"replicas": 16}),
    resource(prefill=sizes(tensor=16, data=2), decode=sizes(tensor=2, data=6) | {"hardware": {"gpusPerNode": 4}}),
    resource(engine={"args": ["--enable-expert-parallel"]}, prefill={"hardware": {"profile": "p5"}}),
    resource(prefill={"hardware": {"profile": "gpu"}}, kvTransfer={"backend": "UCX"}),
    *(resource(decode={"kvOffload": {"cpu": amount}}) for amount in (2**30, "1Mi", "0.5Ti", "64G", "1e9")),
    resource(model={"servedNames": ["Small Chat", "/srv/small", "小模型"]}),
    resource(prefill={"args": ["--max-model-len=8192"]}, decode={"args": ["--seed", "1", "--max-model-len=8192"]}),
    resource(**{role: {"args": ["--max-model-len", "8192"]} for role in ("prefill", "decode")}),
    resource(decode={"args": ["--speculative-config", NGRAM, "--specialize-active-lora"]}),
    resource(engine={"args": ["-sc", EAGLE]}, decode={"args": ["-sc.num_speculative_tokens=5"]}),
    resource(**{role: {"args": ["-sc", EAGLE, "--tool-call-parser=hermes"]} for role in ("prefill", "decode")}),
    resource(engine={"env": [{"name": "VLLM_USE_RUST_FRONTEND", "value": "0"}]}),
    resource(engine={"args": ["--kv-cache-dtype", "fp8", "--model-impl=vllm", "--config-format=hf", "-O3", "-1"]}),
    resource(engine={"args": ['--hf-overrides={"a": 1}', "--chat-template", "{{ a }} --port 1", "-cc.mode=3"]}),
    resource(engine={"args": ["--" + "x" * 4094] * 128}),
    resource(decode={"args": ["--max-num-seqs=8", "--max_num_batched_tokens", "512"], "replicas": 2.0}),
    resource(prefill=tensor(2), decode=tensor(8), rollout={"maxSurge": "25%", "maxUnavailable": 0}),
    resource(decode={"resources": {"requests": {"cpu": "0.5", "memory": "1.5Gi"}, "limits": {"cpu": 4}}}),
    resource(engine=container(name="sidecar", image="other", command=["x"], workingDir="/")),
    resource(engine={"env": [{"name": "FI_PROVIDER", "value": "tcp"}]}),
    resource(kvTransfer={"extraConfig": {"bidirectional_kv_xfer": False, "kv_lease_duration": 60}}),
]

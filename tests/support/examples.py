"""The examples' resources, and the sizes of their models.

The sizes are the published ones, recalled by a model and not read from the repositories, several of which are gated.
"""

from dataclasses import dataclass

import yaml

from kvpush_lab import paths
from kvpush_operator.api.resource import read_inference


@dataclass(frozen=True)
class Sizes:
    config: dict
    gigabytes: float  # of the checkpoint
    expert_gigabytes: float = 0  # the part of that in routed experts


def dense(kind, architecture, layers, hidden, heads, kv_heads, inner, context, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads, "head_dim": 128}
    sizes |= {"num_key_value_heads": kv_heads, "intermediate_size": inner, "max_position_embeddings": context}
    return {"model_type": kind, "architectures": [architecture], "torch_dtype": "bfloat16", **sizes, **more}


FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}}
FBGEMM = {
    "quantization_config": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0, "modules_to_not_convert": []}
}
QWEN_32B = dense("qwen3", "Qwen3ForCausalLM", 64, 5120, 64, 8, 25600, 40960)
LLAMA_405B = dense("llama", "LlamaForCausalLM", 126, 16384, 128, 8, 53248, 131072)
QWEN_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
DEEPSEEK = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_routed_experts": 256, "moe_intermediate_size": 2048}
GPT_OSS = {
    "head_dim": 64,
    "num_local_experts": 128,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
MODELS = {
    "Qwen3-8B": Sizes(dense("qwen3", "Qwen3ForCausalLM", 36, 4096, 32, 8, 12288, 40960), 16.4),
    "Qwen3-32B": Sizes(QWEN_32B, 65.5),
    "Qwen3-32B-FP8": Sizes(QWEN_32B | FP8, 34.3),
    "Llama-3.3-70B-Instruct": Sizes(dense("llama", "LlamaForCausalLM", 80, 8192, 64, 8, 28672, 131072), 141),
    "Llama-3.1-405B-Instruct": Sizes(LLAMA_405B, 812),
    "Llama-3.1-405B-Instruct-FP8": Sizes(LLAMA_405B | FBGEMM, 487),
    "Qwen3-235B-A22B-Instruct-2507-FP8": Sizes(
        dense("qwen3_moe", "Qwen3MoeForCausalLM", 94, 4096, 64, 4, 12288, 262144, **QWEN_EXPERTS, **FP8), 236, 227
    ),
    "DeepSeek-R1": Sizes(
        dense("deepseek_v3", "DeepseekV3ForCausalLM", 61, 7168, 128, 128, 18432, 163840, **DEEPSEEK, **FP8), 689, 669
    ),
    "gpt-oss-120b": Sizes(dense("gpt_oss", "GptOssForCausalLM", 36, 2880, 64, 8, 2880, 131072) | GPT_OSS, 65, 61),
    "gpt-oss-20b": Sizes(
        dense("gpt_oss", "GptOssForCausalLM", 24, 2880, 64, 8, 2880, 131072) | GPT_OSS | {"num_local_experts": 32},
        14,
        10,
    ),
    "Qwen2.5-VL-72B-Instruct": Sizes(
        dense("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration", 80, 8192, 64, 8, 29568, 128000), 147
    ),
}


def gpu_examples():
    """Returns each resource that runs on GPUs, with its model's sizes, by its file and name."""
    found = {}
    for file in sorted((paths.CHECKOUT / "examples").rglob("*.yaml")):
        for document in yaml.safe_load_all(file.read_text()):
            if document.get("kind") == "DisaggregatedInference" and file.name != "lab.yaml":
                inference = read_inference(document)
                found[f"{file.stem}/{inference.name}"] = inference, MODELS[inference.spec.model.location.split("/")[-1]]
    return found

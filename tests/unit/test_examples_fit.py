"""Whether each example fits its GPUs and disks, and starts within its probe. This is arithmetic, and none has run."""

from collections import Counter

import pytest

from kvpush_common.quantity import whole_number
from kvpush_connector.contract import Role
from kvpush_operator.api.profiles import NODE_GPUS, ProfileName
from kvpush_operator.manifests.engines import MODEL_LOAD_SECONDS
from kvpush_operator.manifests.mistakes import find_mistakes
from tests.support.examples import gpu_examples

GIB = 2**30
GPU_GIB = {ProfileName.P5EN: 140.4, ProfileName.P5: 79.6, ProfileName.GPU: 79.6}
VLLMS_SHARE = 0.92
DOWNLOAD_BYTES_PER_SECOND = 250e6  # for a node, onto its NVMe
COMPILE_SECONDS = 30 * 60
EXAMPLES = gpu_examples()


def flag(spec, role, name, default):
    values = (each.partition("=")[2] for each in (*spec.engine.args, *spec.role(role).args) if each.startswith(name))
    return int(next(values, default))


def longest_prompts_that_fit(spec, sizes, role):
    """On one GPU. Activations and graphs take 8 GiB, and 2 more for each 8,192 tokens that siblings gather."""
    shape, config = spec.role(role).shape, sizes.config
    shared = sizes.gigabytes - sizes.expert_gigabytes
    weights = (shared + sizes.expert_gigabytes / shape.data) * 1e9 / shape.endpoint_ranks
    gathered = shape.data * flag(spec, role, "--max-num-batched-tokens", 8192) * (shape.data > 1)
    gpu = GPU_GIB[spec.role(role).hardware.profile or spec.hardware.profile]
    room = (VLLMS_SHARE * gpu - 8 - 2 * gathered / 8192) * GIB - weights
    if "kv_lora_rank" in config:
        values = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        values = 2 * config["head_dim"] * max(1, config["num_key_value_heads"] // shape.tensor)
    tokens = flag(spec, role, "--max-model-len", config["max_position_embeddings"])
    return room / (2 * values * config["num_hidden_layers"] / shape.pipeline * tokens)


@pytest.mark.parametrize("name", EXAMPLES)
def test_it_fits_and_starts_in_time(name):
    inference, sizes = EXAMPLES[name]
    spec, pods_by_size = inference.spec, Counter()
    assert not find_mistakes(inference)
    for role in filter(spec.desired, Role):
        own = spec.role(role)
        assert longest_prompts_that_fit(spec, sizes, role) >= 2
        assert not (own.parallelism.expert and own.shape.pods > 1)  # across nodes, vLLM's default all-to-all is slow
        downloads = spec.model.scheme == "hf" and not spec.model.cache_claim_name and not spec.engine.env
        if downloads and sizes.gigabytes > 100:
            assert whole_number(own.resources.requests["ephemeral-storage"]) >= sizes.gigabytes * 1e9
        pods_by_size[own.shape.pod_ranks] += spec.desired(role) * own.shape.pods
    on_one_node = min(pods_by_size.total(), NODE_GPUS // min(pods_by_size))
    assert on_one_node * sizes.gigabytes * 1e9 / DOWNLOAD_BYTES_PER_SECOND + COMPILE_SECONDS < MODEL_LOAD_SECONDS


def test_the_arithmetic_refuses_deepseek_with_data_parallel_prefill():
    inference, sizes = EXAMPLES["deepseek-r1/deepseek"]
    decode = inference.spec.decode.model_copy(update={"args": []})
    assert longest_prompts_that_fit(inference.spec.model_copy(update={"prefill": decode}), sizes, Role.PREFILL) < 2

"""Writes a tiny model with random weights for each cache layout. Run it with the engine's Python, and give a folder.

Beside each model goes `reference.json`: what transformers answers to one prompt, to check the lab's kernels against.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<s>", "</s>", "<image>", *(f"w{number}" for number in range(4, 1024))]
CHAT_TEMPLATE = (
    "{% for message in messages %}<s> {% for part in message['content'] %}"
    "{{ '<image>' if part['type'] == 'image' else part['text'] }} {% endfor %}{% endfor %}w4"
)
COMMON = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,  # ten times the usual, so that one wrong key changes the answer
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
IMAGE_PIXELS, PATCH_PIXELS = 48, 8


def configs() -> dict[str, Any]:
    def mamba(groups: int) -> Any:
        state = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": groups}
        no_experts = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128}
        attention = {"position_embedding_type": "rope", "attention_multiplier": 0.25}
        layers = {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2, "mamba_chunk_size": 16}
        return hf.GraniteMoeHybridConfig(**COMMON | state | no_experts | attention | layers)

    experts = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
    routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    routing |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # type: ignore[dict-item]
    latent = {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
    latent |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16)
    window = {"sliding_window": 32, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    vision = {name: COMMON[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    vision |= {"num_hidden_layers": 2, "image_size": IMAGE_PIXELS, "patch_size": PATCH_PIXELS}
    return {
        "dense": hf.LlamaConfig(**COMMON),
        "one-kv-head": hf.LlamaConfig(**COMMON | {"num_key_value_heads": 1}),
        "ngram": hf.LlamaConfig(**COMMON),
        "moe": hf.Qwen3MoeConfig(**COMMON | experts, num_experts=4, head_dim=16),
        "mla": hf.DeepseekV3Config(**COMMON | experts | routing | latent),
        "window": hf.Gemma3TextConfig(**COMMON | window, head_dim=16, query_pre_attn_scalar=16),
        "mamba": mamba(groups=2),
        "mamba-one-group": mamba(groups=1),
        "images": hf.LlavaConfig(
            text_config=hf.LlamaConfig(**COMMON, architectures=["LlamaForCausalLM"]),
            vision_config=hf.CLIPVisionConfig(**vision, hidden_act="gelu"),
            image_token_index=WORDS.index("<image>"),
            tie_word_embeddings=False,
        ),
    }


@torch.no_grad()
def write_model(folder: Path, config: Any) -> None:
    has_images = isinstance(config, hf.LlavaConfig)
    maker = hf.AutoModelForImageTextToText if has_images else hf.AutoModelForCausalLM
    model = maker.from_config(config, attn_implementation="eager").float().eval()
    for name, weights in model.named_parameters():
        if name.endswith("A_log"):
            weights.fill_(-4)  # so that a Mamba state remembers the whole prompt
    if folder.name == "ngram":
        model.lm_head.weight[:4] = model.lm_head.weight[12:] = (
            0  # it then repeats a few words, so that some drafts are right
        )
    model.save_pretrained(folder)
    if has_images:  # vLLM knows the vision tower's weights by the names that published checkpoints have
        file = folder / "model.safetensors"
        renamed = {
            name.replace("vision_tower.", "vision_tower.vision_model."): w for name, w in load_file(file).items()
        }
        save_file(renamed, file)
    _preprocessor(has_images).save_pretrained(folder)

    prompt, answer, logprobs = torch.randint(100, 1000, (150,)).tolist(), list[int](), []
    for _ in range(8):
        logprob, token = model(torch.tensor([prompt + answer]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
        answer.append(token.item())
        logprobs.append(logprob.item())
    (folder / "reference.json").write_text(json.dumps({"prompt": prompt, "tokens": answer, "logprobs": logprobs}))


def _preprocessor(has_images: bool) -> Any:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="w4"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": {"image_token": "<image>"}}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=CHAT_TEMPLATE, **special)
    if not has_images:
        return tokenizer
    pictures = hf.CLIPImageProcessorPil(size={"shortest_edge": IMAGE_PIXELS}, crop_size=IMAGE_PIXELS)
    return hf.LlavaProcessor(
        pictures,
        tokenizer,
        patch_size=PATCH_PIXELS,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=CHAT_TEMPLATE,
    )


def write_adapter(folder: Path, hidden_size: int = 64) -> None:
    """A LoRA adapter for the dense model. It changes the keys and the values, and so the KV cache."""
    rank, targets = 8, ["k_proj", "v_proj"]
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{target}.lora_{half}.weight": torch.randn(shape) * 0.2
        for layer in range(2)
        for target in targets
        for half, shape in {"A": (rank, hidden_size), "B": (32, rank)}.items()
    }
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank, "target_modules": targets}))


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, config in configs().items():
        write_model(Path(sys.argv[1], name), config)
    write_adapter(Path(sys.argv[1], "adapter"))
    write_adapter(Path(sys.argv[1], "adapter-retrained"))
    write_adapter(Path(sys.argv[1], "adapter-of-another-model"), hidden_size=96)

"""DeepSeek-V3."""

from collections.abc import Iterator
from typing import Any

from bridge.table import Config, Entry, Family, Fused, gated_mlp, linear, tensor


def _layer(config: Config, index: int) -> Iterator[Entry]:
    yield from _attention(config, f"layers.{index}.self_attn")
    if index < config["first_k_dense_replace"]:
        yield from gated_mlp(f"layers.{index}.mlp", config["hidden_size"], config["intermediate_size"])
    else:
        yield from _mixture(config, f"layers.{index}.mlp")


def _attention(config: Config, name: str) -> Iterator[Entry]:
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config["attention_bias"]
    content, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
    if q_rank is None:
        yield from linear(f"{name}.q_proj", width, heads * (content + rotary))
    else:
        yield from linear(f"{name}.q_a_proj", width, q_rank, bias)
        yield tensor(f"{name}.q_a_layernorm.weight", q_rank)
        yield from linear(f"{name}.q_b_proj", q_rank, heads * (content + rotary))
    yield from linear(f"{name}.kv_a_proj_with_mqa", width, kv_rank + rotary, bias)
    yield tensor(f"{name}.kv_a_layernorm.weight", kv_rank)
    yield from linear(f"{name}.kv_b_proj", kv_rank, heads * (content + value))
    yield from linear(f"{name}.o_proj", heads * value, width, bias)


def _mixture(config: Config, name: str) -> Iterator[Entry]:
    width, inner, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    yield tensor(f"{name}.gate.weight", experts, width)
    yield tensor(f"{name}.gate.e_score_correction_bias", experts)
    yield from gated_mlp(f"{name}.shared_experts", width, config["n_shared_experts"] * inner)
    for projection, shape, fused in (
        ("gate_proj", (inner, width), Fused(f"model.{name}.experts.gate_up_proj", 0, 2)),
        ("up_proj", (inner, width), Fused(f"model.{name}.experts.gate_up_proj", 1, 2)),
        ("down_proj", (width, inner), Fused(f"model.{name}.experts.down_proj", 0, 1)),
    ):
        keys = tuple(f"model.{name}.experts.{expert}.{projection}.weight" for expert in range(experts))
        yield Entry(f"{name}.experts.{projection}.weight", (experts, *shape), keys, fused)


def _implied(config: Config) -> dict[str, Any]:
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "num_nextn_predict_layers": 0,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",  # transformers takes these two for granted, and vLLM does not
        "topk_method": "noaux_tc",
    }


DEEPSEEK_V3 = Family(
    architecture="DeepseekV3ForCausalLM",
    defaults={
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "initializer_range": 0.02,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "rope_interleave": True,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    layer=_layer,
    implied=_implied,
)

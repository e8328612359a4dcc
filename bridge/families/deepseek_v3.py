"""DeepSeek-V3."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Entry, Family, Fused, Shapes, decoder, gated_mlp, linear, outer_sizes, tensor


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
    for projection, shape, fused in (
        ("gate_proj", (inner, width), Fused(f"model.{name}.experts.gate_up_proj", 0, 2)),
        ("up_proj", (inner, width), Fused(f"model.{name}.experts.gate_up_proj", 1, 2)),
        ("down_proj", (width, inner), Fused(f"model.{name}.experts.down_proj", 0, 1)),
    ):
        keys = tuple(f"model.{name}.experts.{expert}.{projection}.weight" for expert in range(experts))
        yield Entry(f"{name}.experts.{projection}.weight", (experts, *shape), keys, fused)
    yield tensor(f"{name}.gate.weight", experts, width)
    yield tensor(f"{name}.gate.e_score_correction_bias", experts)._replace(trained=False)
    yield from gated_mlp(f"{name}.shared_experts", width, config["n_shared_experts"] * inner)


def _sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    def rows(name: str) -> int | None:
        key = f"layers.0.self_attn.{name}.weight"
        return shapes[key][0] if key in shapes else None

    rank, values = shapes["layers.0.self_attn.kv_b_proj.weight"][1], shapes["layers.0.self_attn.o_proj.weight"][1]
    rotary, content = (rows("kv_a_proj_with_mqa") or 0) - rank, (rows("kv_b_proj") or 0) - values
    heads = ((rows("q_b_proj") or rows("q_proj") or 0) - content) // rotary
    sizes = outer_sizes(shapes)
    sizes |= {"num_attention_heads": heads, "q_lora_rank": rows("q_a_proj"), "kv_lora_rank": rank}
    sizes |= {"qk_rope_head_dim": rotary, "qk_nope_head_dim": content // heads, "v_head_dim": values // heads}
    sizes["attention_bias"] = "layers.0.self_attn.o_proj.bias" in shapes
    dense = sum(f"layers.{index}.mlp.up_proj.weight" in shapes for index in range(sizes["num_hidden_layers"]))
    if dense:
        sizes["intermediate_size"] = shapes["layers.0.mlp.up_proj.weight"][0]
    if dense < sizes["num_hidden_layers"]:
        mlp = f"layers.{dense}.mlp"
        inner = (shapes.get(f"{mlp}.experts.down_proj") or shapes[f"{mlp}.experts.0.down_proj.weight"])[-1]
        sizes |= {"moe_intermediate_size": inner, "n_routed_experts": shapes[f"{mlp}.gate.weight"][0]}
        sizes["n_shared_experts"] = shapes.get(f"{mlp}.shared_experts.up_proj.weight", (0,))[0] // inner
    return sizes | {"first_k_dense_replace": dense}


def _implied(config: Config) -> dict[str, Any]:
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "num_nextn_predict_layers": 0,
        "moe_layer_freq": 1,
        "scoring_func": "sigmoid",  # transformers takes these two for granted, and vLLM does not
        "topk_method": "noaux_tc",
    }


DEEPSEEK_V3 = Family(
    description="DeepSeek-V3 with Hugging Face's keys, as layers.N.self_attn.kv_a_proj_with_mqa",
    architecture="DeepseekV3ForCausalLM",
    marker=".self_attn.kv_a_proj_with_mqa.weight",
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
    table=lambda config: decoder(config, _layer),
    sizes=_sizes,
    required=("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor", "rope_theta", "rms_norm_eps"),
    assumed={"max_position_embeddings": 4096} | {"rope_interleave": True, "norm_topk_prob": True},
    implied=_implied,
)

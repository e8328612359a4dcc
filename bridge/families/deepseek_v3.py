"""DeepSeek-V3, which has multi-head latent attention and, after its first layers, a mixture of experts."""

import functools
from collections.abc import Iterator
from typing import Any

from bridge.families.table import (
    Config,
    Family,
    Fused,
    Shapes,
    TensorSpec,
    decoder,
    gated_mlp,
    infer_basic_sizes,
    linear,
    tensor,
)


def _layer(config: Config, index: int) -> Iterator[TensorSpec]:
    yield from _attention(config, f"layers.{index}.self_attn")
    if index < config["first_k_dense_replace"]:
        yield from gated_mlp(f"layers.{index}.mlp", config["hidden_size"], config["intermediate_size"])
    else:
        yield from _experts(config, f"layers.{index}.mlp")


def _attention(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    heads = config["num_attention_heads"]
    bias = config["attention_bias"]
    q_rank = config["q_lora_rank"]
    kv_rank = config["kv_lora_rank"]
    q_width = heads * (config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
    if q_rank is None:
        yield from linear(f"{name}.q_proj", width, q_width)
    else:
        yield from linear(f"{name}.q_a_proj", width, q_rank, bias)
        yield tensor(f"{name}.q_a_layernorm.weight", q_rank)
        yield from linear(f"{name}.q_b_proj", q_rank, q_width)
    yield from linear(f"{name}.kv_a_proj_with_mqa", width, kv_rank + config["qk_rope_head_dim"], bias)
    yield tensor(f"{name}.kv_a_layernorm.weight", kv_rank)
    yield from linear(f"{name}.kv_b_proj", kv_rank, heads * (config["qk_nope_head_dim"] + config["v_head_dim"]))
    yield from linear(f"{name}.o_proj", heads * config["v_head_dim"], width, bias)


def _experts(config: Config, name: str) -> Iterator[TensorSpec]:
    """Lists a mixture of experts. A file may store the routed experts one by one, or fused as in transformers 5."""
    width = config["hidden_size"]
    inner = config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    for projection, shape, fused in (
        ("gate_proj", (inner, width), Fused(f"model.{name}.experts.gate_up_proj", part=0, parts=2)),
        ("up_proj", (inner, width), Fused(f"model.{name}.experts.gate_up_proj", part=1, parts=2)),
        ("down_proj", (width, inner), Fused(f"model.{name}.experts.down_proj", part=0, parts=1)),
    ):
        keys = tuple(f"model.{name}.experts.{expert}.{projection}.weight" for expert in range(experts))
        yield TensorSpec(f"{name}.experts.{projection}.weight", (experts, *shape), keys, fused)
    yield tensor(f"{name}.gate.weight", experts, width)
    yield tensor(f"{name}.gate.e_score_correction_bias", experts)._replace(trained=False)
    yield from gated_mlp(f"{name}.shared_experts", width, config["n_shared_experts"] * inner)


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = infer_basic_sizes(shapes)
    return sizes | _infer_attention_sizes(shapes) | _infer_mlp_sizes(shapes, sizes["num_hidden_layers"])


def _infer_attention_sizes(shapes: Shapes) -> dict[str, Any]:
    def outputs(projection: str) -> int:
        """Returns the output width of a projection in the first layer, or 0 if the file does not have it."""
        key = f"layers.0.self_attn.{projection}.weight"
        return shapes[key][0] if key in shapes else 0

    kv_rank = shapes["layers.0.self_attn.kv_b_proj.weight"][1]
    rope_head_dim = outputs("kv_a_proj_with_mqa") - kv_rank
    # These three widths are totals over all heads.
    value_width = shapes["layers.0.self_attn.o_proj.weight"][1]
    nope_width = outputs("kv_b_proj") - value_width
    q_width = outputs("q_b_proj") or outputs("q_proj")
    heads = (q_width - nope_width) // rope_head_dim
    return {
        "num_attention_heads": heads,
        "q_lora_rank": outputs("q_a_proj") or None,
        "kv_lora_rank": kv_rank,
        "qk_rope_head_dim": rope_head_dim,
        "qk_nope_head_dim": nope_width // heads,
        "v_head_dim": value_width // heads,
        "attention_bias": "layers.0.self_attn.o_proj.bias" in shapes,
    }


def _infer_mlp_sizes(shapes: Shapes, layer_count: int) -> dict[str, Any]:
    dense_layers = sum(f"layers.{index}.mlp.up_proj.weight" in shapes for index in range(layer_count))
    sizes = {"first_k_dense_replace": dense_layers}
    if dense_layers:
        sizes["intermediate_size"] = shapes["layers.0.mlp.up_proj.weight"][0]
    if dense_layers < layer_count:
        mlp = f"layers.{dense_layers}.mlp"
        down_proj = shapes.get(f"{mlp}.experts.down_proj") or shapes[f"{mlp}.experts.0.down_proj.weight"]
        inner = down_proj[-1]
        shared_width = shapes.get(f"{mlp}.shared_experts.up_proj.weight", (0,))[0]
        sizes["moe_intermediate_size"] = inner
        sizes["n_routed_experts"] = shapes[f"{mlp}.gate.weight"][0]
        sizes["n_shared_experts"] = shared_width // inner
    return sizes


def _extra_hf_fields(config: Config) -> dict[str, Any]:
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "num_nextn_predict_layers": 0,
        "moe_layer_freq": 1,
        # transformers assumes the next two values, but vLLM does not.
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }


DEEPSEEK_V3 = Family(
    description="DeepSeek-V3 with Hugging Face's keys, such as layers.N.self_attn.kv_a_proj_with_mqa",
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
    table=functools.partial(decoder, layer=_layer),
    infer_sizes=_infer_sizes,
    required=("num_experts_per_tok", "n_group", "topk_group", "routed_scaling_factor", "rope_theta", "rms_norm_eps"),
    assumed={"max_position_embeddings": 4096, "rope_interleave": True, "norm_topk_prob": True},
    config_is_borrowed=True,
    extra_hf_fields=_extra_hf_fields,
)

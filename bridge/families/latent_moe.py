"""A simplified DeepSeek. Its latents have no norm, its RoPE spans all heads, and its routing bias is trained."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Family, Shapes, TensorSpec, count_modules, infer_basic_sizes, linear, tensor


def _table(config: Config) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    yield _unprefixed("embed_tokens.weight", config["vocab_size"], width)
    for index in range(config["num_hidden_layers"]):
        yield from _attention(config, f"layers.{index}.self_attn")
        yield _unprefixed(f"layers.{index}.input_layernorm.weight", width)
        yield from _experts(config, f"layers.{index}.mlp")
        yield _unprefixed(f"layers.{index}.post_attention_layernorm.weight", width)
    yield _unprefixed("norm.weight", width)
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, config["vocab_size"])


def _unprefixed(name: str, *shape: int) -> TensorSpec:
    """Describes a tensor whose key is its name, without Hugging Face's `model.` prefix."""
    return tensor(name, *shape, key=name)


def _attention(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    kv_rank = config["kv_lora_rank"]
    q_rank = config["q_lora_rank"]
    yield from linear(f"{name}.kv_a_proj", width, kv_rank, key=f"{name}.kv_proj_D")
    yield from linear(f"{name}.q_a_proj", width, q_rank, key=f"{name}.q_proj_D")
    yield from linear(f"{name}.k_b_proj", kv_rank, width // 2, key=f"{name}.k_proj_U")
    yield from linear(f"{name}.v_b_proj", kv_rank, width, key=f"{name}.v_proj_U")
    yield from linear(f"{name}.q_b_proj", q_rank, width // 2, key=f"{name}.q_proj_U")
    yield from linear(f"{name}.k_rotary_proj", width, width // 2, key=f"{name}.rope_k")
    yield from linear(f"{name}.q_rotary_proj", q_rank, width // 2, key=f"{name}.rope_q")
    yield from linear(f"{name}.o_proj", width, width, key=f"{name}.o_proj")


def _experts(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    inner = config["moe_intermediate_size"]
    routed = config["n_routed_experts"]
    shared = config["n_shared_experts"]
    yield tensor(f"{name}.gate.bias", routed, key=f"{name}.moe.routing_bias")
    if shared:  # jaxlm concatenates the shared experts into one wide expert
        for projection, shape, axis in (
            ("gate_proj", (shared * inner, width), 0),
            ("up_proj", (shared * inner, width), 0),
            ("down_proj", (width, shared * inner), 1),
        ):
            keys = tuple(f"{name}.moe.shared_experts.{n}.{projection}.weight" for n in range(shared))
            yield TensorSpec(f"{name}.shared_experts.{projection}.weight", shape, keys, axis=axis)
    for projection, shape in (
        ("gate_proj", (inner, width)),
        ("up_proj", (inner, width)),
        ("down_proj", (width, inner)),
    ):
        keys = tuple(f"{name}.moe.routed_experts.{n}.{projection}.weight" for n in range(routed))
        yield TensorSpec(f"{name}.experts.{projection}.weight", (routed, *shape), keys)
    yield tensor(f"{name}.gate.weight", routed, width, key=f"{name}.moe.routing_fn.weight")


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    return infer_basic_sizes(shapes) | {
        "kv_lora_rank": shapes["layers.0.self_attn.kv_proj_D.weight"][0],
        "q_lora_rank": shapes["layers.0.self_attn.q_proj_D.weight"][0],
        "moe_intermediate_size": shapes["layers.0.mlp.moe.routed_experts.0.up_proj.weight"][0],
        "n_routed_experts": count_modules(shapes, "layers.0.mlp.moe.routed_experts"),
        "n_shared_experts": count_modules(shapes, "layers.0.mlp.moe.shared_experts"),
    }


LATENT_MOE = Family(
    description="a simplified DeepSeek, with keys such as layers.N.self_attn.kv_proj_D",
    architecture=None,
    marker=".self_attn.kv_proj_D.weight",
    defaults={
        "vocab_size": 49152,
        "hidden_size": 576,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
        "q_lora_rank": 144,
        "kv_lora_rank": 144,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
    },
    table=_table,
    infer_sizes=_infer_sizes,
    required=("num_attention_heads", "num_experts_per_tok"),
    assumed={"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "max_position_embeddings": 2048},
    config_is_borrowed=True,
)

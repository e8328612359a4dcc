"""A simplified DeepSeek: latents with no norm, RoPE across the heads, and a trained routing bias."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Entry, Family, Shapes, linear, numbered, outer_sizes, tensor


def _table(config: Config) -> Iterator[Entry]:
    width, vocab = config["hidden_size"], config["vocab_size"]
    kv_rank, q_rank = config["kv_lora_rank"], config["q_lora_rank"]
    yield tensor("embed_tokens.weight", vocab, width, key="embed_tokens.weight")
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        for name, key, inputs, outputs in (
            ("kv_a_proj", "kv_proj_D", width, kv_rank),
            ("q_a_proj", "q_proj_D", width, q_rank),
            ("k_b_proj", "k_proj_U", kv_rank, width // 2),
            ("v_b_proj", "v_proj_U", kv_rank, width),
            ("q_b_proj", "q_proj_U", q_rank, width // 2),
            ("k_rotary_proj", "rope_k", width, width // 2),
            ("q_rotary_proj", "rope_q", q_rank, width // 2),
            ("o_proj", "o_proj", width, width),
        ):
            yield from linear(f"{layer}.self_attn.{name}", inputs, outputs, key=f"{layer}.self_attn.{key}")
        norm = f"{layer}.input_layernorm.weight"
        yield tensor(norm, width, key=norm)
        yield from _mixture(config, f"{layer}.mlp")
        norm = f"{layer}.post_attention_layernorm.weight"
        yield tensor(norm, width, key=norm)
    yield tensor("norm.weight", width, key="norm.weight")
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, vocab)


def _mixture(config: Config, name: str) -> Iterator[Entry]:
    width, inner = config["hidden_size"], config["moe_intermediate_size"]
    routed, shared = config["n_routed_experts"], config["n_shared_experts"]
    projections = (("gate_proj", (inner, width), 0), ("up_proj", (inner, width), 0), ("down_proj", (width, inner), 1))
    yield tensor(f"{name}.gate.bias", routed, key=f"{name}.moe.routing_bias")
    for projection, _, axis in projections if shared else ():  # side by side, they are one wide expert
        keys = tuple(f"{name}.moe.shared_experts.{n}.{projection}.weight" for n in range(shared))
        shape = (width, shared * inner) if axis else (shared * inner, width)
        yield Entry(f"{name}.shared_experts.{projection}.weight", shape, keys, axis=axis)
    for projection, shape, _ in projections:
        keys = tuple(f"{name}.moe.routed_experts.{n}.{projection}.weight" for n in range(routed))
        yield Entry(f"{name}.experts.{projection}.weight", (routed, *shape), keys)
    yield tensor(f"{name}.gate.weight", routed, width, key=f"{name}.moe.routing_fn.weight")


def _sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    return outer_sizes(shapes) | {
        "kv_lora_rank": shapes["layers.0.self_attn.kv_proj_D.weight"][0],
        "q_lora_rank": shapes["layers.0.self_attn.q_proj_D.weight"][0],
        "moe_intermediate_size": shapes["layers.0.mlp.moe.routed_experts.0.up_proj.weight"][0],
        "n_routed_experts": numbered(shapes, "layers.0.mlp.moe.routed_experts"),
        "n_shared_experts": numbered(shapes, "layers.0.mlp.moe.shared_experts"),
    }


LATENT_MOE = Family(
    description="a simplified DeepSeek, as layers.N.self_attn.kv_proj_D",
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
    sizes=_sizes,
    required=("num_attention_heads", "num_experts_per_tok"),
    assumed={"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "max_position_embeddings": 2048},
)

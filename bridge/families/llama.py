"""Llama and SmolLM2."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import Config, Entry, Family, Shapes, decoder, gated_mlp, linear, outer_sizes, tensor


def layer(config: Config, index: int, qkv_bias: bool = False, qk_norm: str | None = None) -> Iterator[Entry]:
    """`qk_norm` spans a `head`, or the whole `width`."""
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config.get("attention_bias", False)
    size, name = head_size(config), f"layers.{index}.self_attn"
    widths = {"q": heads * size} | dict.fromkeys("kv", (config["num_key_value_heads"] or heads) * size)
    for part, outputs in widths.items():
        yield from linear(f"{name}.{part}_proj", width, outputs, bias or qkv_bias)
    yield from linear(f"{name}.o_proj", heads * size, width, bias)
    for part in "qk" if qk_norm else "":
        yield tensor(f"{name}.{part}_norm.weight", size if qk_norm == "head" else widths[part])
    yield from gated_mlp(f"layers.{index}.mlp", width, config["intermediate_size"], config.get("mlp_bias", False))


def head_size(config: Config) -> int:
    return config["head_dim"] or config["hidden_size"] // config["num_attention_heads"]


def _sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    queries, keys = (shapes[f"layers.0.self_attn.{name}_proj.weight"][0] for name in "qk")
    sizes = outer_sizes(shapes) | {
        "intermediate_size": shapes["layers.0.mlp.up_proj.weight"][0],
        "attention_bias": "layers.0.self_attn.o_proj.bias" in shapes,
        "mlp_bias": "layers.0.mlp.up_proj.bias" in shapes,
    }
    pairs = next((shape[0] for key, shape in shapes.items() if key.endswith(".inv_freq")), 0)
    normed = shapes.get("layers.0.self_attn.q_norm.weight", (queries,))[0]
    size = 2 * pairs or (normed if normed < queries else known.get("head_dim"))
    if heads := queries // size if size else known.get("num_attention_heads"):
        sizes |= {"num_attention_heads": heads, "num_key_value_heads": max(keys * heads // queries, 1)}
        sizes |= {"head_dim": queries // heads} if queries != sizes["hidden_size"] else {}
    return sizes


LLAMA = Family(
    description="Llama and SmolLM2 with Hugging Face's keys, as layers.N.self_attn.k_proj",
    architecture="LlamaForCausalLM",
    marker="layers.0.self_attn.k_proj.weight",
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": None,
        "head_dim": None,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "mlp_bias": False,
        "initializer_range": 0.02,
    },
    table=lambda config: decoder(config, layer),
    sizes=_sizes,
    required=("num_attention_heads", "rope_theta", "rms_norm_eps"),
    assumed={"max_position_embeddings": 2048},
)

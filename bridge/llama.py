"""Llama and SmolLM2."""

from collections.abc import Iterator

from bridge.table import Config, Entry, Family, gated_mlp, linear


def _layer(config: Config, index: int) -> Iterator[Entry]:
    width, heads, bias = config["hidden_size"], config["num_attention_heads"], config["attention_bias"]
    size = config["head_dim"] or width // heads
    kv_heads = config["num_key_value_heads"] or heads
    yield from linear(f"layers.{index}.self_attn.q_proj", width, heads * size, bias)
    yield from linear(f"layers.{index}.self_attn.k_proj", width, kv_heads * size, bias)
    yield from linear(f"layers.{index}.self_attn.v_proj", width, kv_heads * size, bias)
    yield from linear(f"layers.{index}.self_attn.o_proj", heads * size, width, bias)
    yield from gated_mlp(f"layers.{index}.mlp", width, config["intermediate_size"], config["mlp_bias"])


LLAMA = Family(
    architecture="LlamaForCausalLM",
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
    layer=_layer,
)

"""GPT-NeoX, which is Pythia's architecture. It fuses the query, key and value projections head by head."""

from collections.abc import Iterator
from typing import Any

from bridge.families.table import (
    Config,
    Family,
    Shapes,
    TensorSpec,
    fused_qkv,
    infer_basic_sizes,
    layer_norm,
    linear,
    tensor,
)


def _table(config: Config) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    heads = config["num_attention_heads"]
    bias = config["attention_bias"]
    yield tensor("embed_tokens.weight", config["vocab_size"], width, key="gpt_neox.embed_in.weight")
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        key = f"gpt_neox.{layer}"
        yield from layer_norm(f"{layer}.input_layernorm", width, key=f"{key}.input_layernorm")
        yield from layer_norm(f"{layer}.post_attention_layernorm", width, key=f"{key}.post_attention_layernorm")
        yield from fused_qkv(f"{layer}.self_attn", width, f"{key}.attention.query_key_value", bias=bias, groups=heads)
        yield from linear(f"{layer}.self_attn.o_proj", width, width, bias, key=f"{key}.attention.dense")
        yield from linear(f"{layer}.mlp.up_proj", width, inner, bias=True, key=f"{key}.mlp.dense_h_to_4h")
        yield from linear(f"{layer}.mlp.down_proj", inner, width, bias=True, key=f"{key}.mlp.dense_4h_to_h")
    yield from layer_norm("norm", width, key="gpt_neox.final_layer_norm")
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, config["vocab_size"])


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    return infer_basic_sizes(shapes) | {
        "intermediate_size": shapes["layers.0.mlp.dense_h_to_4h.weight"][0],
        "attention_bias": "layers.0.attention.dense.bias" in shapes,
    }


GPT_NEOX = Family(
    description="GPT-NeoX and Pythia, with keys such as layers.N.attention.query_key_value",
    architecture="GPTNeoXForCausalLM",
    marker="layers.0.attention.query_key_value.weight",
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "initializer_range": 0.02,
        "dropout": 0.0,
        "partial_rotary_factor": 0.25,
        "use_parallel_residual": True,
    },
    table=_table,
    infer_sizes=_infer_sizes,
    required=("num_attention_heads", "partial_rotary_factor", "use_parallel_residual", "rope_theta"),
    assumed={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5},
    activations=("gelu",),
    keys_in_files={"lm_head.weight": "embed_out.weight"},
    hf_names={
        "rms_norm_eps": "layer_norm_eps",
        "dropout": "hidden_dropout",
        "partial_rotary_factor": "rotary_pct",
        "rope_theta": "rotary_emb_base",
    },
    finish_hf_config=lambda hf: hf | {"rotary_emb_base": hf["rope_theta"]},
)

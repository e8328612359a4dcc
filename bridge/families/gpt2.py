"""GPT-2, which stores its matrices as (inputs, outputs) and fuses the query, key and value projections."""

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
    yield tensor("embed_tokens.weight", config["vocab_size"], width, key="transformer.wte.weight")
    yield tensor("embed_positions.weight", config["max_position_embeddings"], width, key="transformer.wpe.weight")
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        block = f"transformer.h.{index}"
        yield from layer_norm(f"{layer}.input_layernorm", width, key=f"{block}.ln_1")
        yield from fused_qkv(f"{layer}.self_attn", width, key=f"{block}.attn.c_attn", transposed=True)
        yield from _conv1d(f"{layer}.self_attn.o_proj", width, width, key=f"{block}.attn.c_proj")
        yield from layer_norm(f"{layer}.post_attention_layernorm", width, key=f"{block}.ln_2")
        yield from _conv1d(f"{layer}.mlp.up_proj", width, inner, key=f"{block}.mlp.c_fc")
        yield from _conv1d(f"{layer}.mlp.down_proj", inner, width, key=f"{block}.mlp.c_proj")
    yield from layer_norm("norm", width, key="transformer.ln_f")
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, config["vocab_size"])


def _conv1d(name: str, inputs: int, outputs: int, key: str) -> Iterator[TensorSpec]:
    """Lists the tensors of transformers' `Conv1D`, which is a linear layer with a transposed weight."""
    for spec in linear(name, inputs, outputs, bias=True, key=key):
        yield spec._replace(transposed=True)


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    return infer_basic_sizes(shapes, layers="h") | {
        "intermediate_size": shapes["h.0.mlp.c_fc.bias"][0],
        "max_position_embeddings": shapes["wpe.weight"][0],
    }


GPT2 = Family(
    description="GPT-2 with Hugging Face's keys, such as h.N.attn.c_attn",
    architecture="GPT2LMHeadModel",
    marker="h.0.attn.c_attn.weight",
    defaults={
        "vocab_size": 50257,
        "hidden_size": 768,
        "intermediate_size": None,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
        "dropout": 0.1,
        "embd_pdrop": 0.1,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    },
    table=_table,
    infer_sizes=_infer_sizes,
    required=("num_attention_heads",),
    assumed={"rms_norm_eps": 1e-5, "dropout": 0.0, "embd_pdrop": 0.0},
    activations=("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    rotary=False,
    hf_names={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "activation_function",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
    },
    read_hf_fields=lambda hf: {"intermediate_size": hf["intermediate_size"] or 4 * hf["hidden_size"]},
    extra_hf_fields=lambda config: {"attention_dropout": 0.0},
)

"""A GPT with rotary positions and LayerNorm on the output of each branch (arXiv 2403.13638)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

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
    yield tensor("embed_tokens.weight", config["vocab_size"], width, key="tok_embedding.weight")
    for index in range(config["num_hidden_layers"]):
        layer = f"layers.{index}"
        block = f"blocks.{index}"
        yield from fused_qkv(f"{layer}.self_attn", width, key=f"{block}.multiheaded_attn.c_attn")
        yield from linear(f"{layer}.self_attn.o_proj", width, width, bias=True, key=f"{block}.multiheaded_attn.c_proj")
        yield from linear(f"{layer}.mlp.up_proj", width, inner, bias=True, key=f"{block}.ffn.ffn.0")
        yield from linear(f"{layer}.mlp.down_proj", inner, width, bias=True, key=f"{block}.ffn.ffn.2")
        yield from layer_norm(f"{layer}.post_attention_layernorm", width, key=f"{block}.layernorm1")
        yield from layer_norm(f"{layer}.post_feedforward_layernorm", width, key=f"{block}.layernorm2")
    yield from linear("lm_head", width, config["vocab_size"], bias=True)


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = infer_basic_sizes(shapes, embedding="tok_embedding.weight", layers="blocks")
    sizes["tie_word_embeddings"] = False
    sizes["intermediate_size"] = shapes["blocks.0.ffn.ffn.0.weight"][0]
    frequencies = shapes.get("blocks.0.multiheaded_attn.rope.inv_freq")
    if frequencies:
        head_size = 2 * frequencies[0]
        sizes["num_attention_heads"] = sizes["hidden_size"] // head_size
    return sizes


def _rope_buffers(config: Config) -> dict[str, np.ndarray]:
    head_size = config["hidden_size"] // config["num_attention_heads"]
    frequencies = (config["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)).astype(np.float32)
    return {f"blocks.{n}.multiheaded_attn.rope.inv_freq": frequencies for n in range(config["num_hidden_layers"])}


GPT_ROPE = Family(
    description="a GPT with rotary positions, with keys such as blocks.N.multiheaded_attn.c_attn",
    architecture=None,
    marker=".multiheaded_attn.c_attn.weight",
    defaults={
        "vocab_size": 56000,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "dropout": 0.0,
        "initializer_range": 0.02,
    },
    table=_table,
    infer_sizes=_infer_sizes,
    required=("num_attention_heads",),
    assumed={"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "max_position_embeddings": 4096, "dropout": 0.0},
    config_is_borrowed=True,
    buffers=_rope_buffers,
    activations=("gelu",),
)

"""A GPT with rotary positions, whose LayerNorms sit on the branches' outputs (arXiv 2403.13638)."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bridge.families.table import Config, Entry, Family, Fused, Shapes, linear, outer_sizes, tensor


def _table(config: Config) -> Iterator[Entry]:
    width, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    yield tensor("embed_tokens.weight", vocab, width, key="tok_embedding.weight")
    for index in range(config["num_hidden_layers"]):
        name, block = f"layers.{index}", f"blocks.{index}"
        for kind, shape in (("weight", (width, width)), ("bias", (width,))):
            for part, projection in enumerate("qkv"):
                fused = Fused(f"{block}.multiheaded_attn.c_attn.{kind}", part, 3)
                yield Entry(f"{name}.self_attn.{projection}_proj.{kind}", shape, (), fused)
        yield from linear(f"{name}.self_attn.o_proj", width, width, True, f"{block}.multiheaded_attn.c_proj")
        yield from linear(f"{name}.mlp.up_proj", width, inner, True, f"{block}.ffn.ffn.0")
        yield from linear(f"{name}.mlp.down_proj", inner, width, True, f"{block}.ffn.ffn.2")
        for norm, key in (("post_attention_layernorm", "layernorm1"), ("post_feedforward_layernorm", "layernorm2")):
            yield from (
                tensor(f"{name}.{norm}.{kind}", width, key=f"{block}.{key}.{kind}") for kind in ("weight", "bias")
            )
    yield from linear("lm_head", width, vocab, bias=True)


def _sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = outer_sizes(shapes, "tok_embedding.weight", "blocks") | {"tie_word_embeddings": False}
    if pairs := shapes.get("blocks.0.multiheaded_attn.rope.inv_freq"):
        sizes["num_attention_heads"] = sizes["hidden_size"] // (2 * pairs[0])
    return sizes | {"intermediate_size": shapes["blocks.0.ffn.ffn.0.weight"][0]}


def _buffers(config: Config) -> dict[str, np.ndarray]:
    size = config["hidden_size"] // config["num_attention_heads"]
    frequencies = (config["rope_theta"] ** -(np.arange(0, size, 2) / size)).astype(np.float32)
    return {f"blocks.{n}.multiheaded_attn.rope.inv_freq": frequencies for n in range(config["num_hidden_layers"])}


GPT_ROPE = Family(
    description="a GPT with rotary positions, as blocks.N.multiheaded_attn.c_attn",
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
    sizes=_sizes,
    required=("num_attention_heads",),
    assumed={"rms_norm_eps": 1e-5, "rope_theta": 10000.0, "max_position_embeddings": 4096, "dropout": 0.0},
    buffers=_buffers,
    activations=("gelu",),
)

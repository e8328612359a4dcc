"""LFM2 and LFM2.5. In jaxlm, their attention, MLP and norms have Llama's names."""

import math
from collections.abc import Iterator
from typing import Any

from bridge.families.layers import FULL, head_fields, head_size, infer_heads, kv_heads, read_pattern, repeat_for_layers
from bridge.families.table import Config, Family, Shapes, TensorSpec, infer_basic_sizes, linear, tensor

CONV = "conv"


def _layer_types(config: Config) -> list[str]:
    return repeat_for_layers(config["layer_types"] or (CONV, CONV, FULL), config)


def _table(config: Config) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    inner = config["intermediate_size"]
    yield tensor("embed_tokens.weight", config["vocab_size"], width)
    for index, layer_type in enumerate(_layer_types(config)):
        layer = f"layers.{index}"
        if layer_type == CONV:
            yield from _short_conv(config, f"{layer}.conv")
        else:
            yield from _attention(config, f"{layer}.self_attn")
        yield from linear(f"{layer}.mlp.gate_proj", width, inner, key=f"model.{layer}.feed_forward.w1")
        yield from linear(f"{layer}.mlp.up_proj", width, inner, key=f"model.{layer}.feed_forward.w3")
        yield from linear(f"{layer}.mlp.down_proj", inner, width, key=f"model.{layer}.feed_forward.w2")
        yield tensor(f"{layer}.input_layernorm.weight", width, key=f"model.{layer}.operator_norm.weight")
        yield tensor(f"{layer}.post_attention_layernorm.weight", width, key=f"model.{layer}.ffn_norm.weight")
    yield tensor("norm.weight", width, key="model.embedding_norm.weight")  # despite its key, it is the final norm
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", width, config["vocab_size"])


def _short_conv(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    bias = config["conv_bias"]
    yield tensor(f"{name}.conv.weight", width, 1, config["conv_L_cache"])
    if bias:
        yield tensor(f"{name}.conv.bias", width)
    yield from linear(f"{name}.in_proj", width, 3 * width, bias)
    yield from linear(f"{name}.out_proj", width, width, bias)


def _attention(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    q_width = config["num_attention_heads"] * head_size(config)
    kv_width = kv_heads(config) * head_size(config)
    yield from linear(f"{name}.q_proj", width, q_width)
    yield from linear(f"{name}.k_proj", width, kv_width)
    yield from linear(f"{name}.v_proj", width, kv_width)
    yield from linear(f"{name}.o_proj", q_width, width, key=f"model.{name}.out_proj")
    yield tensor(f"{name}.q_norm.weight", head_size(config), key=f"model.{name}.q_layernorm.weight")
    yield tensor(f"{name}.k_norm.weight", head_size(config), key=f"model.{name}.k_layernorm.weight")


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = infer_basic_sizes(shapes)
    layers = range(sizes["num_hidden_layers"])
    types = [CONV if f"layers.{index}.conv.conv.weight" in shapes else FULL for index in layers]
    sizes |= infer_heads(shapes, types, output="out_proj", query_norm="q_layernorm") | {
        "layer_types": types,
        "intermediate_size": shapes["layers.0.feed_forward.w1.weight"][0],
        "block_auto_adjust_ff_dim": False,
    }
    if CONV in types:
        conv = f"layers.{types.index(CONV)}.conv.conv"
        sizes |= {"conv_L_cache": shapes[f"{conv}.weight"][2], "conv_bias": f"{conv}.bias" in shapes}
    return sizes


def _read_fields(hf: Config) -> dict[str, Any]:
    attending = hf.get("full_attn_idxs")
    layers = range(hf["num_hidden_layers"])
    default_types = [FULL if attending is None or index in attending else CONV for index in layers]
    return {
        "layer_types": read_pattern(hf, "layer_types", default_types),
        "intermediate_size": _read_mlp_width(hf),
        "tie_word_embeddings": hf.get("tie_embedding", hf["tie_word_embeddings"]),
    }


def _read_mlp_width(hf: Config) -> int:
    """A config usually states a nominal width, from which transformers derives the real one."""
    width = hf.get("block_ff_dim", hf["intermediate_size"])
    if not hf.get("block_auto_adjust_ff_dim", True):
        return width
    width = int(2 * width / 3)
    multiplier = hf.get("block_ffn_dim_multiplier", 1.0)
    if multiplier is None:
        return width
    multiple = hf.get("block_multiple_of", 256)
    return multiple * math.ceil(int(multiplier * width) / multiple)


def _extra_fields(config: Config) -> dict[str, Any]:
    return head_fields(config) | {
        "layer_types": _layer_types(config),
        "block_dim": config["hidden_size"],  # vLLM reads these two
        "conv_dim": config["hidden_size"],
        "block_ff_dim": config["intermediate_size"],
        "block_auto_adjust_ff_dim": False,
    }


LFM2 = Family(
    description="LFM2, with keys such as layers.N.operator_norm",
    architecture="Lfm2ForCausalLM",
    marker="layers.0.operator_norm.weight",
    defaults={
        "vocab_size": 65536,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": None,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "initializer_range": 0.02,
        "layer_types": (),
        "conv_L_cache": 3,
        "conv_bias": False,
    },
    table=_table,
    infer_sizes=_infer_sizes,
    required=("rope_theta", "rms_norm_eps"),
    assumed={"max_position_embeddings": 128000},
    default_rope_theta=1e6,
    hf_names={"rms_norm_eps": "norm_eps"},
    read_hf_fields=_read_fields,
    extra_hf_fields=_extra_fields,
)

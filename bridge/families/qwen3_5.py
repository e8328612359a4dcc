"""Qwen3.5's text model. Releases hold it together with a vision encoder and a module for multi-token prediction."""

import functools
from collections.abc import Iterator
from typing import Any

from bridge.families.layers import (
    FULL,
    every_nth_layer,
    head_fields,
    head_size,
    infer_heads,
    kv_heads,
    read_pattern,
    repeat_for_layers,
)
from bridge.families.table import (
    Config,
    Family,
    Shapes,
    TensorSpec,
    decoder,
    gated_mlp,
    infer_basic_sizes,
    linear,
    tensor,
)

LINEAR = "linear_attention"


def _layer_types(config: Config) -> list[str]:
    return repeat_for_layers(config["layer_types"] or (LINEAR, LINEAR, LINEAR, FULL), config)


def _layer(config: Config, index: int) -> Iterator[TensorSpec]:
    if _layer_types(config)[index] == LINEAR:
        yield from _delta_net(config, f"layers.{index}.linear_attn")
    else:
        yield from _gated_attention(config, f"layers.{index}.self_attn")
    yield from gated_mlp(f"layers.{index}.mlp", config["hidden_size"], config["intermediate_size"])


def _delta_net(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    value_heads = config["linear_num_value_heads"]
    value_width = value_heads * config["linear_value_head_dim"]
    qkv_width = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + value_width
    yield tensor(f"{name}.dt_bias", value_heads)
    yield tensor(f"{name}.A_log", value_heads)
    yield tensor(f"{name}.conv1d.weight", qkv_width, 1, config["linear_conv_kernel_dim"])
    yield tensor(f"{name}.norm.weight", config["linear_value_head_dim"])
    yield from linear(f"{name}.out_proj", value_width, width)
    yield from linear(f"{name}.in_proj_qkv", width, qkv_width)
    yield from linear(f"{name}.in_proj_z", width, value_width)
    yield from linear(f"{name}.in_proj_b", width, value_heads)
    yield from linear(f"{name}.in_proj_a", width, value_heads)


def _gated_attention(config: Config, name: str) -> Iterator[TensorSpec]:
    width = config["hidden_size"]
    bias = config["attention_bias"]
    q_width = config["num_attention_heads"] * head_size(config)
    kv_width = kv_heads(config) * head_size(config)
    yield from linear(f"{name}.q_proj", width, 2 * q_width, bias)
    yield from linear(f"{name}.k_proj", width, kv_width, bias)
    yield from linear(f"{name}.v_proj", width, kv_width, bias)
    yield from linear(f"{name}.o_proj", q_width, width, bias)
    yield tensor(f"{name}.q_norm.weight", head_size(config))
    yield tensor(f"{name}.k_norm.weight", head_size(config))


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = infer_basic_sizes(shapes)
    layers = range(sizes["num_hidden_layers"])
    types = [LINEAR if f"layers.{index}.linear_attn.A_log" in shapes else FULL for index in layers]
    delta_net = f"layers.{types.index(LINEAR)}.linear_attn"
    qkv_width, _, taps = shapes[f"{delta_net}.conv1d.weight"]
    (value_heads,) = shapes[f"{delta_net}.A_log"]
    (value_size,) = shapes[f"{delta_net}.norm.weight"]
    sizes |= infer_heads(shapes, types, output="o_proj", query_norm="q_norm") | {
        "layer_types": types,
        "intermediate_size": shapes["layers.0.mlp.up_proj.weight"][0],
        "attention_bias": any(key.endswith("self_attn.o_proj.bias") for key in shapes),
        "linear_conv_kernel_dim": taps,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_size,
    }
    if known.get("linear_key_head_dim"):
        key_width = (qkv_width - value_heads * value_size) // 2
        sizes["linear_num_key_heads"] = key_width // known["linear_key_head_dim"]
    return sizes


def _read_fields(hf: Config) -> dict[str, Any]:
    default_types = every_nth_layer(hf.get("full_attention_interval", 4), hf, nth=FULL, others=LINEAR)
    return {"layer_types": read_pattern(hf, "layer_types", default_types)}


QWEN3_5 = Family(
    description="Qwen3.5, with keys such as layers.N.linear_attn.A_log",
    architecture="Qwen3_5ForCausalLM",
    marker="linear_attn.in_proj_qkv.weight",
    defaults={
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "attention_bias": False,
        "initializer_range": 0.02,
        "layer_types": (),
        "partial_rotary_factor": 0.25,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    table=functools.partial(decoder, layer=_layer),
    infer_sizes=_infer_sizes,
    required=("rope_theta", "rms_norm_eps", "partial_rotary_factor", "linear_key_head_dim"),
    assumed={"max_position_embeddings": 32768},
    left_out_parts={"visual.": "the vision encoder", "mtp.": "the module for multi-token prediction"},
    ignored_fields=("mrope_section",),  # it divides RoPE among an image's axes, and text has one position on all
    read_hf_fields=_read_fields,
    extra_hf_fields=lambda config: head_fields(config) | {"layer_types": _layer_types(config)},
)

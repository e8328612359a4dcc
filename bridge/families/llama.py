"""Llama (which includes SmolLM2), and its close relatives: Mistral, Qwen, SmolLM3, OLMo 2 and Gemma 3."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.errors import BridgeError
from bridge.families.layers import (
    FULL,
    SLIDING,
    every_nth_layer,
    head_fields,
    head_size,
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

# Llama


def _layer(config: Config, index: int, qkv_bias: bool = False, qk_norm: str | None = None) -> Iterator[TensorSpec]:
    yield from attention(config, index, qkv_bias, qk_norm)
    has_bias = config.get("mlp_bias", False)
    yield from gated_mlp(f"layers.{index}.mlp", config["hidden_size"], config["intermediate_size"], has_bias)


def attention(config: Config, index: int, qkv_bias: bool = False, qk_norm: str | None = None) -> Iterator[TensorSpec]:
    """`qk_norm` is "head" if queries and keys are normalised per head, and "width" if across all heads together."""
    name = f"layers.{index}.self_attn"
    width = config["hidden_size"]
    bias = config.get("attention_bias", False)
    q_width = config["num_attention_heads"] * head_size(config)
    kv_width = kv_heads(config) * head_size(config)
    yield from linear(f"{name}.q_proj", width, q_width, bias or qkv_bias)
    yield from linear(f"{name}.k_proj", width, kv_width, bias or qkv_bias)
    yield from linear(f"{name}.v_proj", width, kv_width, bias or qkv_bias)
    yield from linear(f"{name}.o_proj", q_width, width, bias)
    if qk_norm:
        yield tensor(f"{name}.q_norm.weight", head_size(config) if qk_norm == "head" else q_width)
        yield tensor(f"{name}.k_norm.weight", head_size(config) if qk_norm == "head" else kv_width)


def _infer_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    sizes = infer_attention_sizes(shapes, known) | infer_basic_sizes(shapes)
    return sizes | {
        "intermediate_size": shapes["layers.0.mlp.up_proj.weight"][0],
        "mlp_bias": "layers.0.mlp.up_proj.bias" in shapes,
    }


def infer_attention_sizes(shapes: Shapes, known: Config) -> dict[str, Any]:
    q_width, width = shapes["layers.0.self_attn.q_proj.weight"]
    kv_width = shapes["layers.0.self_attn.k_proj.weight"][0]
    sizes: dict[str, Any] = {"attention_bias": "layers.0.self_attn.o_proj.bias" in shapes}
    size = _infer_head_size(shapes, q_width) or known.get("head_dim")
    heads = q_width // size if size else known.get("num_attention_heads")
    if heads:
        sizes["num_attention_heads"] = heads
        sizes["num_key_value_heads"] = max(kv_width * heads // q_width, 1)
        if q_width != width:
            sizes["head_dim"] = q_width // heads
    return sizes


def _infer_head_size(shapes: Shapes, q_width: int) -> int | None:
    """Reads the size of a head from stored RoPE frequencies or from a per-head query norm, if there is either."""
    frequency_count = next((shape[0] for key, shape in shapes.items() if key.endswith(".inv_freq")), 0)
    if frequency_count:
        return 2 * frequency_count
    q_norm = shapes.get("layers.0.self_attn.q_norm.weight")
    if q_norm is not None and q_norm[0] < q_width:
        return q_norm[0]
    return None


LLAMA = Family(
    description="Llama and SmolLM2 with Hugging Face's keys, such as layers.N.self_attn.k_proj",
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
    table=functools.partial(decoder, layer=_layer),
    infer_sizes=_infer_sizes,
    required=("num_attention_heads", "rope_theta", "rms_norm_eps"),
    assumed={"max_position_embeddings": 2048},
    config_is_borrowed=True,
)


# What the relatives share

_RELATIVE = LLAMA._replace(config_is_borrowed=False)
_DEFAULTS_WITHOUT_BIASES = {name: value for name, value in LLAMA.defaults.items() if not name.endswith("_bias")}


def _read_windows(hf: Config, window: int | None, default_types: Sequence[str]) -> dict[str, Any]:
    """Returns jaxlm's `sliding_window` and `layer_types`. Both are empty if no layer has a window."""
    types = read_pattern(hf, "layer_types", default_types if window else [FULL])
    if set(types) == {FULL}:
        return {"sliding_window": None, "layer_types": ()}
    return {"sliding_window": window, "layer_types": types}


def _list_layer_types(config: Config, default_types: Sequence[str] = (SLIDING,)) -> list[str]:
    """Expands jaxlm's `layer_types` pattern to the per-layer list that transformers expects."""
    if not config["sliding_window"]:
        return repeat_for_layers([FULL], config)
    return repeat_for_layers(config["layer_types"] or default_types, config)


# Mistral


def _read_mistral_fields(hf: Config) -> dict[str, Any]:
    if hf["sliding_window"] and FULL in (hf.get("layer_types") or ()):
        raise BridgeError("The config has layer_types, which makes the model a ministral. That is not supported.")
    return {}


MISTRAL = _RELATIVE._replace(
    description="Mistral, which has Llama's keys",
    architecture="MistralForCausalLM",
    defaults={
        **_DEFAULTS_WITHOUT_BIASES,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    },
    required=(*LLAMA.required, "sliding_window"),
    read_hf_fields=_read_mistral_fields,
    extra_hf_fields=head_fields,
)


# Qwen


def _read_qwen_fields(hf: Config) -> dict[str, Any]:
    window = hf["sliding_window"] if hf.get("use_sliding_window") else None
    first_sliding = hf.get("max_window_layers", 28)
    default_types = [FULL if index < first_sliding else SLIDING for index in range(hf["num_hidden_layers"])]
    return _read_windows(hf, window, default_types)


def _extra_qwen_fields(config: Config) -> dict[str, Any]:
    types = _list_layer_types(config)
    return head_fields(config) | {
        "use_sliding_window": SLIDING in types,
        "max_window_layers": types.index(SLIDING) if SLIDING in types else len(types),
        "layer_types": types,
    }


QWEN2 = _RELATIVE._replace(
    description="Qwen2 and Qwen2.5, with biases on q_proj, k_proj and v_proj only",
    architecture="Qwen2ForCausalLM",
    marker="layers.0.self_attn.k_proj.bias",
    excluding_marker="layers.0.self_attn.o_proj.bias",
    defaults={
        **_DEFAULTS_WITHOUT_BIASES,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "layer_types": (),
    },
    table=functools.partial(decoder, layer=functools.partial(_layer, qkv_bias=True)),
    assumed={"max_position_embeddings": 32768},
    read_hf_fields=_read_qwen_fields,
    extra_hf_fields=_extra_qwen_fields,
)

QWEN3 = QWEN2._replace(
    description="Qwen3, with keys such as layers.N.self_attn.q_norm",
    architecture="Qwen3ForCausalLM",
    marker="layers.0.self_attn.q_norm.weight",
    excluding_marker=None,
    defaults={**QWEN2.defaults, "head_dim": 128, "attention_bias": False},
    table=functools.partial(decoder, layer=functools.partial(_layer, qk_norm="head")),
)


# SmolLM3. Despite its name, `no_rope_layers` holds 1 for a layer that uses RoPE and 0 for one that does not.


def _smollm3_layer_types(uses_rope: Sequence[int]) -> list[str]:
    """Returns SmolLM3's default layer types, in which only the layers without RoPE have a sliding window."""
    return [FULL if flag else SLIDING for flag in uses_rope]


def _read_smollm3_fields(hf: Config) -> dict[str, Any]:
    default_pattern = every_nth_layer(hf.get("no_rope_layer_interval", 4), hf, nth=0, others=1)
    uses_rope = read_pattern(hf, "no_rope_layers", default_pattern)
    # If there are layer_types, transformers follows them even when use_sliding_window is false.
    has_window = hf.get("use_sliding_window") or hf.get("layer_types")
    window = hf["sliding_window"] if has_window else None
    return _read_windows(hf, window, _smollm3_layer_types(uses_rope)) | {"no_rope_layers": uses_rope}


def _extra_smollm3_fields(config: Config) -> dict[str, Any]:
    uses_rope = repeat_for_layers(config["no_rope_layers"] or (1, 1, 1, 0), config)
    types = _list_layer_types(config, _smollm3_layer_types(uses_rope))
    return head_fields(config) | {
        "no_rope_layers": uses_rope,
        "layer_types": types,
        "use_sliding_window": SLIDING in types,
    }


SMOLLM3 = _RELATIVE._replace(
    description="SmolLM3, which has Llama's keys",
    architecture="SmolLM3ForCausalLM",
    defaults={
        **LLAMA.defaults,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        "sliding_window": None,
        "layer_types": (),
        "no_rope_layers": (),
    },
    assumed={"max_position_embeddings": 32768},
    default_rope_theta=2e6,
    read_hf_fields=_read_smollm3_fields,
    extra_hf_fields=_extra_smollm3_fields,
)


# OLMo 2

OLMO2 = _RELATIVE._replace(
    description="OLMo 2, with keys such as layers.N.post_feedforward_layernorm",
    architecture="Olmo2ForCausalLM",
    marker="layers.0.post_feedforward_layernorm.weight",
    defaults={**_DEFAULTS_WITHOUT_BIASES, "vocab_size": 50304, "rms_norm_eps": 1e-5, "attention_bias": False},
    table=functools.partial(
        decoder, layer=functools.partial(_layer, qk_norm="width"), norms=("post_attention", "post_feedforward")
    ),
    assumed={"max_position_embeddings": 4096},
)


# Gemma 3


def _read_gemma3_fields(hf: Config) -> dict[str, Any]:
    """Flattens Gemma's `rope_parameters`, which hold one set of settings for each layer type.

    The full-attention layers' settings become the usual RoPE fields. The sliding layers only have their own base.
    """
    by_layer_type = hf.get("rope_parameters") or {}
    sliding_rope = by_layer_type.get(SLIDING) or {}
    full_rope = {**(by_layer_type.get(FULL) or {}), **(hf.get("rope_scaling") or {})}
    if by_layer_type.keys() - {SLIDING, FULL} or sliding_rope.get("rope_type", "default") != "default":
        raise BridgeError("The config's rope_parameters scale RoPE in the sliding layers, which is not supported.")
    default_types = every_nth_layer(hf.get("sliding_window_pattern", 6), hf, nth=FULL, others=SLIDING)
    return _read_windows(hf, hf["sliding_window"], default_types) | {
        "rope_local_base_freq": sliding_rope.get("rope_theta") or hf["rope_local_base_freq"],
        "rope_parameters": full_rope,
        "rope_scaling": None,
    }


def _extra_gemma3_fields(config: Config) -> dict[str, Any]:
    return head_fields(config) | {
        "layer_types": _list_layer_types(config, [SLIDING] * 5 + [FULL]),
        # transformers builds the sliding mask even if no layer uses it, so it always needs a window.
        "sliding_window": config["sliding_window"] or config["max_position_embeddings"],
        "query_pre_attn_scalar": config["query_pre_attn_scalar"] or head_size(config),
    }


def _nest_gemma3_rope(hf: dict[str, Any]) -> dict[str, Any]:
    sliding_rope = {"rope_type": "default", "rope_theta": hf["rope_local_base_freq"]}
    return hf | {"rope_parameters": {FULL: hf["rope_parameters"], SLIDING: sliding_rope}}


GEMMA3 = _RELATIVE._replace(
    description="Gemma 3's text model, with keys such as layers.N.pre_feedforward_layernorm",
    architecture="Gemma3ForCausalLM",
    marker="layers.0.pre_feedforward_layernorm.weight",
    defaults={
        **_DEFAULTS_WITHOUT_BIASES,
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "sliding_window": 4096,
        "layer_types": (),
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256,
        "final_logit_softcapping": None,
    },
    table=functools.partial(
        decoder,
        layer=functools.partial(_layer, qk_norm="head"),
        norms=("input", "post_attention", "pre_feedforward", "post_feedforward"),
    ),
    required=(*LLAMA.required, "sliding_window", "rope_local_base_freq", "query_pre_attn_scalar"),
    assumed={"max_position_embeddings": 32768},
    activations=("gelu_pytorch_tanh", "gelu_new"),
    default_rope_theta=1e6,
    hf_names={"hidden_act": "hidden_activation"},
    read_hf_fields=_read_gemma3_fields,
    extra_hf_fields=_extra_gemma3_fields,
    finish_hf_config=_nest_gemma3_rope,
)

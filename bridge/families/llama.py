"""Llama and SmolLM2.

The families that are Llama with a few changes: Mistral, Qwen, SmolLM3, OLMo 2 and Gemma 3.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from bridge.errors import BridgeError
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


SLIDING, FULL = "sliding_attention", "full_attention"
_NO_BIASES = {name: value for name, value in LLAMA.defaults.items() if not name.endswith("_bias")}
_WINDOWS = {"sliding_window": None, "layer_types": ()}


def _repeat(pattern: Sequence[Any], config: Config) -> list[Any]:
    return [pattern[index % len(pattern)] for index in range(config["num_hidden_layers"])]


def _mark_every(interval: int, most: Any, some: Any, config: Config) -> list[Any]:
    return [most if (index + 1) % interval else some for index in range(config["num_hidden_layers"])]


def _read_pattern(hf: Config, name: str, usual: Sequence[Any]) -> list[Any]:
    """The shortest that repeats to the config's list for each layer."""
    listed = hf.get(name) or _repeat(usual, hf)
    if not isinstance(listed, list) or len(listed) < hf["num_hidden_layers"]:
        raise BridgeError(f"The config's {name} does not have an entry for each of its layers.")
    listed = listed[: hf["num_hidden_layers"]]
    return next(listed[:length] for length in range(1, len(listed) + 1) if _repeat(listed[:length], hf) == listed)


def _read_windows(hf: Config, window: int | None, usual: Sequence[str]) -> dict[str, Any]:
    types = _read_pattern(hf, "layer_types", usual if window else [FULL])
    return _WINDOWS if set(types) == {FULL} else {"sliding_window": window, "layer_types": types}


def _list_layer_types(config: Config, usual: Sequence[str] = (SLIDING,)) -> list[str]:
    return _repeat((config["layer_types"] or usual) if config["sliding_window"] else [FULL], config)


def _spell_heads(config: Config) -> dict[str, Any]:
    """Left out, these would get the class's defaults."""
    kv_heads = config["num_key_value_heads"] or config["num_attention_heads"]
    return {"head_dim": head_size(config), "num_key_value_heads": kv_heads}


def _read_mistral(hf: Config) -> dict[str, Any]:
    if hf["sliding_window"] and FULL in (hf.get("layer_types") or ()):
        raise BridgeError("The config has layer_types, which makes it a ministral, and that is not supported.")
    return {}


MISTRAL = LLAMA._replace(
    description="Mistral, which has Llama's keys",
    architecture="MistralForCausalLM",
    defaults=_NO_BIASES
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    required=(*LLAMA.required, "sliding_window"),
    implied=_spell_heads,
    read=_read_mistral,
)


def _read_qwen(hf: Config) -> dict[str, Any]:
    window = hf["sliding_window"] if hf.get("use_sliding_window") else None
    first = hf.get("max_window_layers", 28)
    return _read_windows(hf, window, [FULL if index < first else SLIDING for index in range(hf["num_hidden_layers"])])


def _spell_qwen(config: Config) -> dict[str, Any]:
    types = _list_layer_types(config)
    windows = {"use_sliding_window": SLIDING in types, "max_window_layers": [*types, SLIDING].index(SLIDING)}
    return _spell_heads(config) | windows | {"layer_types": types}


QWEN2 = LLAMA._replace(
    description="Qwen2 and Qwen2.5, with biases on q_proj, k_proj and v_proj alone",
    architecture="Qwen2ForCausalLM",
    marker="layers.0.self_attn.k_proj.bias",
    lacks="layers.0.self_attn.o_proj.bias",
    defaults=_NO_BIASES
    | {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768}
    | {"sliding_window": 4096, "layer_types": ()},
    table=lambda config: decoder(config, functools.partial(layer, qkv_bias=True)),
    assumed={"max_position_embeddings": 32768},
    implied=_spell_qwen,
    read=_read_qwen,
)

QWEN3 = QWEN2._replace(
    description="Qwen3, as layers.N.self_attn.q_norm",
    architecture="Qwen3ForCausalLM",
    marker="layers.0.self_attn.q_norm.weight",
    lacks=None,
    defaults=QWEN2.defaults | {"head_dim": 128, "attention_bias": False},
    table=lambda config: decoder(config, functools.partial(layer, qk_norm="head")),
)


def _read_smollm3(hf: Config) -> dict[str, Any]:
    turns = _read_pattern(hf, "no_rope_layers", _mark_every(hf.get("no_rope_layer_interval", 4), 1, 0, hf))
    slides = hf.get("use_sliding_window") or hf.get("layer_types")  # its mask follows the list, whatever the flag
    windows = _read_windows(hf, hf["sliding_window"] if slides else None, [FULL if x else SLIDING for x in turns])
    theta = hf.get("rope_theta") or (hf.get("rope_parameters") or {}).get("rope_theta") or 2e6
    return windows | {"no_rope_layers": turns, "rope_theta": theta}


def _spell_smollm3(config: Config) -> dict[str, Any]:
    turns = _repeat(config["no_rope_layers"] or (1, 1, 1, 0), config)
    types = _list_layer_types(config, [FULL if turn else SLIDING for turn in turns])
    return _spell_heads(config) | {
        "no_rope_layers": turns,
        "layer_types": types,
        "use_sliding_window": SLIDING in types,
    }


SMOLLM3 = LLAMA._replace(
    description="SmolLM3, which has Llama's keys",
    architecture="SmolLM3ForCausalLM",
    defaults=LLAMA.defaults
    | {"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16}
    | {"num_key_value_heads": 4, "max_position_embeddings": 32768, "tie_word_embeddings": True}
    | _WINDOWS
    | {"no_rope_layers": ()},
    assumed={"max_position_embeddings": 32768},
    implied=_spell_smollm3,
    read=_read_smollm3,
)

OLMO2 = LLAMA._replace(
    description="OLMo 2, as layers.N.post_feedforward_layernorm",
    architecture="Olmo2ForCausalLM",
    marker="layers.0.post_feedforward_layernorm.weight",
    defaults=_NO_BIASES | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "attention_bias": False},
    table=lambda config: decoder(
        config, functools.partial(layer, qk_norm="width"), ("post_attention", "post_feedforward")
    ),
    assumed={"max_position_embeddings": 4096},
)


def _read_gemma3(hf: Config) -> dict[str, Any]:
    """Its `rope_parameters` are by the type of layer. Those of the full layers are what other families have."""
    ropes = hf.get("rope_parameters") or {}
    local, full = ropes.get(SLIDING) or {}, {**(ropes.get(FULL) or {}), **(hf.get("rope_scaling") or {})}
    if ropes.keys() - {SLIDING, FULL} or local.get("rope_type", "default") != "default":
        raise BridgeError("The config's rope_parameters stretch the sliding layers, which is not supported.")
    usual = _mark_every(hf.get("sliding_window_pattern", 6), SLIDING, FULL, hf)
    return _read_windows(hf, hf["sliding_window"], usual) | {
        "rope_local_base_freq": local.get("rope_theta") or hf["rope_local_base_freq"],
        "rope_theta": hf.get("rope_theta") or 1e6,
        "rope_parameters": full,
        "rope_scaling": None,
    }


def _spell_gemma3(config: Config) -> dict[str, Any]:
    return _spell_heads(config) | {
        "layer_types": _list_layer_types(config, [SLIDING] * 5 + [FULL]),
        "sliding_window": config["sliding_window"] or config["max_position_embeddings"],  # it builds that mask anyway
        "query_pre_attn_scalar": config["query_pre_attn_scalar"] or head_size(config),
    }


def _write_gemma3(hf: dict[str, Any]) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": hf["rope_local_base_freq"]}
    return hf | {"rope_parameters": {FULL: hf["rope_parameters"], SLIDING: local}}


GEMMA3 = LLAMA._replace(
    description="Gemma 3's text model, as layers.N.pre_feedforward_layernorm",
    architecture="Gemma3ForCausalLM",
    marker="layers.0.pre_feedforward_layernorm.weight",
    defaults=_NO_BIASES
    | {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072}
    | {"tie_word_embeddings": True, "attention_bias": False, "sliding_window": 4096, "layer_types": ()}
    | {"rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "final_logit_softcapping": None},
    table=lambda config: decoder(
        config,
        functools.partial(layer, qk_norm="head"),
        ("input", "post_attention", "pre_feedforward", "post_feedforward"),
    ),
    required=(*LLAMA.required, "sliding_window", "rope_local_base_freq", "query_pre_attn_scalar"),
    assumed={"max_position_embeddings": 32768},
    activations=("gelu_pytorch_tanh", "gelu_new"),
    spellings={"hidden_act": "hidden_activation"},
    implied=_spell_gemma3,
    read=_read_gemma3,
    write=_write_gemma3,
)

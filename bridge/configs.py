"""Converts between a Hugging Face `config.json` (called `hf` here) and jaxlm's flat model config."""

import logging
from typing import Any

from bridge.errors import BridgeError
from bridge.families import FAMILIES
from bridge.families.table import Config, Family

log = logging.getLogger(__name__)

# The parameters of each type of RoPE scaling. jaxlm's field for a parameter is its name with the prefix `rope_`.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate",
        "attention_factor", "mscale", "mscale_all_dim",
    ),
}  # fmt: skip
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_PARTIAL = "partial_rotary_factor"
# Settings that change what a model computes and that a family has no field for, each with the value that it has.
_SUPPORTED_VALUES = {
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "add_cross_attention": (False,),
    "use_bidirectional_attention": (False,),
    "is_causal": (True,),
    "mrope_section": (None,),
    "dual_chunk_attention_config": (None,),
    "llama_4_scaling_beta": (0,),
    "clip_qkv": (None,),
}
_MAX_LAYERS = 2**16
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def family_of(config: Config) -> Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise BridgeError(f"The architecture {name!r} is not supported. The known model types: {', '.join(FAMILIES)}.")
    return FAMILIES[name]


def text_config(hf: Config) -> dict[str, Any]:
    """Returns the config of the text model in a multimodal release. Any other config is returned as it is."""
    text = hf.get("text_config")
    if hf.get("model_type") != "qwen3_5" or not isinstance(text, dict):
        return dict(hf)
    shared = {name: hf[name] for name in ("quantization_config", "tie_word_embeddings", "auto_map") if hf.get(name)}
    return text | shared | {"model_type": "qwen3_5_text"}


def config_from_hf(hf: Config) -> dict[str, Any]:
    """Converts a `config.json` to jaxlm's fields. Refuses a model that jaxlm would compute differently."""
    hf = text_config(hf)
    family = family_of(hf)
    if hf.get("quantization_config"):
        method = hf["quantization_config"].get("quant_method", "an unnamed method")
        raise BridgeError(
            f"The weights are quantised ({method}). Use a float32, bfloat16 or float16 copy of the model."
        )
    renamed = {name: hf[hf_name] for name, hf_name in family.hf_names.items() if hf_name in hf}
    hf = {**family.defaults, **hf, **renamed}
    layer_count = hf["num_hidden_layers"]
    if not isinstance(layer_count, int) or not 0 < layer_count <= _MAX_LAYERS:
        raise BridgeError(
            f"The config's num_hidden_layers is {layer_count!r:.40}. It must be an integer from 1 to {_MAX_LAYERS}."
        )
    try:
        hf = {**hf, **family.read_hf_fields(hf)}
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BridgeError(f"The config's layer or window settings are malformed ({error!s:.200}).") from error
    # transformers 4 writes rope_scaling, and transformers 5 writes rope_parameters.
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    _check_supported(hf, rope, family)

    config = {name: hf[name] for name in ("model_type", *family.defaults)}
    for name in _TOKEN_IDS:
        config[name] = None if hf.get(name) == -1 else hf.get(name)
    if family.rotary:
        config |= _rope_from_hf(rope, hf, family)
    return config


def config_to_hf(config: Config, dtype: str) -> dict[str, Any]:
    """Converts jaxlm's fields to a `config.json` that describes the same model to transformers 4 and 5."""
    family = family_of(config)
    hf: dict[str, Any] = {}
    if family.architecture:
        hf["architectures"] = [family.architecture]
        hf["hidden_act"] = family.activations[0]
    hf["model_type"] = config["model_type"]
    for name, default in family.defaults.items():
        if config[name] is not None or default is not None:  # None is written only to override a default
            hf[name] = config[name]
    hf |= family.extra_hf_fields(config)
    hf["bos_token_id"] = config.get("bos_token_id")
    hf["eos_token_id"] = _end_ids_to_hf(config.get("eos_token_id"))
    hf["pad_token_id"] = config.get("pad_token_id")
    hf = {family.hf_names.get(name, name): value for name, value in hf.items()}
    hf |= {"torch_dtype": dtype, "dtype": dtype}
    if family.rotary:
        hf |= _rope_to_hf(config, family)
    return family.finish_hf_config(hf)


def _check_supported(hf: Config, rope: Config, family: Family) -> None:
    for name, supported in {**_SUPPORTED_VALUES, "hidden_act": family.activations}.items():
        if name in family.defaults or name in family.ignored_fields:
            continue
        value = rope.get(name, hf.get(name))
        if value not in (None, *supported):
            hf_name = family.hf_names.get(name, name)
            raise BridgeError(f"The config's {hf_name} is {value!r}, but only {supported[0]!r} is supported.")
    if hf.get("attention_dropout"):
        hf_name = family.hf_names.get("attention_dropout", "attention_dropout")
        log.warning("The config's %s of %s is not applied in training.", hf_name, hf["attention_dropout"])


def _end_ids_to_hf(ids: Any) -> Any:
    """Returns None for no end token, an integer for one, and a list for several."""
    if not isinstance(ids, list | tuple):
        return ids
    if len(ids) > 1:
        return list(ids)
    return ids[0] if ids else None


def _rope_from_hf(rope: Config, hf: Config, family: Family) -> dict[str, Any]:
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type not in _ROPE_PARAMETERS:
        known = ", ".join(_ROPE_PARAMETERS)
        raise BridgeError(f"The RoPE type {rope_type!r} is not supported. The known types: {known}.")
    rope_parameters = hf.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or hf.get("rope_theta") or rope_parameters.get("rope_theta")

    scaling = dict(rope)
    if hf.get(_ORIGINAL_CONTEXT):
        scaling[_ORIGINAL_CONTEXT] = hf[_ORIGINAL_CONTEXT]
    if rope_type == "yarn" and scaling.get("factor") is None:
        context = hf["max_position_embeddings"]
        scaling["factor"] = context / scaling.get(_ORIGINAL_CONTEXT, context)

    fields = {"rope_type": rope_type, "rope_theta": theta or family.default_rope_theta}
    if _PARTIAL in family.defaults and _PARTIAL in rope:
        fields[_PARTIAL] = rope[_PARTIAL]
    for name in _ROPE_PARAMETERS[rope_type]:
        if scaling.get(name) is not None:
            fields[f"rope_{name}"] = scaling[name]
    return fields


def _rope_to_hf(config: Config, family: Family) -> dict[str, Any]:
    """Returns the RoPE settings in the forms of both transformers 4 and transformers 5."""
    rope_type = config["rope_type"]
    scaling = {"rope_type": rope_type}
    for name in _ROPE_PARAMETERS[rope_type]:
        value = config.get(f"rope_{name}")
        if name == _ORIGINAL_CONTEXT and not value:
            value = config["max_position_embeddings"]
        if value is not None:
            scaling[name] = value
    partial = {_PARTIAL: config[_PARTIAL]} if _PARTIAL in family.defaults else {}
    return {
        "rope_theta": config["rope_theta"],
        "rope_scaling": None if rope_type == "default" else scaling,
        "rope_parameters": scaling | partial | {"rope_theta": config["rope_theta"]},
    }

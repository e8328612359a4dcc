"""A Hugging Face `config.json` to and from jaxlm's flat model config."""

import logging
from typing import Any

from bridge.errors import BridgeError
from bridge.families.bert import BERT
from bridge.families.deepseek_v3 import DEEPSEEK_V3
from bridge.families.gpt2 import GPT2
from bridge.families.gpt_rope import GPT_ROPE
from bridge.families.latent_moe import LATENT_MOE
from bridge.families.llama import GEMMA3, LLAMA, MISTRAL, OLMO2, QWEN2, QWEN3, SMOLLM3
from bridge.families.table import Config, Family

log = logging.getLogger(__name__)

FAMILIES = {
    "gemma3_text": GEMMA3, "olmo2": OLMO2, "qwen3": QWEN3, "qwen2": QWEN2, "llama": LLAMA, "mistral": MISTRAL,
    "smollm3": SMOLLM3, "gpt2": GPT2, "deepseek_v3": DEEPSEEK_V3, "gpt_rope": GPT_ROPE, "latent_moe": LATENT_MOE,
    "bert": BERT,
}  # fmt: skip
"""Weights that come without a config are of the first whose marker they have."""

# The parameters of each kind of RoPE scaling. jaxlm's fields are these names after `rope_`.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": (
        "factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "truncate",
        "attention_factor", "mscale", "mscale_all_dim",
    ),
}  # fmt: skip
# Settings that would change what the model computes, with the values that jaxlm implements.
_FIXED = {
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
_MOST_LAYERS = 2**16
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def family_of(config: Config) -> Family:
    name = config.get("model_type")
    if name not in list(FAMILIES):
        raise BridgeError(f"The architecture {name!r} is not supported. The known model types: {', '.join(FAMILIES)}.")
    return FAMILIES[str(name)]


def config_from_hf(hf: Config) -> dict[str, Any]:
    family = family_of(hf)
    if quantization := hf.get("quantization_config"):
        method = quantization.get("quant_method", "an unnamed method")
        raise BridgeError(
            f"The weights are quantised ({method}). Use a float32, bfloat16 or float16 copy of the model."
        )
    hf = {**family.defaults, **hf, **{name: hf[theirs] for name, theirs in family.spellings.items() if theirs in hf}}
    if not isinstance(hf["num_hidden_layers"], int) or not 0 < hf["num_hidden_layers"] <= _MOST_LAYERS:
        raise BridgeError(f"The config's num_hidden_layers is {hf['num_hidden_layers']!r:.40}, which no model has.")
    try:
        hf = {**hf, **family.read(hf)}
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BridgeError(f"The config's layers or windows are not of the usual form ({error!s:.200}).") from error
    rope = hf.get("rope_scaling") or hf.get("rope_parameters") or {}  # transformers 4's spelling, then 5's
    for key, allowed in (_FIXED | {"hidden_act": family.activations}).items():
        value = rope.get(key, hf.get(key))
        if value not in (None, *allowed):
            name = family.spellings.get(key, key)
            raise BridgeError(f"The config's {name} is {value!r}, and only {allowed[0]!r} is supported.")
    if hf.get("attention_dropout"):
        name = family.spellings.get("attention_dropout", "attention_dropout")
        log.warning("The config's %s of %s is not applied in training.", name, hf["attention_dropout"])
    config = {key: hf[key] for key in ("model_type", *family.defaults)}
    config |= {key: None if hf.get(key) == -1 else hf.get(key) for key in _TOKEN_IDS}
    return config | _rope_from_hf(rope, hf, config["max_position_embeddings"]) if family.rotary else config


def config_to_hf(config: Config, dtype: str) -> dict[str, Any]:
    """A `config.json` that transformers 4 and 5 both read in full."""
    family = family_of(config)
    hf: dict[str, Any] = (
        {"architectures": [family.architecture], "hidden_act": family.activations[0]} if family.architecture else {}
    )
    hf["model_type"] = config["model_type"]
    hf |= {key: config[key] for key in family.defaults if config[key] is not None or family.defaults[key] is not None}
    hf |= family.implied(config) | {key: config.get(key) for key in _TOKEN_IDS}
    ends = hf["eos_token_id"]
    if isinstance(ends, list | tuple):
        hf["eos_token_id"] = list(ends) if len(ends) > 1 else next(iter(ends), None)
    hf = {family.spellings.get(key, key): value for key, value in hf.items()} | {"torch_dtype": dtype, "dtype": dtype}
    if not family.rotary:
        return hf
    kind = config["rope_type"]
    scaling = {key: config.get(f"rope_{key}") for key in _ROPE_PARAMETERS[kind]}
    if "original_max_position_embeddings" in scaling:
        scaling["original_max_position_embeddings"] = (
            scaling["original_max_position_embeddings"] or config["max_position_embeddings"]
        )
    scaling = {"rope_type": kind} | {key: value for key, value in scaling.items() if value is not None}
    hf |= {"rope_theta": config["rope_theta"], "rope_scaling": None if kind == "default" else scaling}
    return family.write(hf | {"rope_parameters": scaling | {"rope_theta": config["rope_theta"]}})


def _rope_from_hf(rope: Config, hf: Config, context: int) -> dict[str, Any]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _ROPE_PARAMETERS:
        raise BridgeError(f"The RoPE type {kind!r} is not supported. The known types: {', '.join(_ROPE_PARAMETERS)}.")
    thetas = (source.get("rope_theta") for source in (rope, hf, hf.get("rope_parameters") or {}))
    fields = {"rope_type": kind, "rope_theta": next(filter(None, thetas), 10000.0)}
    given = {**rope, **{key: hf[key] for key in ["original_max_position_embeddings"] if hf.get(key)}}
    if kind == "yarn" and given.get("factor") is None:
        given["factor"] = context / given.get("original_max_position_embeddings", context)
    return fields | {f"rope_{key}": given[key] for key in _ROPE_PARAMETERS[kind] if given.get(key) is not None}

"""Small transformers models of the families with dense layers, with no config field at its default."""

import copy

import torch
import transformers

from tests import helpers

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}

_COMMON = {
    "vocab_size": 330,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_GRANITE = {
    **_COMMON,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.11,
    "logits_scaling": 0.7,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5}
SETTINGS = {
    "mistral": {**_COMMON, "sliding_window": 5, "rope_parameters": LINEAR, "tie_word_embeddings": True},
    "qwen2": {**_COMMON, **_WINDOW, "max_window_layers": 1, "rope_parameters": YARN, "tie_word_embeddings": True},
    "qwen3": {
        **_COMMON,
        **_WINDOW,
        "hidden_size": 50,
        "layer_types": [SLIDING, FULL, SLIDING],
        "rope_parameters": LINEAR,
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "smollm3": {
        **_COMMON,
        **_WINDOW,
        "no_rope_layers": [0, 1, 1],
        "rope_parameters": YARN,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": False,
    },
    "gemma3_text": {
        **_COMMON,
        "sliding_window": 5,
        "layer_types": [SLIDING, FULL, SLIDING],
        "query_pre_attn_scalar": 20,
        "rope_parameters": {FULL: LINEAR, SLIDING: {"rope_type": "default", "rope_theta": 30.0}},
        "attention_bias": True,
        "final_logit_softcapping": 3.0,
        "attn_logit_softcapping": 1.0,
    },
    "olmo2": {**_COMMON, "attention_bias": True, "rope_parameters": YARN, "tie_word_embeddings": True},
    "gpt2": {
        "vocab_size": 330,
        "n_embd": 48,
        "n_inner": 80,
        "n_layer": 3,
        "n_head": 6,
        "n_positions": 64,
        "layer_norm_epsilon": 1e-2,
        "scale_attn_weights": False,
        "scale_attn_by_inverse_layer_idx": True,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "qwen3_5_text": {
        **_COMMON,
        "layer_types": ["linear_attention", FULL, "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 10,
        "linear_conv_kernel_dim": 3,
        "partial_rotary_factor": 0.5,  # older versions of transformers let this one's default win over the next line's
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 1]},
        "attention_bias": True,
        "tie_word_embeddings": True,
    },
    "lfm2": {
        **{name: value for name, value in _COMMON.items() if name != "rms_norm_eps"},
        "norm_eps": 1e-2,
        "full_attn_idxs": [1],
        "conv_L_cache": 4,
        "conv_bias": True,
        "block_ffn_dim_multiplier": 1.3,
        "block_multiple_of": 16,
        "rope_parameters": LINEAR,
        "tie_word_embeddings": False,
    },
    "gpt_neox": {
        "vocab_size": 330,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
        "layer_norm_eps": 1e-2,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "granite": {**_GRANITE, "mlp_bias": True, "rope_parameters": YARN},
    "granitemoehybrid": {
        **_GRANITE,
        "shared_intermediate_size": 56,
        "layer_types": ["attention"] * 3,
        "num_local_experts": 0,
        "mamba_n_heads": 2,
        "position_embedding_type": "rope",
        "rope_parameters": LINEAR,
    },
}


def build(family, **changes):
    """Returns a model with large random weights. A change of `...` leaves that field at transformers' default."""
    settings = {name: value for name, value in (SETTINGS[family] | changes).items() if value is not ...}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    return build_from_config(config)


def build_from_config(config, std=0.2):
    family = config.model_type
    model = helpers.randomised(transformers.AutoModelForCausalLM.from_config(config), std)
    # Every norm should scale by about 1.
    for name, parameter in model.named_parameters():
        if ".ln_" in name and name.endswith("weight"):  # `randomised` does not recognize GPT-2's norms
            parameter.data += 1
        elif family in ("gemma3_text", "qwen3_5_text") and "norm" in name and ".linear_attn." not in name:
            parameter.data -= 1  # these scale by 1 + weight
        elif name.endswith("A_log"):  # some heads should remember a whole row
            parameter.data -= torch.linspace(0, 5, len(parameter))
    return model

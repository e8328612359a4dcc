"""Small transformers models of the Llama-like families and of GPT-2, with no config field at its default."""

import copy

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
}


def build(family, **changes):
    """Returns a model with large random weights. A change of `...` leaves that field at transformers' default."""
    settings = {name: value for name, value in (SETTINGS[family] | changes).items() if value is not ...}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = helpers.randomised(transformers.AutoModelForCausalLM.from_config(config))
    # Every norm should scale by about 1.
    for name, parameter in model.named_parameters():
        if ".ln_" in name and name.endswith("weight"):  # `randomised` does not recognize GPT-2's norms
            parameter.data += 1
        elif family == "gemma3_text" and "norm" in name:  # Gemma scales by 1 + weight
            parameter.data -= 1
    return model

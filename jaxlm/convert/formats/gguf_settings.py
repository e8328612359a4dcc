"""A config in GGUF's terms. llama.cpp has code for each architecture, and what that code cannot do is refused."""

import logging

import gguf

from jaxlm.config import ModelConfig
from jaxlm.errors import UserError
from jaxlm.models.rope import amplitude, yarn_correction

log = logging.getLogger(__name__)

ARCHITECTURES = {
    "llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "smollm3": "smollm3",
    "gemma3_text": "gemma3", "olmo2": "olmo2", "gpt2": "gpt2", "deepseek_v3": "deepseek2",
}  # fmt: skip


def has_frequency_table(config: ModelConfig) -> bool:
    """Whether RoPE's stretch is written as a divisor for each frequency, which expresses every kind."""
    return ARCHITECTURES[config.model_type] == "llama" and config.rope_type != "default"


def check_settings(config: ModelConfig) -> None:
    kind, layers = ARCHITECTURES[config.model_type], list(enumerate(config.layers, start=1))
    has_odd_heads = config.head_size * config.num_attention_heads != config.hidden_size
    is_plain_yarn = (config.rope_beta_fast, config.rope_beta_slow, config.rope_truncate) == (32, 1, True)
    stretches = config.rope_type in ("default", "linear") or (config.rope_type == "yarn" and is_plain_yarn)
    lacks = {
        "attention_bias": config.attention_bias and kind != "llama",
        "mlp_bias": config.mlp_bias and kind == "smollm3",
        "a head_dim other than the width over the heads": has_odd_heads and kind in ("qwen2", "olmo2"),
        f"this rope_type {config.rope_type}": not stretches and kind != "llama" and config.reads("rope_type"),
        "no_rope_layers other than every fourth": kind == "smollm3"
        and any((layer.rope == "none") != (number % 4 == 0) for number, layer in layers),
        "layer_types other than full attention in every so many": kind == "gemma3" and _find_period(config) is None,
        "n_shared_experts 0": kind == "deepseek2" and config.expert_layers and not config.n_shared_experts,
    }
    if missing := [what for what, applies in lacks.items() if applies]:
        raise UserError(
            f"llama.cpp's {kind} cannot have {missing[0]}, so it would compute another model. Use --format hf."
        )


def add_settings(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    kind = ARCHITECTURES[config.model_type]
    window = max(layer.window or 0 for layer in config.layers)
    context = config.max_position_embeddings
    if 0 < window < context and kind != "gemma3":
        context = window
        log.info("llama.cpp's %s has no sliding window, so the file's context is the window, %d.", kind, window)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if kind == "gpt2":
        writer.add_layer_norm_eps(config.rms_norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    if kind == "deepseek2":
        _add_latents_and_experts(writer, config)
        return
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    if kind == "gemma3" and window:
        writer.add_sliding_window(window)
        writer.add_sliding_window_pattern(_find_period(config) or 0)
        writer.add_float32("gemma3.rope.freq_base_swa", config.rope_local_base_freq)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)


def _add_rope(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_rope_dimension_count(config.rotary_size)
    writer.add_rope_freq_base(config.rope_theta)
    factor = amplitude(config)
    if config.rope_type != "default" and not has_frequency_table(config):
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope_type))
        writer.add_rope_scaling_factor(config.rope_factor)
    if config.rope_type == "yarn" and not has_frequency_table(config):
        writer.add_rope_scaling_orig_ctx_len(config.original_context)
        factor /= yarn_correction(config, 1)  # llama.cpp applies that itself
    if factor != 1:
        writer.add_rope_scaling_attn_factors(factor)


def _add_latents_and_experts(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    """llama.cpp attends to the latent, as one shared head."""
    writer.add_head_count_kv(1)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_value_length(config.kv_lora_rank)
    writer.add_key_length_mla(config.head_size)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_q_lora_rank(config.q_lora_rank or 0)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_count(config.n_routed_experts)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_group_count(config.n_group)
    writer.add_expert_group_used_count(config.topk_group)
    writer.add_expert_weights_scale(config.routed_scaling_factor)
    writer.add_expert_weights_norm(config.norm_topk_prob)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def _find_period(config: ModelConfig) -> int | None:
    """The n such that every nth layer is full and all others slide, if there is one."""
    slides = [layer.window is not None for layer in config.layers]
    period = [*slides, False].index(False) + 1
    return period if slides == [(index + 1) % period > 0 for index in range(len(slides))] else None

"""The table of model families. A row says which shared parts a family is built from, and which fields it reads.

`bridge/families/` has the matching table of each family's tensors in PyTorch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from jaxlm.config.model import ModelConfig

ModelType = Literal[
    "llama", "deepseek_v3", "gpt_rope", "latent_moe", "bert",
    "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text", "olmo2", "gpt2",
    "qwen3_5_text", "lfm2", "gpt_neox", "granite", "granitemoehybrid",
]  # fmt: skip
SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
CONV = "conv"


class LayerSpec(NamedTuple):
    """The parts of one transformer layer."""

    mixer: Literal["grouped", "gated", "latent", "simple_latent", "bidirectional", "delta_net", "short_conv"]
    """The token mixer. The last two hold a state, and the others are kinds of attention."""
    mlp: Literal["swiglu", "geglu", "gelu", "tanh_gelu", "experts", "simple_experts"]
    window: int | None = None
    """How many positions a query attends to, including its own. None means that there is no sliding window."""
    rope: Literal["global", "local", "none"] = "global"
    """A global RoPE uses `rope_theta` and its scaling. A local one uses `rope_local_base_freq` and is never scaled."""
    scale: float | None = None
    """The factor on the attention scores. None means 1 / sqrt(head size)."""


class Family(NamedTuple):
    """What distinguishes one architecture from the others."""

    layer: Callable[["ModelConfig", int], LayerSpec]
    """Returns the parts of the layer with a given index."""
    fields: tuple[str, ...]
    """The fields of `ModelConfig` that the family reads, besides `COMMON_FIELDS`.

    Setting any other field draws a warning, or an error if it is one of `LAYER_OPTIONS`.
    """
    norm: Literal["rms", "offset_rms", "layer"] = "rms"
    """The kind of norm: RMSNorm, Gemma's RMSNorm that multiplies by 1 + weight, or LayerNorm."""
    norms: Literal["pre", "post", "both"] = "pre"
    """Whether a layer normalises the inputs of its attention and its MLP (pre), their outputs (post), or both."""
    final_norm: bool = True
    """Whether a norm follows the last layer."""
    qk_norm: Literal["head", "width"] | None = None
    """Whether queries and keys are normalised before RoPE, over each head or over the width of all heads together."""
    biases: tuple[Literal["qkv", "o", "head"], ...] = ()
    """The projections that always have a bias."""
    scaled_embedding: bool = False
    """Whether the input embeddings are multiplied by sqrt(hidden_size). A tied output head is not scaled."""
    learned_positions: bool = False
    """Whether a learned position embedding is added to the input."""
    scaled_init: bool = False
    """Whether the N projections into the residual stream are initialised sqrt(N) times smaller, as in GPT-2."""
    overflows_fp16: bool = False
    """Whether its released models have activations above 65,504, so that precision `auto` must not choose fp16."""
    suffers_in_bf16: bool = False
    """Whether its released models were trained in fp16 and need that precision, so that `auto` must not choose bf16."""
    always_tied: bool = False
    """Whether the output head can only be the embedding, so that `tie_word_embeddings` must stay true."""
    heads_divide_width: bool = False
    """Whether transformers requires the number of heads to divide `hidden_size`, even if `head_dim` is set."""
    layer_types: tuple[str, ...] = (SLIDING, FULL)
    """What `ModelConfig.layer_types` may list, if the family reads that field."""


COMMON_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings",
    "rms_norm_eps", "tie_word_embeddings", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id",
)  # fmt: skip
"""The fields that every family reads."""

LAYER_OPTIONS = ("num_key_value_heads", "head_dim", "attention_bias", "mlp_bias", "dropout")
"""The fields that the shared layers obey in any family, so that they cannot just be ignored.

A family that does not list one of them refuses it: its PyTorch class lacks the option, so an export would differ.
"""

_ROPE = (
    "rope_theta", "rope_type", "rope_factor", "rope_original_max_position_embeddings", "rope_low_freq_factor",
    "rope_high_freq_factor", "rope_beta_slow", "rope_beta_fast", "rope_truncate", "rope_attention_factor",
    "rope_mscale", "rope_mscale_all_dim",
)  # fmt: skip
_LLAMA_LIKE = ("intermediate_size", "num_key_value_heads", "head_dim", *_ROPE)
_WINDOWS = ("sliding_window", "layer_types")
_LATENTS = ("q_lora_rank", "kv_lora_rank")
_EXPERTS = ("moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok")
_DELTA_NET = (
    "linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads",
    "linear_num_value_heads",
)  # fmt: skip
_GRANITE = (
    *_LLAMA_LIKE, "attention_bias", "embedding_multiplier", "residual_multiplier", "attention_multiplier",
    "logits_scaling",
)  # fmt: skip


def _layer_type(config: "ModelConfig", index: int, default_types: tuple[str, ...]) -> str:
    """The pattern of layer types repeats through the model."""
    layer_types = config.layer_types or default_types
    return layer_types[index % len(layer_types)]


def _sliding_window(config: "ModelConfig", index: int, default_types: tuple[str, ...]) -> int | None:
    """Returns a layer's window, or None for full attention."""
    if _layer_type(config, index, default_types) == SLIDING:
        return config.sliding_window
    return None


def _qwen_layer(config: "ModelConfig", index: int) -> LayerSpec:
    return LayerSpec("grouped", "swiglu", window=_sliding_window(config, index, default_types=(SLIDING,)))


def _smollm3_layer(config: "ModelConfig", index: int) -> LayerSpec:
    rope_pattern = config.no_rope_layers or (1, 1, 1, 0)  # despite the name, 1 means that a layer has RoPE
    default_types = tuple(FULL if has_rope else SLIDING for has_rope in rope_pattern)
    window = _sliding_window(config, index, default_types)
    has_rope = rope_pattern[index % len(rope_pattern)]
    return LayerSpec("grouped", "swiglu", window=window, rope="global" if has_rope else "none")


def _gemma3_layer(config: "ModelConfig", index: int) -> LayerSpec:
    window = _sliding_window(config, index, default_types=(SLIDING, SLIDING, SLIDING, SLIDING, SLIDING, FULL))
    scale = config.query_pre_attn_scalar**-0.5 if config.query_pre_attn_scalar else None
    return LayerSpec("grouped", "geglu", window=window, rope="local" if window else "global", scale=scale)


def _gpt2_layer(config: "ModelConfig", index: int) -> LayerSpec:
    scale = 1.0
    if config.scale_attn_weights:
        scale = (config.hidden_size // config.num_attention_heads) ** -0.5
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    return LayerSpec("grouped", "tanh_gelu", rope="none", scale=scale)


def _qwen3_5_layer(config: "ModelConfig", index: int) -> LayerSpec:
    if _layer_type(config, index, default_types=(LINEAR, LINEAR, LINEAR, FULL)) == LINEAR:
        return LayerSpec("delta_net", "swiglu")
    return LayerSpec("gated", "swiglu")


def _lfm2_layer(config: "ModelConfig", index: int) -> LayerSpec:
    if _layer_type(config, index, default_types=(CONV, CONV, FULL)) == CONV:
        return LayerSpec("short_conv", "swiglu")
    return LayerSpec("grouped", "swiglu")


def _granite_layer(config: "ModelConfig", index: int) -> LayerSpec:
    has_rope = config.if_read("position_embedding_type", "rope") == "rope"
    return LayerSpec("grouped", "swiglu", rope="global" if has_rope else "none", scale=config.attention_multiplier)


def _deepseek_layer(config: "ModelConfig", index: int) -> LayerSpec:
    is_dense = index < config.first_k_dense_replace
    return LayerSpec("latent", "swiglu" if is_dense else "experts")


FAMILIES = {
    "llama": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu"),
        fields=(*_LLAMA_LIKE, "attention_bias", "mlp_bias"),
        heads_divide_width=True,
    ),
    "mistral": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu", window=config.sliding_window),
        fields=(*_LLAMA_LIKE, "sliding_window"),
    ),
    "qwen2": Family(
        layer=_qwen_layer,
        fields=(*_LLAMA_LIKE, *_WINDOWS),
        biases=("qkv",),
    ),
    "qwen3": Family(
        layer=_qwen_layer,
        fields=(*_LLAMA_LIKE, *_WINDOWS, "attention_bias"),
        qk_norm="head",
    ),
    "smollm3": Family(
        layer=_smollm3_layer,
        fields=(*_LLAMA_LIKE, *_WINDOWS, "attention_bias", "mlp_bias", "no_rope_layers"),
    ),
    "gemma3_text": Family(
        layer=_gemma3_layer,
        fields=(
            *_LLAMA_LIKE,
            *_WINDOWS,
            "attention_bias",
            "rope_local_base_freq",
            "query_pre_attn_scalar",
            "final_logit_softcapping",
        ),
        norm="offset_rms",
        norms="both",
        qk_norm="head",
        scaled_embedding=True,
        overflows_fp16=True,
        heads_divide_width=True,
    ),
    "olmo2": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu"),
        fields=(*_LLAMA_LIKE, "attention_bias"),
        norms="post",
        qk_norm="width",
    ),
    "gpt2": Family(
        layer=_gpt2_layer,
        fields=("intermediate_size", "dropout", "embd_pdrop", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
        norm="layer",
        biases=("qkv", "o"),
        learned_positions=True,
        scaled_init=True,
    ),
    "qwen3_5_text": Family(
        layer=_qwen3_5_layer,
        fields=(*_LLAMA_LIKE, *_DELTA_NET, "layer_types", "attention_bias", "partial_rotary_factor"),
        norm="offset_rms",
        qk_norm="head",
        layer_types=(LINEAR, FULL),
    ),
    "lfm2": Family(
        layer=_lfm2_layer,
        fields=(*_LLAMA_LIKE, "layer_types", "conv_L_cache", "conv_bias"),
        qk_norm="head",
        layer_types=(CONV, FULL),
    ),
    "gpt_neox": Family(
        layer=lambda config, index: LayerSpec("grouped", "gelu"),
        fields=(
            *_ROPE,
            "intermediate_size",
            "attention_bias",
            "dropout",
            "partial_rotary_factor",
            "use_parallel_residual",
        ),
        norm="layer",
        suffers_in_bf16=True,  # Pythia-160M's loss on WikiText is 2.97 in fp32 and fp16, and 3.05 in bf16
    ),
    "granite": Family(
        layer=_granite_layer,
        fields=(*_GRANITE, "mlp_bias"),
    ),
    "granitemoehybrid": Family(
        layer=_granite_layer,
        fields=(*_GRANITE, "position_embedding_type"),
    ),
    "deepseek_v3": Family(
        layer=_deepseek_layer,
        fields=(
            *_ROPE,
            *_LATENTS,
            *_EXPERTS,
            "intermediate_size",
            "num_key_value_heads",
            "attention_bias",
            "qk_nope_head_dim",
            "qk_rope_head_dim",
            "v_head_dim",
            "rope_interleave",
            "first_k_dense_replace",
            "n_group",
            "topk_group",
            "norm_topk_prob",
            "routed_scaling_factor",
        ),
    ),
    "gpt_rope": Family(
        layer=lambda config, index: LayerSpec("grouped", "gelu"),
        fields=(*_ROPE, "intermediate_size", "dropout"),
        norm="layer",
        norms="post",
        final_norm=False,
        biases=("qkv", "o", "head"),
    ),
    "latent_moe": Family(
        layer=lambda config, index: LayerSpec("simple_latent", "simple_experts"),
        fields=(*_ROPE, *_LATENTS, *_EXPERTS),
    ),
    "bert": Family(
        layer=lambda config, index: LayerSpec("bidirectional", "gelu"),
        fields=("intermediate_size", "type_vocab_size"),
        always_tied=True,
    ),
}

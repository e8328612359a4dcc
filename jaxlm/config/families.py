"""The model families. Each is a row that says which of the shared parts it is made of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from jaxlm.config.model import ModelConfig


class LayerSpec(NamedTuple):
    attention: Literal["grouped", "latent", "simple_latent", "bidirectional"]
    mlp: Literal["swiglu", "geglu", "gelu", "tanh_gelu", "experts", "simple_experts"]
    window: int | None = None
    """How many positions a query sees, its own among them. None: all."""
    rope: Literal["global", "local", "none"] = "global"
    """local: with `rope_local_base_freq`, and never stretched."""
    scale: float | None = None
    """Of attention's scores. None: one over the root of a head's width."""


class Family(NamedTuple):
    layer: Callable[["ModelConfig", int], LayerSpec]
    """The parts of the layer with this index."""
    fields: tuple[str, ...]
    """The fields of `ModelConfig` that it reads, as patterns, besides `COMMON_FIELDS`. Any other draws a warning."""
    absent_fields: tuple[str, ...]
    """Those that are refused: its PyTorch form has no place for them, so an export would compute something else."""
    norm: Literal["rms", "offset_rms", "layer"] = "rms"
    """offset_rms scales by one plus its weight."""
    norms: Literal["pre", "post", "both"] = "pre"
    """pre: on each branch's input. post: on its output."""
    final_norm: bool = True
    qk_norm: Literal["head", "width"] | None = None
    """Before RoPE: over each head of the queries and the keys, or over all heads together."""
    biases: tuple[Literal["qkv", "o", "head"], ...] = ()
    """The projections that always have them."""
    scaled_embedding: bool = False
    """Whether it is multiplied by the root of the width. A tied head is not."""
    learned_positions: bool = False
    scaled_init: bool = False
    """Whether the projections into the residual stream start smaller, by the root of how many there are."""
    overflows_fp16: bool = False
    """Whether its released models have activations beyond 65,504, so that `auto` must not choose fp16."""


COMMON_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings",
    "rms_norm_eps", "tie_word_embeddings", "initializer_range", "*_token_id",
)  # fmt: skip
_ROPE = ("rope_[!il]*", "rope_low_freq_factor")  # all but rope_interleave and rope_local_base_freq
_EXPERTS = ("moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok")
_LATENTS = ("*_lora_rank", "*_head_dim", "rope_interleave")
_ROUTING = ("first_k_dense_replace", "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor")
_LLAMA_OPTIONS = ("num_key_value_heads", "head_dim", "attention_bias", "mlp_bias")
_DENSE = ("intermediate_size", "num_key_value_heads", "head_dim", *_ROPE)
_WINDOWS = ("sliding_window", "layer_types")
SLIDING, FULL = "sliding_attention", "full_attention"


def _choose_window(config: "ModelConfig", index: int, usual: tuple[str, ...] = (SLIDING,)) -> int | None:
    pattern = config.layer_types or usual
    return config.sliding_window if pattern[index % len(pattern)] == SLIDING else None


def _qwen_layer(config: "ModelConfig", index: int) -> LayerSpec:
    return LayerSpec("grouped", "swiglu", _choose_window(config, index))


def _smollm3_layer(config: "ModelConfig", index: int) -> LayerSpec:
    turns = config.no_rope_layers or (1, 1, 1, 0)
    window = _choose_window(config, index, usual=tuple(FULL if turn else SLIDING for turn in turns))
    return LayerSpec("grouped", "swiglu", window, "global" if turns[index % len(turns)] else "none")


def _gemma3_layer(config: "ModelConfig", index: int) -> LayerSpec:
    window = _choose_window(config, index, usual=(SLIDING,) * 5 + (FULL,))
    scale = config.query_pre_attn_scalar and config.query_pre_attn_scalar**-0.5
    return LayerSpec("grouped", "geglu", window, "local" if window else "global", scale)


def _gpt2_layer(config: "ModelConfig", index: int) -> LayerSpec:
    scale = (config.hidden_size // config.num_attention_heads) ** -0.5 if config.scale_attn_weights else 1.0
    depth = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
    return LayerSpec("grouped", "tanh_gelu", rope="none", scale=scale / depth)


FAMILIES = {
    "llama": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu"),
        fields=("intermediate_size", *_LLAMA_OPTIONS, *_ROPE),
        absent_fields=("dropout",),
    ),
    "mistral": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu", config.sliding_window),
        fields=(*_DENSE, "sliding_window"),
        absent_fields=("attention_bias", "mlp_bias", "dropout"),
    ),
    "qwen2": Family(
        layer=_qwen_layer,
        fields=(*_DENSE, *_WINDOWS),
        absent_fields=("attention_bias", "mlp_bias", "dropout"),
        biases=("qkv",),
    ),
    "qwen3": Family(
        layer=_qwen_layer,
        fields=(*_DENSE, *_WINDOWS, "attention_bias"),
        absent_fields=("mlp_bias", "dropout"),
        qk_norm="head",
    ),
    "smollm3": Family(
        layer=_smollm3_layer,
        fields=(*_DENSE, *_WINDOWS, "attention_bias", "mlp_bias", "no_rope_layers"),
        absent_fields=("dropout",),
    ),
    "gemma3_text": Family(
        layer=_gemma3_layer,
        fields=(*_DENSE, *_WINDOWS, "attention_bias", "rope_local_base_freq", "query_pre_attn_scalar", "*_softcapping"),
        absent_fields=("mlp_bias", "dropout"),
        norm="offset_rms",
        norms="both",
        qk_norm="head",
        scaled_embedding=True,
        overflows_fp16=True,
    ),
    "olmo2": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu"),
        fields=(*_DENSE, "attention_bias"),
        absent_fields=("mlp_bias", "dropout"),
        norms="post",
        qk_norm="width",
    ),
    "gpt2": Family(
        layer=_gpt2_layer,
        fields=("intermediate_size", "dropout", "embd_pdrop", "scale_attn_*"),
        absent_fields=_LLAMA_OPTIONS,
        norm="layer",
        biases=("qkv", "o"),
        learned_positions=True,
        scaled_init=True,
    ),
    "deepseek_v3": Family(
        layer=lambda config, index: LayerSpec(
            "latent", "swiglu" if index < config.first_k_dense_replace else "experts"
        ),
        fields=("intermediate_size", *_LLAMA_OPTIONS, *_ROPE, *_LATENTS, *_EXPERTS, *_ROUTING),
        absent_fields=("dropout",),
    ),
    "gpt_rope": Family(
        layer=lambda config, index: LayerSpec("grouped", "gelu"),
        fields=("intermediate_size", "dropout", *_ROPE),
        absent_fields=_LLAMA_OPTIONS,
        norm="layer",
        norms="post",
        final_norm=False,
        biases=("qkv", "o", "head"),
    ),
    "latent_moe": Family(
        layer=lambda config, index: LayerSpec("simple_latent", "simple_experts"),
        fields=("*_lora_rank", *_EXPERTS, *_ROPE),
        absent_fields=(*_LLAMA_OPTIONS, *_ROUTING, "dropout"),
    ),
    "bert": Family(
        layer=lambda config, index: LayerSpec("bidirectional", "gelu"),
        fields=("intermediate_size", "type_vocab_size"),
        absent_fields=(*_LLAMA_OPTIONS, "dropout", "tie_word_embeddings"),
    ),
}

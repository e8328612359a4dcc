"""The model families. Each is a row that says which of the shared parts it is made of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from jaxlm.config.model import ModelConfig


class LayerSpec(NamedTuple):
    attention: Literal["grouped", "latent", "simple_latent", "bidirectional"]
    mlp: Literal["swiglu", "gelu", "experts", "simple_experts"]


class Family(NamedTuple):
    layer: Callable[["ModelConfig", int], LayerSpec]
    """The parts of the layer with this index."""
    fields: tuple[str, ...]
    """The fields of `ModelConfig` that it reads, as patterns, besides `COMMON_FIELDS`. Any other draws a warning."""
    absent_fields: tuple[str, ...]
    """Those that are refused: its PyTorch form has no place for them, so an export would compute something else."""
    norm: Literal["rms", "layer"] = "rms"
    norms: Literal["pre", "post"] = "pre"
    """pre: on each branch's input. post: on its output."""
    final_norm: bool = True
    biases: bool = False
    """Whether attention's projections and the head always have them."""


COMMON_FIELDS = (
    "model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings",
    "rms_norm_eps", "tie_word_embeddings", "initializer_range", "*_token_id",
)  # fmt: skip
_ROPE = ("rope_[!i]*",)  # all but rope_interleave
_EXPERTS = ("moe_intermediate_size", "n_routed_experts", "n_shared_experts", "num_experts_per_tok")
_ROUTING = ("first_k_dense_replace", "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor")
_LLAMA_OPTIONS = ("num_key_value_heads", "head_dim", "attention_bias", "mlp_bias")

FAMILIES = {
    "llama": Family(
        layer=lambda config, index: LayerSpec("grouped", "swiglu"),
        fields=("intermediate_size", *_LLAMA_OPTIONS, *_ROPE),
        absent_fields=("dropout",),
    ),
    "deepseek_v3": Family(
        layer=lambda config, index: LayerSpec(
            "latent", "swiglu" if index < config.first_k_dense_replace else "experts"
        ),
        fields=("intermediate_size", *_LLAMA_OPTIONS, "rope_*", "*_lora_rank", "*_head_dim", *_EXPERTS, *_ROUTING),
        absent_fields=("dropout",),
    ),
    "gpt_rope": Family(
        layer=lambda config, index: LayerSpec("grouped", "gelu"),
        fields=("intermediate_size", "dropout", *_ROPE),
        absent_fields=_LLAMA_OPTIONS,
        norm="layer",
        norms="post",
        final_norm=False,
        biases=True,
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

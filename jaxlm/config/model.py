"""A model's architecture, under Hugging Face's field names, and the rules for extending a trained model's context."""

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, TypeVar

from jaxlm.config.families import COMMON_FIELDS, FAMILIES, LAYER_OPTIONS, SLIDING, Family, LayerSpec, ModelType
from jaxlm.config.values import (
    Decay,
    Depth,
    Length,
    Natural,
    Parts,
    Positive,
    Rows,
    Taps,
    Width,
    ZeroOrOne,
    differences,
)
from jaxlm.errors import UserError

T = TypeVar("T")

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
CONTEXT = "model.max_position_embeddings"
ORIGINAL_CONTEXT = "model.rope_original_max_position_embeddings"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model's architecture. Field names follow Hugging Face's config.json."""

    model_type: ModelType = "llama"
    """The model family. SmolLM2 is a llama."""
    vocab_size: Rows = 49152
    """Number of rows in the embedding. A tokenizer that is trained for the run gets at most this many tokens."""
    hidden_size: Width = 576
    """Width of the residual stream."""
    intermediate_size: Width = 1536
    """Hidden width of a dense MLP."""
    num_hidden_layers: Depth = 30
    """Number of transformer layers."""
    num_attention_heads: Parts = 9
    """Number of query heads."""
    num_key_value_heads: Parts | None = None
    """Number of key and value heads, for grouped-query attention. None means one for each query head."""
    head_dim: Width | None = None
    """Width of an attention head. None means hidden_size / num_attention_heads. deepseek_v3 has its own fields."""
    max_position_embeddings: Length = 2048
    """The longest context that the model accepts, in tokens."""
    rms_norm_eps: Positive = 1e-5
    """The epsilon of every RMSNorm or LayerNorm."""
    tie_word_embeddings: bool = True
    """Use the embedding matrix as the output head."""
    attention_bias: bool = False
    """Add biases to the attention projections."""
    mlp_bias: bool = False
    """For llama, smollm3 and granite, add biases to the MLP's projections."""
    initializer_range: Positive = 0.02
    """Standard deviation of the initial weights."""
    type_vocab_size: Width = 2
    """For bert, the number of token types (segments)."""
    dropout: Decay = 0.0
    """For gpt2, gpt_rope and gpt_neox, the dropout rate on the outputs of attention and the MLP, and on gpt_neox's
    embeddings."""

    rope_theta: Positive = 10000.0
    """Base of the RoPE frequencies."""
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    """The RoPE scaling method, which extends the context of a trained model. default is no scaling."""
    rope_factor: Positive = 1.0
    """The factor by which RoPE scaling extends the context."""
    rope_original_max_position_embeddings: Length | None = None
    """For llama3 and yarn scaling, the context before it was extended. None means max_position_embeddings."""
    rope_low_freq_factor: Positive = 1.0
    """For llama3 scaling, frequencies with fewer rotations than this over the original context are fully scaled."""
    rope_high_freq_factor: Positive = 4.0
    """For llama3 scaling, frequencies with more rotations than this over the original context are not scaled."""
    rope_beta_slow: Positive = 1.0
    """For yarn scaling, frequencies with fewer rotations than this over the original context are fully scaled."""
    rope_beta_fast: Positive = 32.0
    """For yarn scaling, frequencies with more rotations than this over the original context are not scaled."""
    rope_truncate: bool = True
    """For yarn scaling, round the ends of the ramp between rope_beta_fast and rope_beta_slow to whole dimensions."""
    rope_attention_factor: Positive | None = None
    """For yarn scaling, the factor on cos and sin. None derives it from rope_factor and the two rope_mscale fields."""
    rope_mscale: float | None = None
    """For yarn scaling, the weight of log(rope_factor) in the numerator of a derived rope_attention_factor."""
    rope_mscale_all_dim: float | None = None
    """For yarn scaling, the weight of log(rope_factor) in the denominator of a derived rope_attention_factor."""

    q_lora_rank: Width | None = None
    """For deepseek_v3 and latent_moe, the width of the latent that queries are projected from. None means no
    compression."""
    kv_lora_rank: Width = 144
    """For deepseek_v3 and latent_moe, the width of the latent that keys and values are projected from."""
    qk_nope_head_dim: Width = 32
    """For deepseek_v3, the number of dimensions without RoPE in a query or key head."""
    qk_rope_head_dim: Width = 32
    """For deepseek_v3, the number of dimensions with RoPE in a query or key head."""
    v_head_dim: Width = 64
    """For deepseek_v3, the width of a value head."""
    rope_interleave: bool = True
    """For deepseek_v3, RoPE rotates adjacent dimensions together, instead of pairing the first half with the second."""
    first_k_dense_replace: Natural = 0
    """For deepseek_v3, the number of layers at the start that have a dense MLP instead of experts."""
    moe_intermediate_size: Width = 1536
    """For deepseek_v3 and latent_moe, the hidden width of one expert."""
    n_routed_experts: Parts = 8
    """For deepseek_v3 and latent_moe, the number of experts that the router chooses from."""
    n_shared_experts: Natural = 1
    """For deepseek_v3 and latent_moe, the number of experts that every token passes through."""
    num_experts_per_tok: Parts = 2
    """For deepseek_v3 and latent_moe, the number of routed experts that each token is sent to."""
    n_group: Parts = 1
    """For deepseek_v3, the number of groups that the routed experts are divided into."""
    topk_group: Parts = 1
    """For deepseek_v3, the number of groups that a token may use. A group is ranked by the scores of its two best
    experts."""
    norm_topk_prob: bool = True
    """For deepseek_v3, normalise the weights of a token's chosen experts to sum to 1."""
    routed_scaling_factor: Positive = 1.0
    """For deepseek_v3, the factor on the weights of a token's chosen experts, applied after norm_topk_prob."""

    bos_token_id: Natural | None = None
    """Id of the start token, which is written to exports. Training takes it from the tokenizer."""
    eos_token_id: tuple[Natural, ...] = ()
    """Ids of the tokens that stop generation. Training adds the tokenizer's end token."""
    pad_token_id: Natural | None = None
    """Id of the padding token, which is written to exports. Training takes it from the tokenizer."""

    sliding_window: Length | None = None
    """Number of positions that a query attends to in a sliding layer, including its own. None means no window."""
    layer_types: tuple[Literal["sliding_attention", "full_attention", "linear_attention", "conv"], ...] = ()
    """The kind of each layer, as a pattern that repeats. docs/models.md lists each family's kinds and its default."""
    no_rope_layers: tuple[ZeroOrOne, ...] = ()
    """For smollm3, a repeating pattern, with 1 for a layer that has RoPE and 0 for one that does not. Default: 1 1 1
    0."""
    rope_local_base_freq: Positive = 10000.0
    """For gemma3_text, the base of the RoPE frequencies in sliding layers."""
    query_pre_attn_scalar: Width | None = None
    """For gemma3_text, attention scores are divided by the square root of this. None means the width of a head."""
    final_logit_softcapping: Positive | None = None
    """For gemma3_text, the logits become cap * tanh(logits / cap), with this as the cap."""
    embd_pdrop: Decay = 0.0
    """For gpt2, the dropout rate on the embeddings."""
    scale_attn_weights: bool = True
    """For gpt2, divide the attention scores by the square root of the width of a head."""
    scale_attn_by_inverse_layer_idx: bool = False
    """For gpt2, also divide the attention scores by the layer's number, counted from 1."""

    partial_rotary_factor: Positive = 1.0
    """For qwen3_5_text and gpt_neox, the share of each head that RoPE rotates. Released models have 0.25."""
    use_parallel_residual: bool = True
    """For gpt_neox, the MLP reads the layer's input, as attention does, instead of following attention."""
    linear_num_key_heads: Parts = 16
    """For qwen3_5_text, the number of query and key heads in a linear_attention layer."""
    linear_num_value_heads: Parts = 16
    """For qwen3_5_text, the number of value heads in a linear_attention layer. Each has a state of its own."""
    linear_key_head_dim: Width = 128
    """For qwen3_5_text, the width of a query or key head in a linear_attention layer."""
    linear_value_head_dim: Width = 128
    """For qwen3_5_text, the width of a value head in a linear_attention layer."""
    linear_conv_kernel_dim: Taps = 4
    """For qwen3_5_text, the number of tokens that the convolution in a linear_attention layer spans."""
    conv_L_cache: Taps = 3
    """For lfm2, the number of tokens that the convolution in a conv layer spans."""
    conv_bias: bool = False
    """For lfm2, add biases to a conv layer's convolution and projections."""
    embedding_multiplier: Positive = 1.0
    """For granite and granitemoehybrid, the factor on the input embeddings. A tied output head does not get it."""
    residual_multiplier: Positive = 1.0
    """For granite and granitemoehybrid, the factor on what attention and the MLP add to the residual stream."""
    attention_multiplier: Positive | None = None
    """For granite and granitemoehybrid, the factor on the attention scores. None means 1 / sqrt(width of a head)."""
    logits_scaling: Positive = 1.0
    """For granite and granitemoehybrid, the logits are divided by this."""
    position_embedding_type: Literal["rope", "nope"] = "rope"
    """For granitemoehybrid, with nope, no layer has RoPE."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def reads(self, field: str) -> bool:
        """Tells whether a field has any effect in this model's family."""
        return field in COMMON_FIELDS or field in self.family.fields

    def if_read(self, field: str, otherwise: T) -> T:
        """Returns a field's value, or `otherwise` if this model's family does not read it."""
        return getattr(self, field) if self.reads(field) else otherwise

    def layer(self, index: int) -> LayerSpec:
        return self.family.layer(self, index)

    @property
    def layers(self) -> list[LayerSpec]:
        return [self.layer(index) for index in range(self.num_hidden_layers)]

    @property
    def expert_layers(self) -> list[int]:
        """The indices of the layers whose MLP is a mixture of experts."""
        return [index for index, layer in enumerate(self.layers) if layer.mlp in ("experts", "simple_experts")]

    @property
    def has_state(self) -> bool:
        """Whether some layer carries a state from token to token, in place of attending to the earlier ones."""
        return any(layer.mixer in ("delta_net", "short_conv") for layer in self.layers)

    @property
    def _attention(self) -> str:
        """The first layer's mixer. If that is latent or bidirectional attention, every layer's is."""
        return self.layer(0).mixer

    @property
    def causal(self) -> bool:
        return self._attention != "bidirectional"

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """The width of a query or key head."""
        if self._attention == "latent":
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def value_size(self) -> int:
        """The width of a value head."""
        return self.v_head_dim if self._attention == "latent" else self.head_size

    @property
    def rotary_size(self) -> int:
        """The number of dimensions that RoPE rotates."""
        if self._attention == "latent":
            return self.qk_rope_head_dim
        if self._attention == "simple_latent":  # half of each head is rotary, and all those halves rotate as one vector
            return self.hidden_size // 2
        return int(self.head_size * self.if_read("partial_rotary_factor", 1))

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5 if self.family.scaled_embedding else self.if_read("embedding_multiplier", 1.0)

    @property
    def embedding_dropout(self) -> float:
        return self.dropout if self.model_type == "gpt_neox" else self.if_read("embd_pdrop", 0.0)

    @property
    def logit_cap(self) -> float | None:
        return self.if_read("final_logit_softcapping", None)

    @property
    def original_context(self) -> int:
        """The context length before any RoPE scaling."""
        return self.rope_original_max_position_embeddings or self.max_position_embeddings

    def check(self) -> None:
        """Refuses options that the family does not support, and sizes that do not fit together."""
        self._check_options()
        if self._attention == "simple_latent":
            self._check_simple_latent_attention()
            self._check_simple_experts()
        elif self._attention == "latent":
            self._check_latent_attention()
            self._check_expert_groups()
        else:
            self._check_heads()
        if self.reads("layer_types"):
            self._check_layer_types()
        self._check_rope()

    def _check_layer_types(self) -> None:
        for layer_type in self.layer_types:
            if layer_type not in self.family.layer_types:
                raise UserError(
                    f"model.layer_types has {layer_type}, but the layers of {self.model_type} are "
                    f"{' or '.join(self.family.layer_types)}."
                )
        if SLIDING in self.layer_types and self.sliding_window is None:
            raise UserError("model.layer_types has sliding layers, but no window is set. Set model.sliding_window.")

    def _check_options(self) -> None:
        for name in LAYER_OPTIONS:
            value = getattr(self, name)
            default = getattr(ModelConfig, name)
            if value != default and not self.reads(name):
                raise UserError(
                    f"model.{name} is {value}, but {self.model_type} does not have that option. Leave it at {default}."
                )
        if self.family.always_tied and not self.tie_word_embeddings:
            raise UserError(
                f"model.tie_word_embeddings is False, but the head of {self.model_type} is always its embedding. "
                "Leave it at True."
            )
        if "head" in self.family.biases and self.tie_word_embeddings:
            raise UserError(
                f"The head of {self.model_type} has a bias and weights of its own, so it cannot be tied. "
                "Set model.tie_word_embeddings to false."
            )

    def _check_heads(self) -> None:
        if self.head_dim is None or self.family.heads_divide_width:
            _require_divisor("num_attention_heads", self.num_attention_heads, "hidden_size", self.hidden_size)
        _require_divisor("num_key_value_heads", self.kv_heads, "num_attention_heads", self.num_attention_heads)
        if self.reads("linear_num_key_heads"):
            _require_divisor(
                "linear_num_key_heads", self.linear_num_key_heads, "linear_num_value_heads", self.linear_num_value_heads
            )

    def _check_simple_latent_attention(self) -> None:
        if self.hidden_size % math.lcm(4, 2 * self.num_attention_heads):
            raise UserError(
                f"model.hidden_size {self.hidden_size} must be a multiple of 4 and of twice model.num_attention_heads "
                f"{self.num_attention_heads}, because half of each head is rotary."
            )
        if self.q_lora_rank is None:
            raise UserError(f"{self.model_type} always projects its queries from a latent. Set model.q_lora_rank.")

    def _check_simple_experts(self) -> None:
        if self.num_experts_per_tok > self.n_routed_experts:
            raise UserError(
                f"model.num_experts_per_tok {self.num_experts_per_tok} is more than the {self.n_routed_experts} "
                "experts of model.n_routed_experts. Lower it."
            )

    def _check_latent_attention(self) -> None:
        if self.kv_heads != self.num_attention_heads:
            raise UserError(
                f"model.num_key_value_heads is {self.kv_heads}, but latent attention makes a key for each of its "
                f"{self.num_attention_heads} heads. Set it to None."
            )

    def _check_expert_groups(self) -> None:
        _require_divisor("n_group", self.n_group, "n_routed_experts", self.n_routed_experts)
        group_size = self.n_routed_experts // self.n_group
        if group_size < 2:
            raise UserError(
                f"model.n_routed_experts {self.n_routed_experts} with model.n_group {self.n_group} leaves one expert "
                "in each group, but a group is ranked by its two best experts. Use more experts or fewer groups."
            )
        if self.topk_group > self.n_group:
            raise UserError(f"model.topk_group {self.topk_group} is more than model.n_group {self.n_group}. Lower it.")
        reachable = self.topk_group * group_size
        if self.num_experts_per_tok > reachable:
            raise UserError(
                f"model.num_experts_per_tok {self.num_experts_per_tok} is more than the {reachable} experts that a "
                f"token can reach (model.topk_group {self.topk_group} x {group_size} experts in a group). Lower it."
            )

    def _check_rope(self) -> None:
        factor = self.if_read("partial_rotary_factor", 1.0)
        if factor != 1 and self.rotary_size not in range(2, self.head_size + 1, 2):
            raise UserError(
                f"model.partial_rotary_factor {factor} gives {self.rotary_size} rotary dimensions in a head of "
                f"{self.head_size}. Choose one that gives an even number, from 2 to {self.head_size}."
            )
        if self.reads("rope_theta") and self.rotary_size % 2:
            field = "qk_rope_head_dim" if self._attention == "latent" else "head_dim"
            raise UserError(
                f"A head has {self.rotary_size} rotary dimensions, but RoPE rotates them in pairs. "
                f"Set model.{field} to an even number."
            )
        if self.rope_type == "default" and self.rope_factor != 1:
            raise UserError(
                f"model.rope_factor {self.rope_factor} has no effect with model.rope_type default. "
                "Set model.rope_type to linear, llama3 or yarn."
            )
        if self.rope_type == "llama3" and self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise UserError(
                f"model.rope_high_freq_factor {self.rope_high_freq_factor} must be above "
                f"model.rope_low_freq_factor {self.rope_low_freq_factor}."
            )


def _require_divisor(name: str, value: int, total_name: str, total: int) -> None:
    if total % value == 0:
        return
    divisors = [number for number in range(1, total + 1) if total % number == 0]
    nearest = sorted(divisors, key=lambda divisor: abs(divisor - value))[:3]
    raise UserError(
        f"model.{name} {value} does not divide model.{total_name} {total}. "
        f"The nearest values that do: {', '.join(map(str, sorted(nearest)))}."
    )


# A later stage or a branch may extend the context of a trained model.


def sets_context(name: str, model: ModelConfig) -> bool:
    """Tells whether a setting changes only the context length or the RoPE frequencies, so the weights still fit.

    `rope_interleave` does not count, because it changes what the weights mean. Neither does the context length of a
    model without RoPE, because it is the size of the position embedding.
    """
    if not model.reads("rope_theta") or name == "model.rope_interleave":
        return False
    return name == CONTEXT or name.startswith("model.rope_")


def extend_context(before: ModelConfig, after: ModelConfig, seq_len: int, named: Collection[str]) -> ModelConfig:
    """Returns `after` with the context settings that follow from a change of RoPE.

    For example, a stage with `rope_type` yarn and a `seq_len` of 8192 gets a context of 8192, unless the user has
    `named` the context among the settings.
    """
    has_new_rope = any(name.startswith("rope_") for name in differences(before, after))
    if has_new_rope and CONTEXT not in named:
        after = dataclasses.replace(after, max_position_embeddings=max(after.max_position_embeddings, seq_len))
    return keep_original_context(before, after)


def keep_original_context(before: ModelConfig, after: ModelConfig) -> ModelConfig:
    """Records the old context in `after`, since yarn and llama3 scale from the length that the model was trained at."""
    has_new_context = after.max_position_embeddings != before.max_position_embeddings
    needs_original = after.rope_type in ("llama3", "yarn") and not after.rope_original_max_position_embeddings
    if has_new_context and needs_original:
        return dataclasses.replace(after, rope_original_max_position_embeddings=before.original_context)
    return after

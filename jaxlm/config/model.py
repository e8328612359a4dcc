"""The architecture of a model, under Hugging Face's names.

A longer context for a model that has been trained, in a later stage or a branch.
"""

import dataclasses
import fnmatch
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from jaxlm.config.families import COMMON_FIELDS, FAMILIES, SLIDING, Family, LayerSpec
from jaxlm.config.values import Decay, Depth, Flag, Length, Natural, Parts, Positive, Rows, Width, differences
from jaxlm.errors import UserError

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
ModelType = Literal[
    "llama", "deepseek_v3", "gpt_rope", "latent_moe", "bert",
    "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text", "olmo2", "gpt2",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture."""

    model_type: ModelType = "llama"
    """The family. SmolLM2 is a llama."""
    vocab_size: Rows = 49152
    """Rows of the embedding, and the size of a tokenizer trained on the spot."""
    hidden_size: Width = 576
    """Width of the residual stream."""
    intermediate_size: Width = 1536
    """Width of a dense feed-forward layer."""
    num_hidden_layers: Depth = 30
    """Number of layers."""
    num_attention_heads: Parts = 9
    """Number of query heads."""
    num_key_value_heads: Parts | None = None
    """Number of key and value heads. None: as many as query heads."""
    head_dim: Width | None = None
    """Width of a head. None: hidden_size / num_attention_heads."""
    max_position_embeddings: Length = 2048
    """The context limit, in tokens."""
    rms_norm_eps: Positive = 1e-5
    """Added to the mean square, or the variance, in each norm."""
    tie_word_embeddings: bool = True
    """Use the embedding as the output head."""
    attention_bias: bool = False
    """Give the attention projections biases."""
    mlp_bias: bool = False
    """llama, smollm3: give the feed-forward projections biases."""
    initializer_range: Positive = 0.02
    """Standard deviation of fresh weights."""
    type_vocab_size: Width = 2
    """bert: rows of the embedding of token types."""
    dropout: Decay = 0.0
    """gpt2, gpt_rope: the fraction of each branch's output that training drops."""

    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    """How the frequencies are stretched for a longer context."""
    rope_factor: Positive = 1.0
    """By how much they are stretched."""
    rope_original_max_position_embeddings: Length | None = None
    """llama3 and yarn: the context before stretching. None: max_position_embeddings."""
    rope_low_freq_factor: Positive = 1.0
    """llama3: channels with fewer turns than this over the original context are stretched in full."""
    rope_high_freq_factor: Positive = 4.0
    """llama3: channels with more turns than this are left alone."""
    rope_beta_slow: Positive = 1.0
    """yarn: channels with fewer turns than this over the original context are stretched in full."""
    rope_beta_fast: Positive = 32.0
    """yarn: channels with more turns than this are left alone."""
    rope_truncate: bool = True
    """yarn: round the range between the two to whole channels."""
    rope_attention_factor: Positive | None = None
    """yarn: the factor on cos and sin. None: derived from rope_factor and the two mscales."""
    rope_mscale: float | None = None
    """yarn: strength of the correction in that factor's numerator."""
    rope_mscale_all_dim: float | None = None
    """yarn: strength of the correction in its denominator."""

    q_lora_rank: Width | None = None
    """deepseek_v3, latent_moe: width of the queries' latent. None: queries are not compressed."""
    kv_lora_rank: Width = 144
    """deepseek_v3, latent_moe: width of the latent that keys and values are made from."""
    qk_nope_head_dim: Width = 32
    """deepseek_v3: channels of a query or key head that carry no position."""
    qk_rope_head_dim: Width = 32
    """deepseek_v3: rotary channels of a query or key head."""
    v_head_dim: Width = 64
    """deepseek_v3: width of a value head."""
    rope_interleave: bool = True
    """deepseek_v3: rotary channels are adjacent pairs, and not two halves."""
    first_k_dense_replace: Natural = 0
    """deepseek_v3: leading layers with a dense feed-forward layer in place of experts."""
    moe_intermediate_size: Width = 1536
    """deepseek_v3, latent_moe: width of an expert."""
    n_routed_experts: Parts = 8
    """deepseek_v3, latent_moe: experts that a router chooses from."""
    n_shared_experts: Natural = 1
    """deepseek_v3, latent_moe: experts that every token passes through."""
    num_experts_per_tok: Parts = 2
    """deepseek_v3, latent_moe: routed experts for each token."""
    n_group: Parts = 1
    """deepseek_v3: groups that the routed experts form."""
    topk_group: Parts = 1
    """deepseek_v3: groups that a token may choose from, ranked by their two best scores."""
    norm_topk_prob: bool = True
    """deepseek_v3: scale a token's expert weights to a sum of 1."""
    routed_scaling_factor: Positive = 1.0
    """deepseek_v3: then multiply them by this."""

    bos_token_id: Natural | None = None
    """Written to exports. Training takes it from the tokenizer."""
    eos_token_id: tuple[Natural, ...] = ()
    """Ids that end a generation. Training adds the tokenizer's."""
    pad_token_id: Natural | None = None
    """Written to exports. Training takes it from the tokenizer."""

    sliding_window: Length | None = None
    """Positions that a query of a sliding layer sees, its own among them. None: no layer slides."""
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] = ()
    """A pattern that repeats. With none, all slide; in gemma3_text five of six, and in smollm3 those without RoPE."""
    no_rope_layers: tuple[Flag, ...] = ()
    """smollm3: a pattern that repeats, with 1 for a layer with RoPE and 0 for one without. With none, 1 1 1 0."""
    rope_local_base_freq: Positive = 10000.0
    """gemma3_text: base of the rotary frequencies in sliding layers."""
    query_pre_attn_scalar: Width | None = None
    """gemma3_text: scores are divided by its root. None: a head's width."""
    final_logit_softcapping: Positive | None = None
    """gemma3_text: a tanh keeps the logits within this bound."""
    embd_pdrop: Decay = 0.0
    """gpt2: the fraction of the embeddings that training drops."""
    scale_attn_weights: bool = True
    """gpt2: divide the scores by the root of a head's width."""
    scale_attn_by_inverse_layer_idx: bool = False
    """gpt2: divide them by the layer's number too."""

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def layer(self, index: int) -> LayerSpec:
        return self.family.layer(self, index)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """Width of a query or key head."""
        if self._attention == "latent":
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def value_size(self) -> int:
        return self.v_head_dim if self._attention == "latent" else self.head_size

    @property
    def rotary_size(self) -> int:
        if self._attention == "simple_latent":  # one rotation spans the rotary halves of all heads
            return self.hidden_size // 2
        return self.qk_rope_head_dim if self._attention == "latent" else self.head_size

    @property
    def causal(self) -> bool:
        return self._attention != "bidirectional"

    @property
    def _attention(self) -> str:
        return self.layer(0).attention

    @property
    def expert_layers(self) -> list[int]:
        return [index for index in range(self.num_hidden_layers) if self.layer(index).mlp.endswith("experts")]

    @property
    def layers(self) -> list[LayerSpec]:
        return [self.layer(index) for index in range(self.num_hidden_layers)]

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5 if self.family.scaled_embedding else 1.0

    @property
    def logit_cap(self) -> float | None:
        return self.final_logit_softcapping if self.reads("final_logit_softcapping") else None

    @property
    def original_context(self) -> int:
        return self.rope_original_max_position_embeddings or self.max_position_embeddings

    def reads(self, field: str) -> bool:
        """Whether the field means anything to this family."""
        return any(fnmatch.fnmatchcase(field, pattern) for pattern in (*COMMON_FIELDS, *self.family.fields))

    def check(self) -> None:
        """Refuses sizes that don't fit together."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name in self.family.absent_fields and value != field.default:
                raise UserError(
                    f"model.{field.name} is {value}, but {self.model_type} has none. Leave it {field.default}."
                )
        if "head" in self.family.biases and self.tie_word_embeddings:
            raise UserError(
                f"The head of {self.model_type} has a bias and weights of its own. Set model.tie_word_embeddings false."
            )
        if self._attention == "simple_latent":
            self._check_latent_moe()
        elif self._attention == "latent":
            self._check_deepseek()
        else:
            if self.head_dim is None or self.model_type in ("llama", "gemma3_text"):  # as transformers demands
                _require_divisor("num_attention_heads", self.num_attention_heads, "hidden_size", self.hidden_size)
            _require_divisor("num_key_value_heads", self.kv_heads, "num_attention_heads", self.num_attention_heads)
        if SLIDING in self.layer_types and self.reads("layer_types") and self.sliding_window is None:
            raise UserError("model.layer_types has sliding layers. Give them a model.sliding_window.")
        if self.rotary_size % 2 and self.reads("rope_theta"):
            raise UserError(
                f"A head has {self.rotary_size} rotary channels, but they turn in pairs. "
                f"Set model.{'qk_rope_head_dim' if self._attention == 'latent' else 'head_dim'} to an even number."
            )
        if self.rope_type == "default" and self.rope_factor != 1:
            raise UserError(
                f"model.rope_factor {self.rope_factor} has no effect with model.rope_type default. "
                "Choose linear, llama3 or yarn."
            )
        if self.rope_type == "llama3" and self.rope_high_freq_factor <= self.rope_low_freq_factor:
            raise UserError(
                f"model.rope_high_freq_factor {self.rope_high_freq_factor} must be above "
                f"model.rope_low_freq_factor {self.rope_low_freq_factor}."
            )

    def _check_latent_moe(self) -> None:
        if self.hidden_size % math.lcm(4, 2 * self.num_attention_heads):
            raise UserError(
                f"model.hidden_size {self.hidden_size} must divide by 4 and by twice model.num_attention_heads "
                f"{self.num_attention_heads}, as half of each head is rotary."
            )
        if self.q_lora_rank is None:
            raise UserError("latent_moe makes its queries from a latent. Set model.q_lora_rank.")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise UserError(
                f"model.num_experts_per_tok {self.num_experts_per_tok} is more than the {self.n_routed_experts} "
                "experts. Lower it."
            )

    def _check_deepseek(self) -> None:
        if self.kv_heads != self.num_attention_heads:
            raise UserError(
                f"model.num_key_value_heads is {self.kv_heads}, but latent attention makes a key for each of its "
                f"{self.num_attention_heads} heads. Set it to None."
            )
        if self.head_dim is not None or self.mlp_bias:
            raise UserError(
                "model.head_dim and model.mlp_bias belong to llama. In deepseek_v3, qk_nope_head_dim, qk_rope_head_dim "
                "and v_head_dim size the heads, and feed-forward layers have no biases."
            )
        _require_divisor("n_group", self.n_group, "n_routed_experts", self.n_routed_experts)
        group_size = self.n_routed_experts // self.n_group
        if group_size < 2:
            raise UserError(
                f"model.n_routed_experts {self.n_routed_experts} in model.n_group {self.n_group} leaves one expert a "
                "group, but a group is ranked by its best two. Use more experts or fewer groups."
            )
        if self.topk_group > self.n_group:
            raise UserError(f"model.topk_group {self.topk_group} is more than model.n_group {self.n_group}. Lower it.")
        if self.num_experts_per_tok > self.topk_group * group_size:
            raise UserError(
                f"model.num_experts_per_tok {self.num_experts_per_tok} is more than the {self.topk_group * group_size} "
                f"experts that a token can reach (model.topk_group {self.topk_group} x {group_size} a group). Lower it."
            )


def _require_divisor(name: str, value: int, whole_name: str, whole: int) -> None:
    if whole % value:
        divisors = sorted((n for n in range(1, whole + 1) if whole % n == 0), key=lambda n: abs(n - value))
        raise UserError(
            f"model.{name} {value} does not divide model.{whole_name} {whole}. "
            f"The nearest values that do: {', '.join(map(str, sorted(divisors[:3])))}."
        )


CONTEXT = "model.max_position_embeddings"
ORIGINAL_CONTEXT = "model.rope_original_max_position_embeddings"


def sets_context(name: str, model: ModelConfig) -> bool:
    """Whether a setting changes how positions turn, or how many there are, and no weight's shape or meaning."""
    is_rope = name.startswith("model.rope_") and name != "model.rope_interleave"
    return (is_rope or name == CONTEXT) and model.reads("rope_theta")


def extend_context(before: ModelConfig, after: ModelConfig, seq_len: int, named: Collection[str]) -> ModelConfig:
    """Fills in what is not `named`: under a new RoPE the context grows to the rows, and a stretch is of the old one."""
    if CONTEXT not in named and any(name.startswith("rope_") for name in differences(before, after)):
        after = dataclasses.replace(after, max_position_embeddings=max(after.max_position_embeddings, seq_len))
    return keep_original_context(before, after)


def keep_original_context(before: ModelConfig, after: ModelConfig) -> ModelConfig:
    """YaRN and Llama 3's RoPE stretch the context that the model was trained with, and not the new one."""
    has_grown = after.max_position_embeddings != before.max_position_embeddings
    if has_grown and after.rope_type in ("llama3", "yarn") and not after.rope_original_max_position_embeddings:
        after = dataclasses.replace(after, rope_original_max_position_embeddings=before.original_context)
    return after

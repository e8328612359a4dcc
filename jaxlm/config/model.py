"""The architecture of a model, under Hugging Face's names."""

from dataclasses import dataclass
from typing import Literal

from jaxlm.config.bounds import Count, Natural, Positive
from jaxlm.errors import UserError


@dataclass(frozen=True)
class ModelConfig:
    """The architecture."""

    model_type: Literal["llama"] = "llama"
    """The family. SmolLM2 is a llama."""
    vocab_size: Count = 49152
    """Rows of the embedding, and the size of a tokenizer trained on the spot."""
    hidden_size: Count = 576
    """Width of the residual stream."""
    intermediate_size: Count = 1536
    """Width of a dense feed-forward layer."""
    num_hidden_layers: Count = 30
    """Number of layers."""
    num_attention_heads: Count = 9
    """Number of query heads."""
    num_key_value_heads: Count | None = None
    """Number of key and value heads. None: as many as query heads."""
    head_dim: Count | None = None
    """Width of a head. None: hidden_size / num_attention_heads."""
    max_position_embeddings: Count = 2048
    """The context limit, in tokens."""
    rms_norm_eps: Positive = 1e-5
    """Added to the mean square in each norm."""
    tie_word_embeddings: bool = True
    """Use the embedding as the output head."""
    attention_bias: bool = False
    """Give the attention projections biases."""
    mlp_bias: bool = False
    """Give the feed-forward projections biases."""
    initializer_range: Positive = 0.02
    """Standard deviation of fresh weights."""

    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    """How the frequencies are stretched for a longer context."""
    rope_factor: Positive = 1.0
    """By how much they are stretched."""
    rope_original_max_position_embeddings: Count | None = None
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

    bos_token_id: Natural | None = None
    """Written to exports. Training takes it from the tokenizer."""
    eos_token_id: tuple[Natural, ...] = ()
    """Ids that end a generation. Training adds the tokenizer's."""
    pad_token_id: Natural | None = None
    """Written to exports. Training takes it from the tokenizer."""

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def original_context(self) -> int:
        return self.rope_original_max_position_embeddings or self.max_position_embeddings

    def check(self) -> None:
        """Refuses sizes that don't fit together."""
        heads = self.num_attention_heads
        # transformers refuses this too, even with a head_dim, so such a model could not be exported.
        _require_divisor("num_attention_heads", heads, "hidden_size", self.hidden_size)
        _require_divisor("num_key_value_heads", self.kv_heads, "num_attention_heads", heads)
        if self.head_size % 2:
            raise UserError(
                f"Heads are {self.head_size} channels wide, but rotary positions turn channels in pairs. "
                "Set model.head_dim to an even number, or change model.num_attention_heads."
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


def _require_divisor(name: str, value: int, whole_name: str, whole: int) -> None:
    if whole % value:
        divisors = sorted((n for n in range(1, whole + 1) if whole % n == 0), key=lambda n: abs(n - value))
        raise UserError(
            f"model.{name} {value} does not divide model.{whole_name} {whole}. "
            f"The nearest values that do: {', '.join(map(str, sorted(divisors[:3])))}."
        )

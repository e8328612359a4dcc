"""How llama.cpp computes each of jaxlm's families: its settings, its tensors, and what it cannot do.

llama.cpp has separate code for each architecture. A setting that this code lacks, such as Qwen3's `attention_bias`, is
refused. A constant factor that it has no setting for is folded into a weight.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGUFWriter

from jaxlm.config import ModelConfig
from jaxlm.convert.stored import StoredModel, interleave_rope, untie_head, with_attention_bias
from jaxlm.models.families.deepseek import score_scale
from jaxlm.models.rope import amplitude, yarn_correction


class Tensor(NamedTuple):
    """A tensor that has not been read yet. A GGUF file lists all the shapes before any data."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def take(self, indices: np.ndarray, axis: int = 0) -> "Tensor":
        """Returns the tensor with one axis in another order."""
        return Tensor(self.shape, lambda: self.read().take(indices, axis))


class Limit(NamedTuple):
    """A setting that llama.cpp's code for an architecture does not implement."""

    setting: str
    is_used_by: Callable[[ModelConfig], bool]


class Architecture(NamedTuple):
    """How llama.cpp computes one of jaxlm's families. `ARCHITECTURES` has a row for each."""

    id: MODEL_ARCH
    add_settings: Callable[[GGUFWriter, ModelConfig], None]
    """Writes the settings that not every architecture has."""
    limits: tuple[Limit, ...] = ()
    prepare: Callable[[StoredModel], StoredModel] = lambda model: model
    """Returns an equivalent model in the form that llama.cpp expects."""
    regroup: Callable[[dict[str, Tensor], int, ModelConfig], None] = lambda tensors, index, config: None
    """Fuses, splits or reorders the tensors of one layer's token mixer, in place."""
    renamed: Mapping[str, str] = {}
    """The file's names for the tensors that the `gguf` package would name otherwise."""
    query_factor: Callable[[ModelConfig, int], float] = lambda config, index: _query_factor(config, index)
    """Returns the factor on a layer's queries that makes llama.cpp's attention scores equal jaxlm's."""
    rotates_adjacent_channels: bool = False
    """Whether llama.cpp's RoPE pairs adjacent channels, where jaxlm's pairs the two halves of a head."""
    has_frequency_table: bool = False
    """Whether RoPE scaling can be stored as a divisor for each frequency, which expresses every kind of scaling."""
    has_sliding_window: bool = False

    @property
    def name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.id]


# Settings


def _add_llama_settings(writer: GGUFWriter, config: ModelConfig, kv_heads: list[int] | None = None) -> None:
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    writer.add_head_count_kv(kv_heads or config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)


def _add_gemma3_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    _add_llama_settings(writer, config)
    if window_of(config):
        writer.add_sliding_window(window_of(config))
        writer.add_sliding_window_pattern(_full_attention_period(config))
        writer.add_float32("gemma3.rope.freq_base_swa", config.rope_local_base_freq)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)


def _add_gpt2_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_layer_norm_eps(config.rms_norm_eps)


def _add_gpt_neox_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_layer_norm_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    writer.add_parallel_residual(config.use_parallel_residual)


def _add_granite_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    _add_llama_settings(writer, config)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_attention_scale(config.attention_multiplier or config.head_size**-0.5)
    writer.add_logit_scale(config.logits_scaling)
    writer.add_rope_scaling_finetuned(config.layer(0).rope != "none")  # for Granite, this key switches RoPE on


def _add_lfm2_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    kv_heads = [0 if layer.mixer == "short_conv" else config.kv_heads for layer in config.layers]
    _add_llama_settings(writer, config, kv_heads)
    writer.add_shortconv_l_cache(config.conv_L_cache)


def _add_qwen3_5_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    _add_llama_settings(writer, config)
    pairs = config.rotary_size // 2
    # RoPE's pairs go to an image's three axes in turn. A text has the same position on each.
    writer.add_rope_dimension_sections([*(len(range(axis, pairs, 3)) for axis in range(3)), 0])
    writer.add_full_attention_interval(_full_attention_period(config))
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _add_deepseek_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    # llama.cpp attends to the latent directly, as one key-value head that all the query heads share.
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


def _add_rope(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_rope_dimension_count(config.rotary_size)
    writer.add_rope_freq_base(config.rope_theta)
    attention_factor = amplitude(config)
    if config.rope_type != "default" and not ARCHITECTURES[config.model_type].has_frequency_table:
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope_type))
        writer.add_rope_scaling_factor(config.rope_factor)
        if config.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(config.original_context)
            attention_factor /= yarn_correction(config, 1)  # llama.cpp applies this part itself
    if attention_factor != 1:
        writer.add_rope_scaling_attn_factors(attention_factor)


def window_of(config: ModelConfig) -> int:
    """Returns the sliding window, or 0 if no layer has one."""
    return max(layer.window or 0 for layer in config.layers)


def _full_attention_period(config: ModelConfig) -> int:
    """Returns the number, counted from 1, of the first layer with full attention. It may lie beyond the last layer."""
    return min(_full_attention_layers(config), default=config.num_hidden_layers) + 1


def _full_attention_layers(config: ModelConfig) -> list[int]:
    return [index for index, layer in enumerate(config.layers) if layer.window is None and layer.mixer != "delta_net"]


# Tensors


def _query_factor(config: ModelConfig, index: int, assumed_head_size: int | None = None) -> float:
    """Divides jaxlm's scale of a layer's attention scores by llama.cpp's, which is 1 / sqrt(head size)."""
    scale = config.layer(index).scale or config.head_size**-0.5
    return scale / (assumed_head_size or config.head_size) ** -0.5


def _gemma3_query_factor(config: ModelConfig, index: int) -> float:
    if config.num_hidden_layers == 62:  # llama.cpp takes this for the 27B model, whose scale follows from its width
        return _query_factor(config, index, assumed_head_size=config.hidden_size // config.num_attention_heads)
    return _query_factor(config, index)


def _deepseek_query_factor(config: ModelConfig, index: int) -> float:
    their_scale = config.head_size**-0.5 * amplitude(config) ** 2  # it applies YaRN's factor to the scores as well
    return score_scale(config) / their_scale


def _fuse_qkv(tensors: dict[str, Tensor], index: int, config: ModelConfig) -> None:
    module = f"layers.{index}.self_attn"
    for kind in ("weight", "bias"):
        parts = [tensors.pop(f"{module}.{projection}.{kind}") for projection in ("q_proj", "k_proj", "v_proj")]
        tensors[f"{module}.qkv_proj.{kind}"] = _concatenate(parts)


def _concatenate(parts: list[Tensor]) -> Tensor:
    rows, *other_axes = parts[0].shape
    return Tensor((rows * len(parts), *other_axes), lambda: np.concatenate([part.read() for part in parts]))


def _split_kv_b_proj(tensors: dict[str, Tensor], index: int, config: ModelConfig) -> None:
    """Splits the up-projection into a matrix per head for keys and for values. The keys' is applied to the queries."""
    module = f"layers.{index}.self_attn"
    both = tensors.pop(f"{module}.kv_b_proj.weight")
    heads = config.num_attention_heads
    key_size = config.qk_nope_head_dim
    rank = config.kv_lora_rank

    def by_head() -> np.ndarray:
        return both.read().reshape(heads, -1, rank)

    tensors[f"{module}.k_b_proj.weight"] = Tensor((heads, rank, key_size), lambda: by_head()[:, :key_size].mT)
    tensors[f"{module}.v_b_proj.weight"] = Tensor((heads, config.v_head_dim, rank), lambda: by_head()[:, key_size:])


def _regroup_delta_net(tensors: dict[str, Tensor], index: int, config: ModelConfig) -> None:
    """Reorders the value heads. With two key heads, they follow the key heads 0 0 1 1 here and 0 1 0 1 in llama.cpp."""
    if config.layer(index).mixer != "delta_net":
        return
    module = f"layers.{index}.linear_attn"
    heads = np.arange(config.linear_num_value_heads).reshape(config.linear_num_key_heads, -1).T.ravel()
    values = np.arange(len(heads) * config.linear_value_head_dim).reshape(len(heads), -1)[heads].ravel()
    qk_width = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    qkv = np.concatenate([np.arange(qk_width), qk_width + values])
    row_orders = {"in_proj_qkv": qkv, "conv1d": qkv, "in_proj_z": values, "in_proj_a": heads, "in_proj_b": heads}
    for part, order in row_orders.items():
        tensors[f"{module}.{part}.weight"] = tensors[f"{module}.{part}.weight"].take(order)
    tensors[f"{module}.out_proj.weight"] = tensors[f"{module}.out_proj.weight"].take(values, axis=1)
    tensors[f"{module}.dt_proj.bias"] = tensors.pop(f"{module}.dt_bias").take(heads)
    log_rates = tensors[f"{module}.A_log"].take(heads)
    tensors[f"{module}.A_log"] = Tensor(log_rates.shape, lambda: -np.exp(log_rates.read()))


# The architectures


def _needs_frequency_table(config: ModelConfig) -> bool:
    if config.rope_type == "yarn":
        return (config.rope_beta_fast, config.rope_beta_slow, config.rope_truncate) != (32, 1, True)
    return config.rope_type not in ("default", "linear")


def _has_custom_nope_layers(config: ModelConfig) -> bool:
    without_rope = [index for index, layer in enumerate(config.layers) if layer.rope == "none"]
    return without_rope != list(range(3, config.num_hidden_layers, 4))


def _has_irregular_layers(config: ModelConfig) -> bool:
    period = _full_attention_period(config)
    return _full_attention_layers(config) != list(range(period - 1, config.num_hidden_layers, period))


_ATTENTION_BIAS = Limit("attention_bias", lambda config: config.attention_bias)
_MLP_BIAS = Limit("mlp_bias", lambda config: config.mlp_bias)
_HEAD_DIM = Limit(
    "a head_dim other than hidden_size / num_attention_heads",
    lambda config: config.head_size * config.num_attention_heads != config.hidden_size,
)
_ROPE_SCALING = Limit("a rope_type other than linear, or yarn with its default settings", _needs_frequency_table)
_NOPE_LAYERS = Limit("no_rope_layers other than every fourth layer", _has_custom_nope_layers)
_LAYER_TYPES = Limit("layer_types other than full attention in every nth layer", _has_irregular_layers)
_CONV_BIAS = Limit("conv_bias", lambda config: config.conv_bias)
_LINEAR_HEADS = Limit(
    "a linear_key_head_dim other than linear_value_head_dim",
    lambda config: config.linear_key_head_dim != config.linear_value_head_dim,
)
_NO_SHARED_EXPERTS = Limit(
    "n_shared_experts 0", lambda config: bool(config.expert_layers) and not config.n_shared_experts
)

_LLAMA = Architecture(MODEL_ARCH.LLAMA, _add_llama_settings, rotates_adjacent_channels=True, has_frequency_table=True)
_GRANITE = _LLAMA._replace(id=MODEL_ARCH.GRANITE, add_settings=_add_granite_settings, query_factor=lambda *_: 1)

ARCHITECTURES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": Architecture(MODEL_ARCH.QWEN2, _add_llama_settings, limits=(_HEAD_DIM, _ROPE_SCALING)),
    "qwen3": Architecture(MODEL_ARCH.QWEN3, _add_llama_settings, limits=(_ATTENTION_BIAS, _ROPE_SCALING)),
    "smollm3": Architecture(
        MODEL_ARCH.SMOLLM3,
        _add_llama_settings,
        limits=(_ATTENTION_BIAS, _MLP_BIAS, _ROPE_SCALING, _NOPE_LAYERS),
        rotates_adjacent_channels=True,
    ),
    "gemma3_text": Architecture(
        MODEL_ARCH.GEMMA3,
        _add_gemma3_settings,
        limits=(_ATTENTION_BIAS, _ROPE_SCALING, _LAYER_TYPES),
        query_factor=_gemma3_query_factor,
        has_sliding_window=True,
    ),
    "olmo2": Architecture(
        MODEL_ARCH.OLMO2,
        _add_llama_settings,
        limits=(_ATTENTION_BIAS, _HEAD_DIM, _ROPE_SCALING),
        prepare=untie_head,
    ),
    "gpt2": Architecture(MODEL_ARCH.GPT2, _add_gpt2_settings, regroup=_fuse_qkv),
    "qwen3_5_text": Architecture(
        MODEL_ARCH.QWEN35,
        _add_qwen3_5_settings,
        limits=(_ATTENTION_BIAS, _ROPE_SCALING, _LAYER_TYPES, _LINEAR_HEADS),
        regroup=_regroup_delta_net,
    ),
    "lfm2": Architecture(
        MODEL_ARCH.LFM2,
        _add_lfm2_settings,
        limits=(_CONV_BIAS, _HEAD_DIM, _ROPE_SCALING),
        renamed={"norm.weight": "token_embd_norm.weight"},
    ),
    "gpt_neox": Architecture(
        MODEL_ARCH.GPTNEOX,
        _add_gpt_neox_settings,
        limits=(_ROPE_SCALING,),
        prepare=lambda model: untie_head(with_attention_bias(model)),
        regroup=_fuse_qkv,
    ),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "deepseek_v3": Architecture(
        MODEL_ARCH.DEEPSEEK2,
        _add_deepseek_settings,
        limits=(_ATTENTION_BIAS, _ROPE_SCALING, _NO_SHARED_EXPERTS),
        prepare=interleave_rope,
        regroup=_split_kv_b_proj,
        query_factor=_deepseek_query_factor,
    ),
}

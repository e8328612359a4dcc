"""Writes a model as GGUF, for llama.cpp and Ollama.

- Vectors are always F32. With `q8_0`, a matrix whose rows are not a multiple of 32 long is F16.
- From an F32 file, llama.cpp generates the same greedy text as jaxlm if its cache is F32 too
  (`-ctk f32 -ctv f32 -fa off`).
- llama.cpp has separate code for each architecture. A setting that this code lacks, such as Qwen3's `attention_bias`,
  is refused. A constant factor that it has no setting for is folded into a weight.
- llama.cpp applies a sliding window only for Gemma. For any other family, the file's context is limited to the window.
- The sampling settings of `generation_config.json` become the file's defaults.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, LlamaFileType

from jaxlm.config import ModelConfig
from jaxlm.config.sections import stated_sampling
from jaxlm.convert.gguf_vocabulary import add_vocabulary
from jaxlm.convert.stored import StoredModel, Tensors, interleave_rope, untie_head
from jaxlm.errors import UserError
from jaxlm.models.decoder import Decoder
from jaxlm.models.families.deepseek import LATENT_EPS, score_scale
from jaxlm.models.rope import amplitude, frequencies, yarn_correction
from jaxlm.models.weights import weights_of

log = logging.getLogger(__name__)

# For each dtype of an export, the type of its matrices and the type that the file declares.
_TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
# llama.cpp adds the position embedding without converting it, and rounding a router could change its choice of experts.
_KEPT_IN_F32 = ("position_embd.weight", "ffn_gate_inp.weight")
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


class Tensor(NamedTuple):
    """A tensor that has not been read yet. A GGUF file lists all the shapes before any data."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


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
    regroup_attention: Callable[[dict[str, Tensor], str, ModelConfig], None] = lambda tensors, module, config: None
    """Fuses or splits the tensors of one attention module, in place."""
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


def write_gguf(model: StoredModel, file: Path, *, name: str, quantise: bool) -> None:
    tokenizer = model.tokenizer
    if tokenizer is None:
        raise UserError("A GGUF file includes its tokenizer, and this model has none. Name one with --tokenizer.")
    architecture = ARCHITECTURES[model.config.model_type]
    for limit in architecture.limits:
        if limit.is_used_by(model.config):
            raise UserError(
                f"llama.cpp's {architecture.name} does not support {limit.setting}, so it would compute a different "
                "model. Use --format hf."
            )
    model = architecture.prepare(model)

    writer = GGUFWriter(file, architecture.name)
    add_vocabulary(writer, tokenizer, model.config)
    weights = model.read()
    dtype = "q8_0" if quantise else weights["norm.weight"].dtype.name
    matrix_type, file_type = _TYPES[dtype]
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, model.config)
    architecture.add_settings(writer, model.config)
    _add_sampling(writer, stated_sampling(model.generation_config))

    tensors = _list_tensors(model.config, weights)
    types = {key: _choose_type(key, tensor.shape, matrix_type) for key, tensor in tensors.items()}
    unquantised = list(types.values()).count(GGMLQuantizationType.F16)
    if quantise and unquantised:
        log.info("%d matrices are written as F16, as their rows do not divide into Q8_0's blocks of 32.", unquantised)
    for key, tensor in tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, types[key])
        writer.add_tensor_info(key, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), types[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, tensor in tensors.items():
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(tensor.read(), np.float32), types[key]))
    finally:
        writer.close()


def _choose_type(key: str, shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) == 1 or key.endswith(_KEPT_IN_F32):
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return GGMLQuantizationType.F16 if shape[-1] % block_size else matrix_type


# Settings


def _add_sizes(writer: GGUFWriter, config: ModelConfig) -> None:
    architecture = ARCHITECTURES[config.model_type]
    context = config.max_position_embeddings
    window = _window(config)
    if 0 < window < context and not architecture.has_sliding_window:
        log.info("llama.cpp's %s has no sliding window, so the context is limited to %d.", architecture.name, window)
        context = window
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)


def _add_sampling(writer: GGUFWriter, settings: Mapping[str, float]) -> None:
    for name, value in settings.items():
        if name == "top_k":
            writer.add_int32("general.sampling.top_k", value)
        else:
            writer.add_float32(f"general.sampling.{_SAMPLING_KEYS[name]}", value)


def _add_llama_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, config)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)


def _add_gemma3_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    _add_llama_settings(writer, config)
    if _window(config):
        writer.add_sliding_window(_window(config))
        writer.add_sliding_window_pattern(_full_attention_period(config))
        writer.add_float32("gemma3.rope.freq_base_swa", config.rope_local_base_freq)
    if config.logit_cap:
        writer.add_final_logit_softcapping(config.logit_cap)


def _add_gpt2_settings(writer: GGUFWriter, config: ModelConfig) -> None:
    writer.add_layer_norm_eps(config.rms_norm_eps)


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


def _window(config: ModelConfig) -> int:
    """Returns the sliding window, or 0 if no layer has one."""
    return max(layer.window or 0 for layer in config.layers)


def _full_attention_period(config: ModelConfig) -> int:
    """Returns the number, counted from 1, of the first layer with full attention. It may lie beyond the last layer."""
    for number, layer in enumerate(config.layers, start=1):
        if layer.window is None:
            return number
    return config.num_hidden_layers + 1


# Tensors


def _list_tensors(config: ModelConfig, weights: Tensors) -> dict[str, Tensor]:
    """Returns the model's tensors under llama.cpp's names."""
    architecture = ARCHITECTURES[config.model_type]
    tensors = {}
    for name, like in weights_of(Decoder(config)).items():
        tensors[name] = Tensor(like.shape, functools.partial(_convert, config, weights, name))
    for index in range(config.num_hidden_layers):
        architecture.regroup_attention(tensors, f"layers.{index}.self_attn", config)

    name_map = gguf.get_tensor_name_map(architecture.id, config.num_hidden_layers)
    tensors = {_gguf_name(name, name_map): tensor for name, tensor in tensors.items()}
    if architecture.has_frequency_table and config.rope_type != "default":
        unscaled = dataclasses.replace(config, rope_type="default", rope_factor=1)
        divisors = frequencies(unscaled, config.head_size) / frequencies(config, config.head_size)
        tensors["rope_freqs.weight"] = Tensor(divisors.shape, lambda: divisors)
    return tensors


def _gguf_name(name: str, name_map: gguf.TensorNameMap) -> str:
    """Looks a tensor up by Hugging Face's key for it. For example, `norm.weight` becomes `output_norm.weight`."""
    module, _, part = name.replace("e_score_correction_bias", "e_score_correction.bias").rpartition(".")
    key = f"model.{module}" if f"model.{module}" in name_map else module
    return f"{name_map[key]}.{part}"


def _convert(config: ModelConfig, weights: Tensors, name: str) -> np.ndarray:
    """Reads a tensor, and adjusts it so that llama.cpp computes what jaxlm does."""
    architecture = ARCHITECTURES[config.model_type]
    array = weights[name].astype(np.float32)
    module = name.split(".")[-2]
    if config.family.norm == "offset_rms" and module.endswith("norm"):
        array += 1
    if architecture.rotates_adjacent_channels and module in ("q_proj", "k_proj"):
        halves = array.reshape(-1, 2, config.head_size // 2, *array.shape[1:])
        array = halves.swapaxes(1, 2).reshape(array.shape)

    # A norm on the queries would cancel a factor on their projection.
    last_query_modules = ("q_norm",) if config.family.qk_norm else ("q_proj", "q_b_proj")
    if module in last_query_modules:
        layer_index = int(name.split(".")[1])
        array *= architecture.query_factor(config, layer_index)

    # llama.cpp normalises the latents with rms_norm_eps instead of LATENT_EPS. Scaling them makes up for that.
    latent_sizes = {"q_a_proj": config.q_lora_rank, "kv_a_proj_with_mqa": config.kv_lora_rank}
    if module in latent_sizes:
        array[: latent_sizes[module]] *= (config.rms_norm_eps / LATENT_EPS) ** 0.5
    return array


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


def _fuse_qkv(tensors: dict[str, Tensor], module: str, config: ModelConfig) -> None:
    for kind in ("weight", "bias"):
        parts = [tensors.pop(f"{module}.{projection}.{kind}") for projection in ("q_proj", "k_proj", "v_proj")]
        tensors[f"{module}.qkv_proj.{kind}"] = _concatenate(parts)


def _concatenate(parts: list[Tensor]) -> Tensor:
    rows, *other_axes = parts[0].shape
    return Tensor((rows * len(parts), *other_axes), lambda: np.concatenate([part.read() for part in parts]))


def _split_kv_b_proj(tensors: dict[str, Tensor], module: str, config: ModelConfig) -> None:
    """Splits the up-projection into a matrix per head for keys and for values. The keys' is applied to the queries."""
    both = tensors.pop(f"{module}.kv_b_proj.weight")
    heads = config.num_attention_heads
    key_size = config.qk_nope_head_dim
    rank = config.kv_lora_rank

    def by_head() -> np.ndarray:
        return both.read().reshape(heads, -1, rank)

    tensors[f"{module}.k_b_proj.weight"] = Tensor((heads, rank, key_size), lambda: by_head()[:, :key_size].mT)
    tensors[f"{module}.v_b_proj.weight"] = Tensor((heads, config.v_head_dim, rank), lambda: by_head()[:, key_size:])


# The architectures


def _needs_frequency_table(config: ModelConfig) -> bool:
    if config.rope_type == "yarn":
        return (config.rope_beta_fast, config.rope_beta_slow, config.rope_truncate) != (32, 1, True)
    return config.rope_type not in ("default", "linear")


def _has_custom_nope_layers(config: ModelConfig) -> bool:
    without_rope = [index for index, layer in enumerate(config.layers) if layer.rope == "none"]
    return without_rope != list(range(3, config.num_hidden_layers, 4))


def _has_irregular_windows(config: ModelConfig) -> bool:
    period = _full_attention_period(config)
    full_layers = [index for index, layer in enumerate(config.layers) if layer.window is None]
    return full_layers != list(range(period - 1, config.num_hidden_layers, period))


_ATTENTION_BIAS = Limit("attention_bias", lambda config: config.attention_bias)
_MLP_BIAS = Limit("mlp_bias", lambda config: config.mlp_bias)
_HEAD_DIM = Limit(
    "a head_dim other than hidden_size / num_attention_heads",
    lambda config: config.head_size * config.num_attention_heads != config.hidden_size,
)
_ROPE_SCALING = Limit("a rope_type other than linear, or yarn with its default settings", _needs_frequency_table)
_NOPE_LAYERS = Limit("no_rope_layers other than every fourth layer", _has_custom_nope_layers)
_WINDOWS = Limit("layer_types other than full attention in every nth layer", _has_irregular_windows)
_NO_SHARED_EXPERTS = Limit(
    "n_shared_experts 0", lambda config: bool(config.expert_layers) and not config.n_shared_experts
)

_LLAMA = Architecture(MODEL_ARCH.LLAMA, _add_llama_settings, rotates_adjacent_channels=True, has_frequency_table=True)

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
        limits=(_ATTENTION_BIAS, _ROPE_SCALING, _WINDOWS),
        query_factor=_gemma3_query_factor,
        has_sliding_window=True,
    ),
    "olmo2": Architecture(
        MODEL_ARCH.OLMO2,
        _add_llama_settings,
        limits=(_ATTENTION_BIAS, _HEAD_DIM, _ROPE_SCALING),
        prepare=untie_head,
    ),
    "gpt2": Architecture(MODEL_ARCH.GPT2, _add_gpt2_settings, regroup_attention=_fuse_qkv),
    "deepseek_v3": Architecture(
        MODEL_ARCH.DEEPSEEK2,
        _add_deepseek_settings,
        limits=(_ATTENTION_BIAS, _ROPE_SCALING, _NO_SHARED_EXPERTS),
        prepare=interleave_rope,
        regroup_attention=_split_kv_b_proj,
        query_factor=_deepseek_query_factor,
    ),
}

"""Writes a model as GGUF, for llama.cpp and Ollama.

Vectors stay F32, and with `q8_0` a matrix whose rows do not divide by 32 is F16. From F32, llama.cpp writes jaxlm's
greedy text if its cache is F32 too (`-ctk f32 -ctv f32 -fa off`). A setting that its code for a family lacks, such as
Qwen3's `attention_bias`, is refused. It slides only Gemma's window, so for any other family the file's context is the
window. The sampling settings of `generation_config.json` are written as the file's defaults.

A config in GGUF's terms. llama.cpp has code for each architecture, and what that code cannot do is refused.

A model's tensors under llama.cpp's names. A factor for which it has no setting is folded into a weight.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.config.sections import stated_sampling
from jaxlm.convert.gguf_vocabulary import add_vocabulary
from jaxlm.convert.hf import interleave_rope
from jaxlm.convert.stored import StoredModel, Tensors, untie_head
from jaxlm.errors import UserError
from jaxlm.models.decoder import Decoder
from jaxlm.models.families.deepseek import LATENT_EPS, score_scale
from jaxlm.models.rope import amplitude, frequencies, yarn_correction
from jaxlm.models.weights import weights_of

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


_NAMES = {
    "embed_tokens": "token_embd", "embed_positions": "position_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm", "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    "self_attn.o_proj": "attn_output", "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "mlp.gate": "ffn_gate_inp",
    **{
        f"mlp.{ours}{part}_proj": f"ffn_{part}{theirs}"
        for ours, theirs in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
        for part in ("gate", "up", "down")
    },
}  # fmt: skip


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def list_tensors(config: ModelConfig, weights: Tensors) -> dict[str, Tensor]:
    tensors = {
        _rename(name, config): Tensor(like.shape, functools.partial(_convert, config, weights, name))
        for name, like in weights_of(Decoder(config)).items()
    }
    for index in range(config.num_hidden_layers):
        if config.model_type == "gpt2":
            for part in ("weight", "bias"):
                tensors[f"blk.{index}.attn_qkv.{part}"] = _join(
                    [tensors.pop(f"blk.{index}.attn_{x}.{part}") for x in "qkv"]
                )
        if config.model_type == "deepseek_v3":
            halves = _split_up_projection(tensors.pop(f"blk.{index}.attn_kv_b.weight"), config)
            tensors[f"blk.{index}.attn_k_b.weight"], tensors[f"blk.{index}.attn_v_b.weight"] = halves
    if has_frequency_table(config):
        plain = dataclasses.replace(config, rope_type="default", rope_factor=1)
        stretch = frequencies(plain, config.head_size) / frequencies(config, config.head_size)
        tensors["rope_freqs.weight"] = Tensor(stretch.shape, lambda: stretch)
    return tensors


def _rename(name: str, config: ModelConfig) -> str:
    module, _, part = name.rpartition(".")
    if not module.startswith("layers."):
        return f"{_NAMES[module]}.{part}"
    _, index, module = module.split(".", 2)
    if part == "e_score_correction_bias":
        return f"blk.{index}.exp_probs_b.bias"
    precedes_mlp = module == "post_attention_layernorm" and config.family.norms == "pre"
    return f"blk.{index}.{'ffn_norm' if precedes_mlp else _NAMES[module]}.{part}"


def _convert(config: ModelConfig, weights: Tensors, name: str) -> np.ndarray:
    array, module = weights[name].astype(np.float32), name.split(".")[-2]
    if config.family.norm == "offset_rms" and module.endswith("norm"):
        array += 1
    if module in ("q_proj", "k_proj") and ARCHITECTURES[config.model_type] in ("llama", "smollm3"):
        # These turn adjacent channels, and not two halves.
        array = array.reshape(-1, 2, config.head_size // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
    if module in (("q_norm",) if config.family.qk_norm else ("q_proj", "q_b_proj")):
        array *= _compare_scales(config, int(name.split(".")[1]))
    if module in ("q_a_proj", "kv_a_proj_with_mqa"):  # the latents' norms have an epsilon of their own
        rank = config.q_lora_rank if module == "q_a_proj" else config.kv_lora_rank
        array[:rank] *= (config.rms_norm_eps / LATENT_EPS) ** 0.5
    return array


def _compare_scales(config: ModelConfig, index: int) -> float:
    """The scale of a layer's scores, over the one that llama.cpp takes."""
    usual = config.head_size**-0.5
    ours = score_scale(config) if config.model_type == "deepseek_v3" else config.layer(index).scale or usual
    if config.model_type == "gemma3_text" and config.num_hidden_layers == 62:  # it takes that for the 27B model
        usual = (config.hidden_size // config.num_attention_heads) ** -0.5
    if config.model_type == "deepseek_v3":  # there it applies YaRN's factor to the scores as well
        usual *= amplitude(config) ** 2
    return ours / usual


def _join(parts: list[Tensor]) -> Tensor:
    rows, *rest = parts[0].shape
    return Tensor((rows * len(parts), *rest), lambda: np.concatenate([part.read() for part in parts]))


def _split_up_projection(both: Tensor, config: ModelConfig) -> tuple[Tensor, Tensor]:
    """By head: that of the keys, transposed to act on the queries, and that of the values."""
    heads, content, rank = config.num_attention_heads, config.qk_nope_head_dim, config.kv_lora_rank
    keys = Tensor((heads, rank, content), lambda: both.read().reshape(heads, -1, rank)[:, :content].mT)
    return keys, Tensor((heads, config.v_head_dim, rank), lambda: both.read().reshape(heads, -1, rank)[:, content:])


_Type = gguf.GGMLQuantizationType
_TYPES = {
    "float32": (_Type.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (_Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (_Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (_Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_KEPT_IN_F32 = ("position_embd.weight", "ffn_gate_inp.weight")  # one is added as it is, and one chooses the experts


def write_gguf(model: StoredModel, file: Path, *, name: str, quantise: bool) -> None:
    tokenizer, family = model.tokenizer, model.config.model_type
    if tokenizer is None:
        raise UserError("A GGUF file includes its tokenizer, and this model has none. Name one with --tokenizer.")
    check_settings(model.config)
    model = untie_head(model) if family == "olmo2" else interleave_rope(model) if family == "deepseek_v3" else model
    writer = gguf.GGUFWriter(file, ARCHITECTURES[family])
    add_vocabulary(writer, tokenizer, model.config)
    weights = model.read()
    matrix_type, file_type = _TYPES["q8_0" if quantise else weights["norm.weight"].dtype.name]
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, model.config)
    _add_sampling(writer, stated_sampling(model.generation_config))

    tensors = list_tensors(model.config, weights)
    types = {key: _choose_type(key, tensor.shape, matrix_type) for key, tensor in tensors.items()}
    left = sum(kind == _Type.F16 for kind in types.values())
    if quantise and left:
        log.info("%d matrices are written as F16, as their rows do not divide into Q8_0's blocks of 32.", left)
    for key, tensor in tensors.items():
        stored = gguf.quant_shape_to_byte_shape(tensor.shape, types[key])
        writer.add_tensor_info(key, stored, np.dtype(np.uint8), int(np.prod(stored)), types[key])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, tensor in tensors.items():
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(tensor.read(), np.float32), types[key]))
    finally:
        writer.close()


def _add_sampling(writer: gguf.GGUFWriter, settings: Mapping[str, float]) -> None:
    keys = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
    for name, value in settings.items():
        if name == "top_k":
            writer.add_int32("general.sampling.top_k", value)
        else:
            writer.add_float32(f"general.sampling.{keys[name]}", value)


def _choose_type(key: str, shape: tuple[int, ...], matrix_type: int) -> int:
    if len(shape) == 1 or key.endswith(_KEPT_IN_F32):
        return _Type.F32
    return _Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0] else matrix_type

"""Writes a model as GGUF, for llama.cpp and Ollama.

- Vectors are always F32.
- A quantised file keeps the embedding and the head in Q8_0, because a small model suffers most from rounding those. A
  matrix whose rows are not a multiple of 32 long is F16.
- From an F32 file, llama.cpp generates the same greedy text as jaxlm if its cache is F32 too
  (`-ctk f32 -ctv f32 -fa off`).
- llama.cpp applies a sliding window only for Gemma. For any other family, the file's context is limited to the window.
- The sampling settings of `generation_config.json` become the file's defaults.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType

from jaxlm.config import ModelConfig
from jaxlm.config.sections import stated_sampling
from jaxlm.convert.gguf_architectures import ARCHITECTURES, Tensor, window_of
from jaxlm.convert.gguf_vocabulary import add_vocabulary
from jaxlm.convert.stored import StoredModel, Tensors
from jaxlm.errors import UserError
from jaxlm.models.decoder import Decoder
from jaxlm.models.families.deepseek import LATENT_EPS
from jaxlm.models.rope import frequencies
from jaxlm.models.weights import MULTIPLIED, roles_of, weights_of

log = logging.getLogger(__name__)

# For each dtype of an export, the type of its matrices and the type that the file declares.
_TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
    "q5_1": (GGMLQuantizationType.Q5_1, LlamaFileType.MOSTLY_Q5_1),
    "q5_0": (GGMLQuantizationType.Q5_0, LlamaFileType.MOSTLY_Q5_0),
    "q4_1": (GGMLQuantizationType.Q4_1, LlamaFileType.MOSTLY_Q4_1),
    "q4_0": (GGMLQuantizationType.Q4_0, LlamaFileType.MOSTLY_Q4_0),
    "mxfp4": (GGMLQuantizationType.MXFP4, LlamaFileType.MOSTLY_MXFP4_MOE),
}
# llama.cpp uses the position embedding and convolutions without converting them. Rounding a router could change its
# choice of experts.
_KEPT_IN_F32 = ("position_embd.weight", "ssm_conv1d.weight", "shortconv.conv.weight", "ffn_gate_inp.weight")
_CONVOLUTIONS = (".conv1d.weight", ".conv.weight")  # they lose their middle axis, whose length is 1
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def write_gguf(model: StoredModel, file: Path, *, name: str, quantisation: str | None) -> None:
    """Without a `quantisation` such as q4_0, the matrices keep their dtype."""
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
    matrix_type, file_type = _TYPES[quantisation or weights["norm.weight"].dtype.name]
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, model.config)
    architecture.add_settings(writer, model.config)
    _add_sampling(writer, stated_sampling(model.generation_config))

    tensors = _list_tensors(model.config, weights)
    types = {key: _choose_type(key, tensor.shape, matrix_type) for key, tensor in tensors.items()}
    unquantised = list(types.values()).count(GGMLQuantizationType.F16)
    if quantisation and unquantised:
        log.info("%d matrices are written as F16, as their rows do not divide into blocks of 32.", unquantised)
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


def with_quantised_values(model: StoredModel, quantisation: str) -> StoredModel:
    """Returns the model with each weight rounded as a file of that type stores it.

    The file's reordering of rows and heads changes no block. Only the keys' half of DeepSeek's `kv_b_proj` is stored
    transposed, and so is rounded in other blocks there.
    """
    architecture = ARCHITECTURES[model.config.model_type]
    model = architecture.prepare(model)
    roles = roles_of(Decoder(model.config))
    matrix_type, _ = _TYPES[quantisation]

    def round_weight(name: str, array: np.ndarray) -> np.ndarray:
        if roles[name] not in MULTIPLIED:
            return array
        kind = _choose_matrix_type(array.shape, matrix_type, has_token_rows=roles[name] != "matrix")
        return gguf.dequantize(gguf.quantize(array.astype(np.float32), kind), kind)

    return model.map_weights(round_weight)


def _choose_type(key: str, shape: tuple[int, ...], matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    if len(shape) == 1 or key.endswith(_KEPT_IN_F32):
        return GGMLQuantizationType.F32
    return _choose_matrix_type(shape, matrix_type, has_token_rows=key in ("token_embd.weight", "output.weight"))


def _choose_matrix_type(
    shape: tuple[int, ...], matrix_type: GGMLQuantizationType, has_token_rows: bool
) -> GGMLQuantizationType:
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    is_quantised = block_size > 1
    if shape[-1] % block_size:
        return GGMLQuantizationType.F16
    return GGMLQuantizationType.Q8_0 if is_quantised and has_token_rows else matrix_type


def _add_sizes(writer: GGUFWriter, config: ModelConfig) -> None:
    architecture = ARCHITECTURES[config.model_type]
    context = config.max_position_embeddings
    window = window_of(config)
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


def _list_tensors(config: ModelConfig, weights: Tensors) -> dict[str, Tensor]:
    """Returns the model's tensors under llama.cpp's names."""
    architecture = ARCHITECTURES[config.model_type]
    tensors = {}
    for name, like in weights_of(Decoder(config)).items():
        shape = like.shape[::2] if name.endswith(_CONVOLUTIONS) else like.shape
        tensors[name] = Tensor(shape, functools.partial(_convert, config, weights, name))
    for index in range(config.num_hidden_layers):
        architecture.regroup(tensors, index, config)

    name_map = gguf.get_tensor_name_map(architecture.id, config.num_hidden_layers)
    tensors = {architecture.renamed.get(name) or _gguf_name(name, name_map): x for name, x in tensors.items()}
    if architecture.has_frequency_table and config.rope_type != "default":
        unscaled = dataclasses.replace(config, rope_type="default", rope_factor=1)
        divisors = frequencies(unscaled, config.head_size) / frequencies(config, config.head_size)
        tensors["rope_freqs.weight"] = Tensor(divisors.shape, lambda: divisors)
    return tensors


def _gguf_name(name: str, name_map: gguf.TensorNameMap) -> str:
    """Looks a tensor up by Hugging Face's key for it. For example, `norm.weight` becomes `output_norm.weight`."""
    if f"model.{name}" in name_map:  # a parameter without a module of its own
        return name_map[f"model.{name}"]
    module, _, part = name.replace("e_score_correction_bias", "e_score_correction.bias").rpartition(".")
    key = f"model.{module}" if f"model.{module}" in name_map else module
    return f"{name_map[key]}.{part}"


def _convert(config: ModelConfig, weights: Tensors, name: str) -> np.ndarray:
    """Reads a tensor, and adjusts it so that llama.cpp computes what jaxlm does."""
    architecture = ARCHITECTURES[config.model_type]
    array = weights[name].astype(np.float32)
    module = name.split(".")[-2]
    if name.endswith(_CONVOLUTIONS):
        return array[:, 0]
    if config.family.norm == "offset_rms" and module.endswith("norm") and ".linear_attn." not in name:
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

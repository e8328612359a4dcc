"""Writes a Llama as GGUF, for llama.cpp and Ollama."""

import dataclasses
import logging
from pathlib import Path

import gguf
import numpy as np

from jaxlm.config import ModelConfig
from jaxlm.convert.formats.gguf_vocabulary import add_vocabulary
from jaxlm.convert.stored import StoredModel
from jaxlm.errors import UserError
from jaxlm.models.decoder import Decoder
from jaxlm.models.execution import Execution
from jaxlm.models.rope import amplitude, frequencies
from jaxlm.models.weights import weights_of

log = logging.getLogger(__name__)

_Type = gguf.GGMLQuantizationType
_TYPES = {
    "float32": (_Type.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (_Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (_Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (_Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


def write_gguf(model: StoredModel, file: Path, *, name: str, quantise: bool) -> None:
    config = model.config
    if model.tokenizer is None:
        raise UserError("A GGUF file includes its tokenizer, and this model has none. Name one with --tokenizer.")
    writer = gguf.GGUFWriter(file, "llama")
    add_vocabulary(writer, model.tokenizer, config)
    tensors = model.read()
    matrix_type, file_type = _TYPES["q8_0" if quantise else tensors["norm.weight"].dtype.name]
    writer.add_name(name)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, config)

    shapes = {key: like.shape for key, like in weights_of(Decoder(config, Execution())).items()}
    types = {key: _type(shape, matrix_type) for key, shape in shapes.items()}
    left = sum(kind == _Type.F16 for kind in types.values())
    if quantise and left:
        log.warning("%d matrices are written as F16, as their rows do not divide into Q8_0's blocks of 32.", left)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, shape in shapes.items():
        stored = gguf.quant_shape_to_byte_shape(shape, types[key])
        theirs = names.get_name(key if key.startswith("lm_head") else f"model.{key}", (".weight", ".bias"))
        writer.add_tensor_info(theirs, stored, np.dtype(np.uint8), int(np.prod(stored)), types[key])
    if (stretch := _stretch(config)) is not None:
        writer.add_tensor_info("rope_freqs.weight", stretch.shape, stretch.dtype, stretch.nbytes)

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key in shapes:
            array = tensors[key].astype(np.float32, copy=False)
            if ".q_proj." in key or ".k_proj." in key:  # llama.cpp turns adjacent channels, and not two halves
                array = (
                    array.reshape(-1, 2, config.head_size // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
                )
            writer.write_tensor_data(gguf.quantize(np.ascontiguousarray(array), types[key]))
        if stretch is not None:
            writer.write_tensor_data(stretch)
    finally:
        writer.close()


def _type(shape: tuple[int, ...], matrix_type: int) -> int:
    if len(shape) == 1:
        return _Type.F32
    return _Type.F16 if shape[-1] % gguf.GGML_QUANT_SIZES[matrix_type][0] else matrix_type


def _add_architecture(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_theta)
    if amplitude(config) != 1:
        writer.add_rope_scaling_attn_factors(amplitude(config))


def _stretch(config: ModelConfig) -> np.ndarray | None:
    """A divisor for each frequency expresses every kind of scaling."""
    if config.rope_type == "default":
        return None
    plain = dataclasses.replace(config, rope_type="default", rope_factor=1)
    return frequencies(plain, config.head_size) / frequencies(config, config.head_size)

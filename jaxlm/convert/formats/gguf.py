"""Writes a model as GGUF, for llama.cpp and Ollama.

Vectors stay F32, and with `q8_0` a matrix whose rows do not divide by 32 is F16. From F32, llama.cpp writes jaxlm's
greedy text if its cache is F32 too (`-ctk f32 -ctv f32 -fa off`). A setting that its code for a family lacks, such as
Qwen3's `attention_bias`, is refused. It slides only Gemma's window, so for any other family the file's context is the
window. The sampling settings of `generation_config.json` are written as the file's defaults.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np

from jaxlm.config.sampling import stated_sampling
from jaxlm.convert.formats.gguf_settings import ARCHITECTURES, add_settings, check_settings
from jaxlm.convert.formats.gguf_tensors import list_tensors
from jaxlm.convert.formats.gguf_vocabulary import add_vocabulary
from jaxlm.convert.formats.vllm import interleave_rope
from jaxlm.convert.stored import StoredModel, untie_head
from jaxlm.errors import UserError

log = logging.getLogger(__name__)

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

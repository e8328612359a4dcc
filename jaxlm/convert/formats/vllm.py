"""vLLM's DeepSeek reads less of a config than transformers does. This is the same model in the form that it assumes.

It never ties the head and always turns adjacent rotary channels, so the export has a head of its own and its rotary
rows in that order. It has no `attention_bias`, and kernels only for latents of 320 or 576 channels; for the presets'
sizes, set `VLLM_MLA_DISABLE=1`. All of this is read from its source, and has not been run.
"""

import dataclasses
import functools
import logging

import numpy as np

import bridge
from jaxlm.convert.stored import StoredModel, Tensors, untie_head

log = logging.getLogger(__name__)

_LATENT_SIZES = (320, 576)  # of its kernels for latent attention


def fit_for_vllm(model: StoredModel) -> StoredModel:
    config = model.config
    if config.attention_bias:
        log.warning("vLLM's DeepSeek has no attention_bias, so only transformers will load this export.")
    if (latent := config.kv_lora_rank + config.qk_rope_head_dim) not in _LATENT_SIZES:
        log.info("vLLM has no kernel for latents of %d channels, so serve this with VLLM_MLA_DISABLE=1.", latent)
    return untie_head(interleave_rope(model))


def interleave_rope(model: StoredModel) -> StoredModel:
    """Moves each rotary channel next to the one that it turns with. They end each head, and the latent."""
    config, rotary = model.config, model.config.qk_rope_head_dim
    if config.rope_interleave:
        return model
    widths = {
        "q_proj": config.head_size,
        "q_b_proj": config.head_size,
        "kv_a_proj_with_mqa": config.kv_lora_rank + rotary,
    }

    def reorder(tensors: Tensors, name: str) -> np.ndarray:
        array, width = tensors[name], widths.get(name.split(".")[-2])
        if width is None:
            return array
        order = np.arange(len(array)).reshape(-1, width)
        order[:, -rotary:] = order[:, -rotary:].reshape(-1, 2, rotary // 2).mT.reshape(-1, rotary)
        return array[order.ravel()]

    def read() -> Tensors:
        tensors = model.read()
        return bridge.LazyTensors({name: functools.partial(reorder, tensors, name) for name in tensors})

    return dataclasses.replace(model, config=dataclasses.replace(config, rope_interleave=True), read=read)

"""What a model costs: parameters, arithmetic and memory."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from jaxlm.kernels.attention import block_size
from jaxlm.models.decoder import Decoder
from jaxlm.models.weights import weights_of


class ParameterCounts(NamedTuple):
    total: int
    without_embeddings: int


def count_parameters(model: Decoder) -> ParameterCounts:
    sizes = {name: math.prod(array.shape) for name, array in weights_of(model, nnx.Param).items()}
    total = sum(sizes.values())
    return ParameterCounts(total, total - sizes["embed_tokens.weight"] - sizes.get("lm_head.weight", 0))


def training_flops_per_token(model: Decoder, seq_len: int) -> int:
    """6N + 12 L d T, as in the PaLM paper: N counts the head but no look-up, and attention counts as not causal."""
    config = model.config
    multiplied = count_parameters(model).without_embeddings + config.vocab_size * config.hidden_size
    return 6 * multiplied + 12 * config.num_hidden_layers * config.num_attention_heads * config.head_size * seq_len


def activation_bytes(model: Decoder, rows: int, seq_len: int) -> int:
    """An estimate, on the high side, of what a forward and backward pass holds besides weights and gradients."""
    config, execution = model.config, model.execution
    tokens, itemsize, layers = rows * seq_len, jnp.dtype(execution.dtype).itemsize, config.num_hidden_layers
    attention = 3 * (config.num_attention_heads + config.kv_heads) * config.head_size
    layer = (6 * config.hidden_size + attention + 5 * config.intermediate_size) * itemsize
    scores = 4 * config.num_attention_heads * seq_len
    if execution.attention == "reference":
        layer += 2 * scores
    kept = layers * (config.hidden_size * itemsize if execution.remat else layer)
    working = 2 * layer + (
        0 if execution.attention == "cudnn" else 3 * scores * (seq_len + block_size(seq_len)) // (2 * seq_len)
    )
    return tokens * (kept + working) + 3 * 4 * min(tokens, execution.loss_chunk) * config.vocab_size

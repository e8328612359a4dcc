"""What a model costs: parameters, arithmetic and memory."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from jaxlm.kernels.grouped_matmul import tile_size
from jaxlm.models.adapters import partition
from jaxlm.models.base import LanguageModel
from jaxlm.models.weights import weights_of


class ParameterCounts(NamedTuple):
    total: int
    embeddings: int
    idle: int
    """Those of the routed experts that a token does not use."""
    trained: int


def count_parameters(model: LanguageModel) -> ParameterCounts:
    config = model.config
    sizes = {name: math.prod(array.shape) for name, array in weights_of(model, nnx.Param).items()}
    one_expert = sum(size for name, size in sizes.items() if ".experts." in name) // config.n_routed_experts
    idle = one_expert * (config.n_routed_experts - config.num_experts_per_tok)
    embeddings = sum(size for name, size in sizes.items() if name.endswith(("embed_tokens.weight", "lm_head.weight")))
    trained = sum(math.prod(array.shape) for array in partition(model)[0].values())
    return ParameterCounts(sum(sizes.values()), embeddings, idle, trained)


def training_flops_per_token(model: LanguageModel, seq_len: int) -> int:
    """6N + 12 L d T, as in the PaLM paper.

    N is the active parameters, with the head but no look-up, and attention counts as if it were not causal.
    Frozen weights have no gradient of their own, which makes it 4N.
    """
    config, counts, members = model.config, count_parameters(model), 1 + len(model.peers)
    active = counts.total - counts.idle - counts.embeddings + members * config.vocab_size * config.hidden_size
    heads = members * config.num_hidden_layers * config.num_attention_heads
    per_weight = 6 if counts.trained == counts.total else 4
    return per_weight * active + 6 * heads * (config.head_size + config.value_size) * seq_len


def activation_bytes(model: LanguageModel, rows: int, seq_len: int) -> int:
    """An estimate of what a forward and backward pass holds besides weights and gradients."""
    config, execution = model.config, model.execution
    tokens, itemsize = rows * (seq_len + model.prompt_length), jnp.dtype(execution.dtype).itemsize
    layers = [_layer_width(model, index, tokens) * itemsize for index in range(config.num_hidden_layers)]
    scores = 4 * config.num_attention_heads * seq_len  # bytes a token, in fp32
    if execution.attention == "reference" or not config.causal:
        layers = [layer + 2 * scores for layer in layers]
    kept = len(layers) * config.hidden_size * itemsize if execution.remat else sum(layers)
    logits = 4 * min(tokens, execution.loss_chunk) * config.vocab_size
    if execution.attention == "cudnn":  # it holds no scores, and the layers' backward pass comes after the logits
        working = max(tokens * (2 + execution.remat) * max(layers), logits)
    else:
        working = tokens * 3 * (max(layers) + scores) + 2 * logits
    return int(tokens * kept + working) + sum(activation_bytes(peer, rows, seq_len) for peer in model.peers)


def _layer_width(model: LanguageModel, index: int, tokens: int) -> float:
    """How many numbers a layer keeps of each token for the backward pass."""
    config, kernel = model.config, model.execution.experts
    attention = 2 * (config.num_attention_heads + config.kv_heads) * max(config.head_size, config.value_size)
    common = 4 * config.hidden_size + attention  # each half's input, and its norm or attention's copies
    if index not in config.expert_layers:
        return common + 2 * config.intermediate_size
    experts, k, inner = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    if kernel == "dense":
        return common + 2 * (experts + config.n_shared_experts) * inner
    slots = k + experts * tile_size(tokens * k, experts, kernel) / tokens
    return common + 2 * slots * config.hidden_size + 2 * (slots + config.n_shared_experts) * inner

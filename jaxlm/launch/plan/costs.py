"""What a model costs: parameters, arithmetic and memory."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from jaxlm.kernels import attention, grouped_matmul
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import FROZEN_MODELS, PlainModel, partition
from jaxlm.models.execution import Workload, attention_shape, experts_shape
from jaxlm.models.weights import Adapting, role_of, variables_of, weights_of


class ParameterCounts(NamedTuple):
    total: int
    embeddings: int
    idle: int
    """Those of the routed experts that a token does not use."""
    trained: int


def count_parameters(model: LanguageModel) -> ParameterCounts:
    """With its ensemble, and without the models that an objective holds frozen."""
    config, params = model.config, variables_of(model, nnx.Param)
    shapes = {name: x.get_value().shape for name, x in params.items() if not name.startswith(FROZEN_MODELS)}
    by_token = [
        x for name, x in shapes.items() if role_of(params[name]) in ("embedding", "head") and config.vocab_size in x
    ]
    stacks = [x for name, x in shapes.items() if ".experts." in name]
    one_expert = _count(stacks) // config.n_routed_experts
    return ParameterCounts(
        total=_count(shapes.values()),
        embeddings=_count(by_token),
        idle=one_expert * (config.n_routed_experts - config.num_experts_per_tok),
        trained=_count(x.shape for x in partition(model).trained.values()),
    )


def flops_per_weight(model: LanguageModel) -> float:
    """For each token. A frozen weight has no gradient of its own, which makes it 4 in place of 6."""
    counts = count_parameters(model)
    return 4 if weights_of(model, Adapting) else 4 + 2 * counts.trained / counts.total


def training_flops_per_token(model: LanguageModel, seq_len: int) -> int:
    """6N + 12 L d T, as in the PaLM paper, and a forward pass of each frozen model.

    N is the active parameters, with the head but no look-up, and attention counts as if it were not causal.
    A sliding layer has its window for T.
    """
    config, counts, members = model.config, count_parameters(model), 1 + len(model.ensemble)
    active = counts.total - counts.idle - counts.embeddings + members * config.vocab_size * config.hidden_size
    keys = sum(min(layer.window or seq_len, seq_len) for layer in config.layers)
    attending = 6 * members * config.num_attention_heads * (config.head_size + config.value_size) * keys
    frozen = sum(training_flops_per_token(other, seq_len) // 3 for other in model.frozen_models.values())
    return round(flops_per_weight(model) * active) + attending + frozen


def step_bytes(model: LanguageModel, rows: int, workload: Workload, fsdp: int, summed: bool) -> int:
    """An estimate of one device's memory during a step. Gradients may be `summed`, over micro-batches or devices."""
    counts, execution = count_parameters(model), model.execution
    itemsize, in_layers = jnp.dtype(execution.dtype).itemsize, counts.total - counts.embeddings
    trained_share = counts.trained / counts.total
    copies = itemsize * (fsdp > 1 or itemsize < 4)
    state = 4 * (counts.total + 2 * counts.trained) / fsdp
    frozen = (
        itemsize
        * (1 / fsdp + (fsdp > 1))
        * sum(count_parameters(other).total for other in model.frozen_models.values())
    )
    logits = 4 * min(rows * workload.time, execution.loss_chunk)
    frozen += sum(logits * other.config.vocab_size for other in model.frozen_models.values())
    embeddings = counts.embeddings * (itemsize + 4 * (fsdp > 1) + 4 * (1 + summed) * trained_share)
    if execution.gather_by_layer:
        whole = 2 * (itemsize + 4) * in_layers / model.config.num_hidden_layers  # two layers, with their gradients
        layers = whole + 4 * in_layers * trained_share / fsdp
    else:  # XLA's CPU compiler holds a sum and its term in full
        gradients = 4 + 4 * summed if execution.on_cpu else max(itemsize, 4 * summed)
        layers = in_layers * (copies + gradients * trained_share)
    return int(state + frozen + embeddings + layers) + activation_bytes(model, rows, workload)


def activation_bytes(model: LanguageModel, rows: int, workload: Workload) -> int:
    """An estimate of what a forward and backward pass holds besides weights and gradients."""
    config, execution = model.config, model.execution
    tokens, itemsize = rows * workload.time, jnp.dtype(execution.dtype).itemsize
    plain = isinstance(model, PlainModel)  # it is taken to have the config's sizes, and to hold all scores and logits
    kernel = attention.KERNELS["reference" if plain or not config.causal else execution.attention]
    shape = attention_shape(config, workload, execution.dtype)

    # In bytes for each token.
    widths = [_layer_width(model, index, tokens) for index in range(config.num_hidden_layers)]
    layers = [width * itemsize + kernel.kept_bytes(shape) for width in widths]
    kept = len(layers) * config.hidden_size * itemsize if execution.remat else sum(layers)
    scratch = kernel.scratch_bytes(shape)

    logits = 4 * (tokens if plain else min(tokens, execution.loss_chunk)) * config.vocab_size
    if kernel.fused:  # the layers' backward pass comes after the logits, and takes their place
        working = max(tokens * ((2 + execution.remat) * max(layers) + scratch), logits)
    else:
        working = tokens * (3 * max(layers) + scratch) + 2 * logits
    return int(tokens * kept + working) + sum(activation_bytes(other, rows, workload) for other in model.ensemble)


def _count(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _layer_width(model: LanguageModel, index: int, tokens: int) -> float:
    """How many numbers a layer keeps of each token for the backward pass."""
    config, execution = model.config, model.execution
    heads = 2 * (config.num_attention_heads + config.kv_heads) * max(config.head_size, config.value_size)
    common = 4 * config.hidden_size + heads  # each half's input, and its norm or attention's copies
    if config.family.qk_norm:  # the norms keep the whole projection
        common += (config.num_attention_heads + 2 * config.kv_heads) * config.head_size
    if config.family.norms != "pre":  # a norm keeps the branch's output
        common += 2 * config.hidden_size
    if not (mlp := config.layer(index).mlp).endswith("experts"):
        return common + (1 if mlp == "tanh_gelu" else 2) * config.intermediate_size
    routed = grouped_matmul.KERNELS[execution.experts].kept_numbers(experts_shape(config, execution.dtype), tokens)
    return common + routed + 2 * config.n_shared_experts * config.moe_intermediate_size

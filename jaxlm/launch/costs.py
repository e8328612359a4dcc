"""Counts a model's parameters and FLOPs, and estimates the memory of its training step."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx

from jaxlm.kernels import attention, grouped_matmul
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import FROZEN_MODELS, PlainModel, partition
from jaxlm.models.execution import Workload, experts_shape
from jaxlm.models.weights import AdapterVariable, role_of, variables_of, weights_of


class ParameterCounts(NamedTuple):
    total: int
    embeddings: int
    idle: int
    """The parameters of the routed experts that any one token is not sent to."""
    trained: int


def count_parameters(model: LanguageModel) -> ParameterCounts:
    """Includes the model's ensemble, but not the objective's frozen models."""
    config = model.config
    shapes = {}
    embeddings = []
    for name, param in variables_of(model, nnx.Param).items():
        if name.startswith(FROZEN_MODELS):
            continue
        shapes[name] = param.get_value().shape
        if role_of(param) in ("embedding", "head") and config.vocab_size in shapes[name]:
            embeddings.append(shapes[name])
    one_expert = _count(shape for name, shape in shapes.items() if ".experts." in name) // config.n_routed_experts
    return ParameterCounts(
        total=_count(shapes.values()),
        embeddings=_count(embeddings),
        idle=one_expert * (config.n_routed_experts - config.num_experts_per_tok),
        trained=_count(array.shape for array in partition(model).trained.values()),
    )


def flops_per_weight(model: LanguageModel) -> float:
    """The FLOPs of a step for each weight and token: 6 for a trained weight, and 4 for one that needs no gradient."""
    counts = count_parameters(model)
    return 4 if weights_of(model, AdapterVariable) else 4 + 2 * counts.trained / counts.total


def training_flops_per_token(model: LanguageModel, seq_len: int) -> int:
    """6N + 12 L d T, as in the PaLM paper, and a forward pass of each frozen model.

    N is the active parameters, with the head but without the embedding. The second term is the token mixers' own work.
    In a sliding-window layer, T is the window.
    """
    config = model.config
    counts = count_parameters(model)
    members = 1 + len(model.ensemble)
    active = counts.total - counts.idle - counts.embeddings + members * config.vocab_size * config.hidden_size
    mixing = members * sum(cost.flops for cost in model.mixer_costs(Workload(seq_len, masked=False)))
    frozen = sum(training_flops_per_token(other, seq_len) // 3 for other in model.frozen_models.values())
    return round(flops_per_weight(model) * active) + mixing + frozen


def step_bytes(model: LanguageModel, rows: int, workload: Workload, fsdp: int, sums_gradients: bool) -> int:
    """Estimates one device's memory during a step. `sums_gradients` is true with several micro-batches or devices."""
    counts = count_parameters(model)
    execution = model.execution
    itemsize = jnp.dtype(execution.dtype).itemsize
    is_sharded = fsdp > 1
    trained_share = counts.trained / counts.total
    state = 4 * (counts.total + 2 * counts.trained) / fsdp  # fp32 weights, and two moments for each that is trained

    frozen = 0.0
    for other in model.frozen_models.values():
        copies = 1 / fsdp + 1 if is_sharded else 1  # this device's shard, and the gathered whole
        if execution.scan_layers:  # the stacked copy
            copies += 1
        logits = 4 * min(rows * workload.time, execution.loss_chunk) * other.config.vocab_size
        frozen += itemsize * copies * count_parameters(other).total + logits

    # These are bytes for each parameter.
    gathered_embedding = 4 if is_sharded else 0
    embedding_gradient = 8 if sums_gradients else 4
    embeddings = counts.embeddings * (itemsize + gathered_embedding + embedding_gradient * trained_share)

    in_layers = counts.total - counts.embeddings
    if execution.gather_by_layer:
        two_layers = 2 * (itemsize + 4) * in_layers / model.config.num_hidden_layers  # whole, with their gradients
        layers = two_layers + 4 * in_layers * trained_share / fsdp
    else:
        working_copy = itemsize if is_sharded or itemsize < 4 else 0
        layers = in_layers * (
            working_copy + _gradient_bytes(execution.on_cpu, itemsize, sums_gradients) * trained_share
        )
    if execution.scan_layers:  # the stacked copy of the weights
        layers += itemsize * in_layers / (fsdp if execution.gather_by_layer else 1)
    return int(state + frozen + embeddings + layers) + activation_bytes(model, rows, workload)


def restacking_bytes(model: LanguageModel, fsdp: int) -> int:
    """The memory that stacking a scanned run's weights and moments may leave in holes, which a step cannot use.

    An accelerator's allocator never moves an array, and a step needs its working memory in one piece. At worst, no
    stack fits where the separate arrays were.
    """
    if model.execution.on_cpu or not model.execution.scan_layers or fsdp > 1:
        return 0
    trained = partition(model).trained
    total = 0
    for name, weight in weights_of(model).items():
        if "layers" in name.split("."):
            copies = 3 if name in trained else 1  # a trained weight has two moments
            total += copies * weight.size * weight.dtype.itemsize
    return total


def _gradient_bytes(on_cpu: bool, itemsize: int, sums_gradients: bool) -> int:
    """The bytes for one parameter's gradient. A sum is kept in fp32."""
    if on_cpu:  # XLA's CPU compiler holds both the sum and the next term in full
        return 8 if sums_gradients else 4
    return 4 if sums_gradients else itemsize


def activation_bytes(model: LanguageModel, rows: int, workload: Workload) -> int:
    """Estimates what a forward and backward pass holds besides weights and gradients."""
    config = model.config
    execution = model.execution
    tokens = rows * workload.time
    itemsize = jnp.dtype(execution.dtype).itemsize
    # A user's plain module is assumed to have the config's sizes, and to hold all attention scores and all logits.
    is_plain = isinstance(model, PlainModel)
    kernel = attention.KERNELS["reference" if is_plain or not config.causal else execution.attention]
    mixers = model.mixer_costs(workload)

    # These are bytes for each token.
    layers = [_layer_width(model, index, tokens) * itemsize + mixer.kept_bytes for index, mixer in enumerate(mixers)]
    kept = len(layers) * config.hidden_size * itemsize if execution.remat else sum(layers)
    scratch = max(mixer.scratch_bytes for mixer in mixers)

    logit_rows = tokens if is_plain else min(tokens, execution.loss_chunk)
    logits = 4 * logit_rows * config.vocab_size
    if kernel.fused:  # the layers' backward pass comes after the logits, and reuses their memory
        live_layers = 3 if execution.remat else 2
        working = max(tokens * (live_layers * max(layers) + scratch), logits)
    else:
        working = tokens * (3 * max(layers) + scratch) + 2 * logits
    return int(tokens * kept + working) + sum(activation_bytes(other, rows, workload) for other in model.ensemble)


def _count(shapes: Iterable[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _layer_width(model: LanguageModel, index: int, tokens: int) -> float:
    """How many numbers a layer keeps of each token for the backward pass, besides those of its mixer."""
    config = model.config
    execution = model.execution
    common = 4 * config.hidden_size  # the inputs of the mixer and the MLP, before and after their norms
    if config.family.norms != "pre":  # a norm keeps the branch's output
        common += 2 * config.hidden_size
    mlp = config.layer(index).mlp
    if not mlp.endswith("experts"):
        projections = 1 if mlp == "tanh_gelu" else 2  # a gated MLP keeps both its gate and its up projection
        return common + projections * config.intermediate_size
    routed = grouped_matmul.KERNELS[execution.experts].saved_activations(experts_shape(config, execution.dtype), tokens)
    return common + routed + 2 * config.n_shared_experts * config.moe_intermediate_size

"""Keeps the experts of a mixture evenly loaded, through the router's bias and two optional losses."""

import contextlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.config import RouterConfig
from jaxlm.data.batch import Batch
from jaxlm.losses.sums import LossFunction, call_loss
from jaxlm.models.base import LanguageModel
from jaxlm.models.moe import Routing
from jaxlm.models.weights import Weights


class StepSums(NamedTuple):
    """A loss function's sums, with the routers' statistics that the training step needs."""

    loss: Float[Array, ""]
    """The loss that is minimised. It includes the routers' losses."""
    count: Float[Array, ""]  # type: ignore[assignment]
    tokens: Float[Array, ""]
    """The number of tokens in the batch, without padding."""
    metrics: dict[str, Float[Array, ""]]
    loads: dict[int, Int[Array, " experts"]]
    """The number of tokens that each expert got, by the index of the layer."""


def sum_with_routers(loss_function: LossFunction, model: LanguageModel, batch: Batch, config: RouterConfig) -> StepSums:
    """Calls a loss function, and adds the routers' losses and loads. Both share one forward pass."""
    routing: dict[int, Routing] = {}
    with contextlib.ExitStack() as stack:
        if model.config.expert_layers:
            routing = stack.enter_context(model.share_forward(batch)).routing
        loss, count, further_metrics = call_loss(loss_function, model, batch)
    metrics = {"loss": loss, **(further_metrics or {})}
    real = jax.lax.cummax(abs(batch.weights), axis=1, reverse=True) > 0  # padding is what follows a row's last target

    if routing and (config.balance_loss or config.z_loss):
        # The step divides by `count`, which may count pairs or rows. These weights still give a mean over tokens.
        total = abs(batch.weights).sum()
        weights = abs(batch.weights) * jax.lax.stop_gradient(count / jnp.where(total > 0, total, 1))
        if config.balance_loss:
            per_row = sum(balance_loss(layer, real) for layer in routing.values()) / len(routing)
            metrics["balance_loss"] = (weights.sum(1) * per_row).sum()
            loss += config.balance_loss * metrics["balance_loss"]
        if config.z_loss:
            per_token = sum(z_loss(layer) for layer in routing.values()) / len(routing)
            metrics["z_loss"] = (weights * per_token).sum()
            loss += config.z_loss * metrics["z_loss"]

    loads = {index: row_loads(layer, real).sum(0) for index, layer in routing.items()}
    return StepSums(loss, count, real.sum(dtype=float), metrics, loads)


def row_loads(routing: Routing, real: Bool[Array, "batch time"]) -> Int[Array, "batch experts"]:
    """Counts the tokens of each row that each expert got. `real` is false for padding."""
    given = routing.chosen[..., None] == jnp.arange(routing.logits.shape[-1])
    return (given & real[..., None, None]).sum((1, 2))


def balance_loss(routing: Routing, real: Bool[Array, "batch time"]) -> Float[Array, " batch"]:
    """DeepSeek-V3's sequence-wise loss: each expert's share of the tokens times its share of the scores.

    It is scaled so that an even load gives 1.
    """
    experts = routing.logits.shape[-1]
    k = routing.chosen.shape[-1]
    length = jnp.maximum(real.sum(1, keepdims=True), 1)
    scores = jax.nn.softmax(jax.nn.log_sigmoid(routing.logits))
    score_share = (scores * real[..., None]).sum(1) / length
    return experts * (row_loads(routing, real) / (k * length) * score_share).sum(-1)


def z_loss(routing: Routing) -> Float[Array, "batch time"]:
    return jnp.square(jax.nn.logsumexp(routing.logits, axis=-1))


def rebalance(buffers: Weights, loads: dict[int, Int[Array, " experts"]], rate: float) -> Weights:
    """Moves each bias by `rate`: up for an expert below the mean load, and down for one above."""
    moved = dict(buffers)
    for layer, load in loads.items():
        name = f"layers.{layer}.mlp.gate.e_score_correction_bias"
        if name in moved:  # the bias may be frozen, and latent_moe has none
            moved[name] += rate * jnp.sign(load.sum() / len(load) - load)
    return moved


def imbalance(loads: dict[int, Int[Array, " experts"]]) -> dict[str, Float[Array, ""]]:
    """The busiest expert's load over the mean load: averaged over the layers, and in the worst of them."""
    if not loads:
        return {}
    ratios = jnp.stack([load.max() * len(load) / jnp.maximum(load.sum(), 1) for load in loads.values()])
    return {"load_imbalance": ratios.mean(), "load_imbalance_max": ratios.max()}

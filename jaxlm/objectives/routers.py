"""Keeps the experts evenly loaded: by the router's bias, and by two optional losses."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.models.moe import Routing
from jaxlm.models.weights import Weights


def row_loads(routing: Routing, real: Bool[Array, "batch time"]) -> Int[Array, "batch experts"]:
    """How many real tokens of each row each expert was given."""
    given = routing.chosen[..., None] == jnp.arange(routing.logits.shape[-1])
    return (given & real[..., None, None]).sum((1, 2))


def balance_loss(routing: Routing, real: Bool[Array, "batch time"]) -> Float[Array, " batch"]:
    """DeepSeek-V3's sequence-wise loss: each expert's share of the tokens times its share of the scores. 1 if even."""
    experts, k = routing.logits.shape[-1], routing.chosen.shape[-1]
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
        if (name := f"layers.{layer}.mlp.gate.e_score_correction_bias") in moved:  # not if frozen, or in latent_moe
            moved[name] += rate * jnp.sign(load.sum() / len(load) - load)
    return moved


def imbalance(loads: dict[int, Int[Array, " experts"]]) -> dict[str, Float[Array, ""]]:
    """The busiest expert's load over the mean load: averaged over the layers, and in the worst of them."""
    if not loads:
        return {}
    ratios = jnp.stack([load.max() * len(load) / jnp.maximum(load.sum(), 1) for load in loads.values()])
    return {"load_imbalance": ratios.mean(), "load_imbalance_max": ratios.max()}

"""AdamW over weights by name. Its state is stored by name too, never as optax's tuple, whose paths move."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxlm.config import OptimizerConfig
from jaxlm.models.weights import Weights


class Moments(NamedTuple):
    updates: Int[Array, ""]
    mu: Weights
    nu: Weights


def decayed(config: OptimizerConfig, params: Weights) -> dict[str, bool]:
    """Which parameters get weight decay. Norms and biases are the vectors."""
    return {name: config.decay_norms_and_biases or param.ndim > 1 for name, param in params.items()}


def apply_gradients(
    config: OptimizerConfig, params: Weights, moments: Moments, sums: Weights, count: Array, lr: Array
) -> tuple[Weights, Moments, Float[Array, ""]]:
    """One update, from gradients summed over `count` tokens. Also returns the mean gradient's norm before clipping."""
    # The mean and the clipping are one factor, so that the gradients are read twice and never rewritten.
    norm = optax.tree.norm(sums) / count
    factor = (jnp.minimum(1, config.clip_norm / norm) if config.clip_norm else 1) / count
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)
    decay = optax.add_decayed_weights(config.weight_decay, decayed(config, params))
    directions, state = adam.update(optax.tree.scale(factor, sums), optax.ScaleByAdamState(*moments))
    directions, _ = decay.update(directions, decay.init(params), params)
    return jax.tree.map(lambda param, step: param - lr * step, params, directions), Moments(*state), norm

"""AdamW and Muon over weights by name. Their state is stored by name too, never as optax's tuple, whose paths move."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from jaxlm.config import OptimizerConfig
from jaxlm.models.weights import Weights

_ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one rate serves both (arXiv 2502.16982)


class Moments(NamedTuple):
    updates: Int[Array, ""]
    mu: Weights
    nu: Weights
    """Of the parameters that AdamW updates. Muon has no second moment."""


def decayed(config: OptimizerConfig, params: Weights) -> dict[str, bool]:
    return {name: config.decays(name, param.ndim) for name, param in params.items()}


def under_adamw(kind: str, params: Weights) -> Weights:
    """Muon takes the matrices inside the layers, each expert's by itself, but not the routers."""
    return {
        name: param
        for name, param in params.items()
        if kind == "adamw" or param.ndim == 1 or not name.startswith("layers.") or name.endswith("mlp.gate.weight")
    }


def apply_gradients(
    config: OptimizerConfig, params: Weights, moments: Moments, gradients: Weights, lr: Array, finite: Array
) -> tuple[Weights, Moments]:
    """One update or, unless `finite`, the same values.

    Skipping is done by zeroing the factors. To choose between the old and the new state, XLA would copy all of it.
    """
    gradients = jax.tree.map(lambda gradient: jnp.where(finite, gradient, 0), gradients)
    beta1, beta2 = (jnp.where(finite, beta, 1) for beta in (config.beta1, config.beta2))
    rest1, rest2 = (jnp.where(finite, 1 - beta, 0) for beta in (config.beta1, config.beta2))
    mu = {name: beta1 * moments.mu[name] + rest1 * gradients[name] for name in moments.nu}
    nu = {name: beta2 * moments.nu[name] + rest2 * gradients[name] ** 2 for name in moments.nu}
    mean = optax.tree.bias_correction(mu, config.beta1, moments.updates + 1)
    square = optax.tree.bias_correction(nu, config.beta2, moments.updates + 1)
    directions = {name: mean[name] / (jnp.sqrt(square[name]) + config.eps) for name in nu}
    if matrices := {name: gradient for name, gradient in gradients.items() if name not in nu}:
        orthogonal, momentum = _muon(config, matrices, moments)
        directions |= orthogonal
        mu |= {name: jnp.where(finite, new, moments.mu[name]) for name, new in momentum.items()}

    decay = optax.add_decayed_weights(config.weight_decay, decayed(config, params))
    directions, _ = decay.update(directions, decay.init(params), params)
    updated = jax.tree.map(lambda param, step: param - jnp.where(finite, lr, 0) * step, params, directions)
    return updated, Moments(moments.updates + finite, mu, nu)


def clipped_mean(config: OptimizerConfig, sums: Weights, count: Array) -> tuple[Weights, Float[Array, ""]]:
    """The gradient to apply, from its sum over `count` tokens, and its norm before clipping."""
    # The mean and the clipping are one factor, so that the gradients are read twice and never rewritten.
    # XLA's CPU scheduler follows this sum. In any other order, it puts off the matrices' gradients until the backward
    # pass is over, and keeps what they are made from: nearly twice the memory.
    norm = optax.tree.norm([sums[name] for name in sorted(sums, key=_depth, reverse=True)]) / count
    return optax.tree.scale((jnp.minimum(1, config.clip_norm / norm) if config.clip_norm else 1) / count, sums), norm


def _depth(name: str) -> float:
    module, _, rest = name.partition(".")
    return int(rest.partition(".")[0]) if module == "layers" else math.inf if module in ("norm", "lm_head") else -1


def _muon(config: OptimizerConfig, gradients: Weights, moments: Moments) -> tuple[Weights, Weights]:
    axes = {name: optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2) for name, x in gradients.items()}
    muon = optax.contrib.scale_by_muon(beta=config.muon_momentum, weight_dimension_numbers=axes)
    # A huge count turns off optax's bias correction, which neither the published Muon nor torch's has.
    state = muon.init({})._replace(count=jnp.int32(2**30), mu={name: moments.mu[name] for name in gradients})
    directions, state = muon.update(gradients, state)
    return {name: _ADAMW_UPDATE_RMS * math.sqrt(max(x.shape[-2:])) * x for name, x in directions.items()}, state.mu

"""AdamW and Muon, as optax transformations over weights by name."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxlm.config import OptimizerConfig
from jaxlm.models.weights import Role, Weights
from jaxlm.optimizers.muon import muon_directions
from jaxlm.optimizers.update import Optimizer


class AdamState(NamedTuple):
    """Checkpoints and PyTorch's exports hold these fields. The paths in a chain's own state would move with it."""

    updates: Int[Array, ""]
    mu: Weights
    nu: Weights
    """Of the parameters that AdamW updates. Muon has no second moment."""


def make_optimizer(
    config: OptimizerConfig, roles: Mapping[str, Role], dtype: str = "float32", mesh: Mesh | None = None
) -> Optimizer:
    """Muon takes the matrices inside the layers, each expert's by itself, and AdamW all else.

    Muon's matmuls are in `dtype`, and are shared out among the devices of `mesh`.
    """
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)

    def split(tree: Weights) -> tuple[Weights, Weights]:
        for_muon = {name: x for name, x in tree.items() if config.kind == "muon" and roles[name] == "matrix"}
        return {name: x for name, x in tree.items() if name not in for_muon}, for_muon

    def init(params: Weights) -> AdamState:
        return AdamState(jnp.int32(0), optax.tree.zeros_like(params), optax.tree.zeros_like(split(params)[0]))

    def descend(directions: Weights, params: Weights, lr: Array, weight_decay: float) -> Weights:
        decayed = {name: is_decayed(config, name, roles[name]) for name in params}
        step = optax.chain(optax.add_decayed_weights(weight_decay, decayed), optax.scale_by_learning_rate(lr))
        return step.update(directions, step.init(params), params)[0]

    def update(lr: Array, gradients: Weights, state: AdamState, params: Weights) -> tuple[Weights, AdamState]:
        (for_adam, for_muon), (adam_mu, muon_mu) = split(gradients), split(state.mu)
        adam_params, muon_params = split(params)
        directions, moments = adam.update(for_adam, optax.ScaleByAdamState(state.updates, adam_mu, state.nu))
        orthogonal, muon_mu = muon_directions(config, for_muon, muon_mu, dtype, mesh)
        updates = descend(directions, adam_params, lr, config.weight_decay)
        updates |= descend(orthogonal, muon_params, lr * config.muon_lr_ratio, config.decay_of_muon)
        return updates, AdamState(moments.count, moments.mu | muon_mu, moments.nu)

    return lambda lr: optax.GradientTransformation(init, functools.partial(update, lr))


def is_decayed(config: OptimizerConfig, name: str, role: Role) -> bool:
    return config.decays(name, axes=1 if role in ("norm", "bias") else 2)

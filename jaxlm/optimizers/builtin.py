"""The built-in optimizers, AdamW and Muon, as optax transformations of a flat dict of weights."""

import fnmatch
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
    """The state of both built-in optimizers.

    Checkpoints and PyTorch exports rely on these field names. The key paths in the state of an `optax.chain` would
    change whenever the chain does.
    """

    updates: Int[Array, ""]
    """The number of updates so far."""
    mu: Weights
    """AdamW's first moment, or Muon's momentum, for every trained parameter."""
    nu: Weights
    """The second moment, for only the parameters that AdamW updates."""


def make_optimizer(
    config: OptimizerConfig, roles: Mapping[str, Role], dtype: str = "float32", mesh: Mesh | None = None
) -> Optimizer:
    """Builds AdamW or Muon, as `config.kind` says.

    Muon updates only the matrices inside the layers, and treats each expert's matrix separately. AdamW updates all
    other parameters. Muon's matmuls run in `dtype`, and are divided among the devices of `mesh`.
    """
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.eps)

    def uses_muon(name: str) -> bool:
        return config.kind == "muon" and roles[name] == "matrix"

    def adam_part(tree: Weights) -> Weights:
        return {name: x for name, x in tree.items() if not uses_muon(name)}

    def muon_part(tree: Weights) -> Weights:
        return {name: x for name, x in tree.items() if uses_muon(name)}

    def init(params: Weights) -> AdamState:
        return AdamState(jnp.int32(0), mu=optax.tree.zeros_like(params), nu=optax.tree.zeros_like(adam_part(params)))

    def to_updates(directions: Weights, params: Weights, lr: Array, weight_decay: float) -> Weights:
        """Returns `-lr * (direction + weight_decay * param)` for each parameter."""
        decay_mask = {name: is_decayed(config, name, roles[name]) for name in params}
        chain = optax.chain(optax.add_decayed_weights(weight_decay, decay_mask), optax.scale_by_learning_rate(lr))
        updates, _ = chain.update(directions, chain.init(params), params)
        return updates

    def update(lr: Array, gradients: Weights, state: AdamState, params: Weights) -> tuple[Weights, AdamState]:
        adam_state = optax.ScaleByAdamState(state.updates, adam_part(state.mu), state.nu)
        by_adam, adam_state = adam.update(adam_part(gradients), adam_state)
        by_muon, momentum = muon_directions(config, muon_part(gradients), muon_part(state.mu), dtype, mesh)
        updates = to_updates(by_adam, adam_part(params), lr, config.weight_decay)
        updates |= to_updates(by_muon, muon_part(params), lr * config.muon_lr_ratio, config.decay_of_muon)
        return updates, AdamState(adam_state.count, adam_state.mu | momentum, adam_state.nu)

    return lambda lr: optax.GradientTransformation(init, functools.partial(update, lr))


def is_decayed(config: OptimizerConfig, name: str, role: Role) -> bool:
    """Returns whether a parameter gets weight decay."""
    if any(fnmatch.fnmatchcase(name, pattern) for pattern in config.no_decay):
        return False
    return config.decay_norms_and_biases or role not in ("norm", "bias")

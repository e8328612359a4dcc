"""Applies any optax transformation, and gives its state the form in which it is stored."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from jaxlm.models.weights import Weights

Optimizer = Callable[[Array], optax.GradientTransformation]
"""From the learning rate to a transformation. It is called inside the step, so the rate is a traced value."""

FlatState = dict[tuple[str, ...], Any]
"""The leaves of an optimizer's state, by key path."""


def apply_gradients(
    transformation: optax.GradientTransformation, params: Weights, state: PyTree, gradients: Weights, loss: Array
) -> tuple[Weights, PyTree]:
    def holds_rate(node: object) -> bool:
        return hasattr(node, "hyperparams")

    def refresh(old: PyTree, new: PyTree) -> PyTree:
        return old._replace(hyperparams=new.hyperparams) if holds_rate(old) else old

    # optax.inject_hyperparams keeps the rate in its state, where it would stay the first step's.
    state = jax.tree.map(refresh, state, transformation.init(params), is_leaf=holds_rate)
    updates, state = optax.with_extra_args_support(transformation).update(gradients, state, params, value=loss)
    return optax.apply_updates(params, updates), state


def global_norm(gradients: Weights) -> Float[Array, ""]:
    """Summed from the last layer to the first.

    XLA's CPU scheduler follows this sum. In any other order, it puts off the matrices' gradients until the backward
    pass is over, and keeps what they are made from: nearly twice the memory.
    """

    def depth(name: str) -> float:
        layer = re.match(r"layers\.(\d+)", name)
        return int(layer[1]) if layer else math.inf if name.startswith(("norm.", "lm_head.")) else -1

    return optax.tree.norm([gradients[name].astype(jnp.float32) for name in sorted(gradients, key=depth, reverse=True)])


def flatten_state(state: PyTree) -> FlatState:
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path) or ("state",): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def unflatten_state(leaves: FlatState, like: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[path] for path in flatten_state(like)])


def covers(leaves: FlatState, like: PyTree) -> bool:
    """Whether a state of these shapes can be taken from the leaves, as it can after more weights are frozen."""

    def shape(leaf: jax.ShapeDtypeStruct) -> tuple[int, ...]:  # a random key is stored as its bits
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return (jax.eval_shape(jax.random.key_data, leaf) if is_key else leaf).shape

    return all(path in leaves and shape(leaves[path]) == shape(x) for path, x in flatten_state(like).items())

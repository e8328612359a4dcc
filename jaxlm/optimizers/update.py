"""Applies any optax transformation, and converts its state to and from the flat form that checkpoints hold."""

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
"""A function from the learning rate to a transformation. It is called inside the jitted step, with a traced rate."""

FlatState = dict[tuple[str, ...], Any]
"""The leaves of an optimizer's state by their key paths, such as `("mu", "norm.weight")`."""


def apply_gradients(
    transformation: optax.GradientTransformation, params: Weights, state: PyTree, gradients: Weights, loss: Array
) -> tuple[Weights, PyTree]:
    """Returns the parameters and the optimizer's state after one update."""
    state = _refresh_hyperparams(state, transformation.init(params))
    updates, state = optax.with_extra_args_support(transformation).update(gradients, state, params, value=loss)
    return optax.apply_updates(params, updates), state


def _refresh_hyperparams(state: PyTree, fresh_state: PyTree) -> PyTree:
    """Copies this step's hyperparameters into `state`.

    `optax.inject_hyperparams` stores the learning rate in its state, where it would keep the first step's value.
    """

    def has_hyperparams(node: object) -> bool:
        return hasattr(node, "hyperparams")

    def refresh(node: PyTree, fresh_node: PyTree) -> PyTree:
        return node._replace(hyperparams=fresh_node.hyperparams) if has_hyperparams(node) else node

    return jax.tree.map(refresh, state, fresh_state, is_leaf=has_hyperparams)


def global_norm(gradients: Weights) -> Float[Array, ""]:
    """Returns the L2 norm of all gradients together.

    The sum runs from the last layer to the first, because XLA's CPU scheduler follows its order. With any other order,
    XLA postpones the matrices' gradients until the end of the backward pass and keeps their inputs until then, which
    takes nearly twice the memory.
    """
    names = sorted(gradients, key=_depth, reverse=True)
    return optax.tree.norm([gradients[name].astype(jnp.float32) for name in names])


def _depth(name: str) -> float:
    """Returns where a weight comes in the forward pass: embeddings, then the layers, then the final norm and head."""
    layer = re.match(r"layers\.(\d+)", name)
    if layer:
        return int(layer[1])
    if name.startswith(("norm.", "lm_head.")):
        return math.inf
    return -1


def flatten_state(state: PyTree) -> FlatState:
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        keys = tuple(jax.tree_util.keystr((key,), simple=True) for key in path)
        leaves[keys or ("state",)] = leaf  # a state that is a single array has an empty path
    return leaves


def unflatten_state(leaves: FlatState, like: PyTree) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[path] for path in flatten_state(like)])


def has_all_arrays(leaves: FlatState, like: PyTree) -> bool:
    """Returns whether `leaves` has every array of the state `like`, in the right shape.

    It may have more, as it does when a resumed run freezes more weights.
    """
    for path, wanted in flatten_state(like).items():
        if path not in leaves or _stored_shape(leaves[path]) != _stored_shape(wanted):
            return False
    return True


def _stored_shape(leaf: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):  # a random key is stored as its raw bits
        return jax.eval_shape(jax.random.key_data, leaf).shape
    return leaf.shape

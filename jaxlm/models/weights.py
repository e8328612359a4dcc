"""A model's arrays as a flat dict, under Hugging Face's names less their `model.` prefix."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

Module = TypeVar("Module", bound=nnx.Module)
Weights = dict[str, Any]


def weights_of(model: nnx.Module, which: nnx.filterlib.Filter = ...) -> Weights:
    """The arrays of a filled model, or the shapes of a new one."""
    return {_name(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model, which))}


def with_weights(model: Module, weights: Mapping[str, Any]) -> Module:
    """A copy of `model` that holds these arrays."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, nnx.map_state(lambda path, variable: variable.replace(weights[_name(path)]), state))


def module_of(name: str) -> str:
    """The layer that a weight is in, such as `layers.3`, or else its module, such as `embed_tokens`."""
    return ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])


def fresh_weights(shapes: Mapping[str, jax.ShapeDtypeStruct], std: float, seed: int) -> Weights:
    """Ones for norms, zeros for biases and a normal draw for the rest, each made where its shape's sharding says."""

    def fresh(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        if len(like.shape) == 1:
            return jnp.full(like.shape, 0 if name.endswith("bias") else 1, like.dtype, device=like.sharding)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        return _normal(like.shape, like.sharding)(key, std)

    return {name: fresh(name, like) for name, like in shapes.items()}


@functools.cache
def _normal(shape: tuple[int, ...], sharding: Any) -> Any:
    return jax.jit(lambda key, std: std * jax.random.normal(key, shape), out_shardings=sharding)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))

"""A model's arrays as a flat dict, under Hugging Face's names less their `model.` prefix, and the role of each."""

import functools
import re
import zlib
from collections.abc import Hashable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxlm.models.execution import Execution
from jaxlm.parallel.fsdp import Gathering
from jaxlm.parallel.mesh import from_host

Module = TypeVar("Module", bound=nnx.Module)
Weights = dict[str, Any]
"""Arrays, or their shapes."""
Role = Literal["embedding", "head", "matrix", "router", "norm", "bias", "table"]
"""What a weight is for. A table is any other array that is looked up or added, such as learned positions."""
MULTIPLIED: tuple[Role, ...] = ("embedding", "head", "matrix")
"""The roles of the weights that are only ever read in the precision of the compute."""

_IS_WEIGHT = nnx.All(nnx.Variable, nnx.Not(nnx.RngState))


class Adapting(nnx.Variable):
    """Belongs to an adapter. If a model has any of these, all its other weights are frozen."""


class AdaptingParam(Adapting, nnx.Param):
    """And is trained."""


def parameter(*shape: int, role: Role | None = None, fill: float | None = None) -> nnx.Param:
    """A parameter with a shape and no values yet.

    Args:
        *shape: A matrix is (outputs, inputs).
        role: `embedding`, `head`, `matrix`, `router`, `norm`, `bias` or `table`. Muon takes matrices, and norms and
            biases have no weight decay. Routers, norms, biases and tables stay fp32. None: a matrix or a bias, by rank.
        fill: A constant to start from. None: 1 for a norm, 0 for a bias, and otherwise a normal draw.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), role=role, fill=fill)


def variables_of(model: nnx.Module, which: nnx.filterlib.Filter = ...) -> dict[str, nnx.Variable]:
    state = nnx.state(model, nnx.All(_IS_WEIGHT, which))
    return {_name(path): variable for path, variable in nnx.to_flat_state(state)}


def weights_of(model: nnx.Module, which: nnx.filterlib.Filter = ...) -> Weights:
    """The arrays of a filled model, or the shapes of a new one."""
    return {name: variable.get_value() for name, variable in variables_of(model, which).items()}


def with_weights(model: Module, weights: Mapping[str, object]) -> Module:
    """A copy of `model` that holds these arrays."""
    graph, state, *rest = nnx.split(model, _IS_WEIGHT, ...)
    filled = nnx.map_state(lambda path, variable: variable.replace(weights[_name(path)]), state)
    return nnx.merge(graph, filled, *rest, copy=True)


def roles_of(model: nnx.Module) -> dict[str, Role]:
    return {name: role_of(variable) for name, variable in variables_of(model).items()}


def plan_gathering(model: nnx.Module, execution: Execution) -> dict[str, Gathering]:
    """In what form each weight reaches the forward pass."""

    def plan(name: str, role: Role) -> Gathering:
        by_layer = execution.gather_by_layer and bool(re.match(r"((ensemble|frozen_models)\.\w+\.)?layers\.", name))
        if role in ("embedding", "head"):  # the gradient is a sum of many rows, which needs fp32
            return Gathering(execution.dtype, by_layer, widen=True)
        return Gathering(execution.dtype if role == "matrix" else None, by_layer)

    return {name: plan(name, role) for name, role in roles_of(model).items()}


def module_of(name: str) -> str:
    """The layer that a weight is in, such as `layers.3`, or else its module, such as `embed_tokens`."""
    return ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])


def fresh_weights(
    model: nnx.Module, std: float, seed: int, shapes: Weights | None = None, zero_outputs: bool = False
) -> Weights:
    """First values for all weights, or for those in `shapes`, each made where its shape's sharding says."""
    variables = variables_of(model)

    def make(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        variable = variables[name]
        if not isinstance(variable.get_value(), jax.ShapeDtypeStruct):  # Flax's own layers come with values
            return from_host(np.array(variable.get_value(), like.dtype), like.sharding)
        fill = variable.get_metadata("fill", None)
        if fill is None:
            fill = {"norm": 1, "bias": 0}.get(role_of(variable))
        if zero_outputs and fill is None and name.endswith((".o_proj.weight", ".down_proj.weight")):
            fill = 0
        if fill is not None:
            return jnp.full(like.shape, fill, like.dtype, device=like.sharding)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        return _normal(like.shape, like.sharding)(key, std * variable.get_metadata("std_factor", 1))

    return {name: make(name, like) for name, like in (weights_of(model) if shapes is None else shapes).items()}


def role_of(variable: nnx.Variable) -> Role:
    if role := variable.get_metadata("role", None):
        return role
    if not isinstance(variable, nnx.Param):
        return "table"
    return "matrix" if variable.get_value().ndim > 1 else "bias"


@functools.cache
def _normal(shape: tuple[int, ...], sharding: jax.sharding.Sharding | None) -> jax.stages.Wrapped:
    return jax.jit(lambda key, std: std * jax.random.normal(key, shape), out_shardings=sharding)


def _name(path: tuple[Hashable, ...]) -> str:
    return ".".join(map(str, path)).removeprefix("module.")  # where a `PlainModel` keeps the user's

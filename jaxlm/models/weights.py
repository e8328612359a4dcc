"""Reads, replaces and initializes a model's weights, as a flat dict like PyTorch's `state_dict`.

The names are Hugging Face's without the `model.` prefix, such as `layers.0.mlp.up_proj.weight`. Each weight also has
a role, which decides its initial values, its precision, its weight decay and its optimizer.
"""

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
"""Arrays by name, or only their shapes, as `jax.ShapeDtypeStruct`s."""
Role = Literal["embedding", "head", "matrix", "router", "norm", "bias", "table"]
"""What a weight is for. A `table` is any other array, such as learned positions or the taps of a convolution."""
MULTIPLIED: tuple[Role, ...] = ("embedding", "head", "matrix")
"""The roles of the weights that are always cast to the compute dtype before use, and so may be stored in it."""
INTO_RESIDUAL = (".o_proj.weight", ".linear_attn.out_proj.weight", ".conv.out_proj.weight", ".down_proj.weight")
"""How the names of the projections into the residual stream end."""

_IS_WEIGHT = nnx.All(nnx.Variable, nnx.Not(nnx.RngState))
_IN_A_LAYER = re.compile(r"((ensemble|frozen_models)\.\w+\.)?layers\.")


class AdapterVariable(nnx.Variable):
    """A variable that belongs to an adapter. If a model has any, all of its other weights are frozen."""


class AdapterParam(AdapterVariable, nnx.Param):
    """A trainable parameter of an adapter."""


def parameter(*shape: int, role: Role | None = None, fill: float | None = None) -> nnx.Param:
    """Declares a trainable parameter. It has only a shape until a run initializes or loads it.

    Args:
        *shape: The size of each axis. A matrix is (outputs, inputs), as in PyTorch.
        role: `embedding`, `head`, `matrix`, `router`, `norm`, `bias` or `table`. Muon updates only matrices. Norms and
            biases have no weight decay. Routers, norms, biases and tables stay in fp32. By default, a vector is a
            `bias`, and anything with more axes is a `matrix`.
        fill: A constant initial value. By default, a norm starts at 1, a bias at 0, and anything else is drawn from a
            normal distribution.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), role=role, fill=fill)


def variables_of(model: nnx.Module, which: nnx.filterlib.Filter = ...) -> dict[str, nnx.Variable]:
    """Returns the model's NNX variables by name. `which` selects some of them, as `nnx.Param` does the parameters."""
    state = nnx.state(model, nnx.All(_IS_WEIGHT, which))
    return {_name(path): variable for path, variable in nnx.to_flat_state(state)}


def weights_of(model: nnx.Module, which: nnx.filterlib.Filter = ...) -> Weights:
    """Returns the model's arrays by name, or their shapes if it has not been filled yet."""
    return {name: variable.get_value() for name, variable in variables_of(model, which).items()}


def with_weights(model: Module, weights: Mapping[str, object]) -> Module:
    """Returns a copy of `model` that holds these arrays."""
    graph, state, *rest = nnx.split(model, _IS_WEIGHT, ...)
    filled = nnx.map_state(lambda path, variable: variable.replace(weights[_name(path)]), state)
    return nnx.merge(graph, filled, *rest, copy=True)


def role_of(variable: nnx.Variable) -> Role:
    """Returns the role that a variable declares. Flax's own layers declare none, so theirs is inferred."""
    declared = variable.get_metadata("role", None)
    if declared:
        return declared
    if not isinstance(variable, nnx.Param):
        return "table"
    return "matrix" if variable.get_value().ndim > 1 else "bias"


def roles_of(model: nnx.Module) -> dict[str, Role]:
    return {name: role_of(variable) for name, variable in variables_of(model).items()}


def module_of(name: str) -> str:
    """Returns the layer or top-level module that a weight belongs to, such as `layers.3` or `embed_tokens`."""
    parts = name.split(".")
    if parts[0] == "layers":
        return ".".join(parts[:2])
    return parts[0]


def plan_gathering(model: nnx.Module, execution: Execution) -> dict[str, Gathering]:
    """Decides in which dtype each weight reaches the forward pass, and whether FSDP gathers it layer by layer."""
    plan = {}
    for name, role in roles_of(model).items():
        in_a_layer = _IN_A_LAYER.match(name) is not None
        by_layer = execution.gather_by_layer and in_a_layer
        if role in ("embedding", "head"):  # their gradients are sums over many tokens, which need fp32
            plan[name] = Gathering(execution.dtype, by_layer, widen=True)
        elif role == "matrix":
            is_cast_by_its_layer = in_a_layer and execution.avoids_bf16_stacks
            plan[name] = Gathering(execution.dtype, by_layer, widen=is_cast_by_its_layer)
        else:
            plan[name] = Gathering(None, by_layer)
    return plan


def fresh_weights(
    model: nnx.Module, std: float, seed: int, shapes: Weights | None = None, zero_outputs: bool = False
) -> Weights:
    """Returns initial values for all of the model's weights, or for only those in `shapes`.

    Each array is created with the sharding of its shape. Its random values depend on the seed and on its name, so
    renaming a parameter changes them. With `zero_outputs`, the projections into the residual stream start at zero.
    """
    variables = variables_of(model)
    if shapes is None:
        shapes = weights_of(model)

    def initialize(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        variable = variables[name]
        if not isinstance(variable.get_value(), jax.ShapeDtypeStruct):  # Flax's own layers come with values
            return from_host(np.array(variable.get_value(), like.dtype), like.sharding)
        constant = _initial_constant(name, variable, zero_outputs)
        if constant is not None:
            return jnp.full(like.shape, constant, like.dtype, device=like.sharding)
        key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode()))
        sampler = variable.get_metadata("sampler", None)
        if sampler:
            return from_host(np.array(sampler(key, like.shape), like.dtype), like.sharding)
        return _normal_sampler(like.shape, like.sharding)(key, std * variable.get_metadata("std_factor", 1))

    return {name: initialize(name, like) for name, like in shapes.items()}


def _initial_constant(name: str, variable: nnx.Variable, zero_outputs: bool) -> float | None:
    """Returns the constant that a weight starts from, or None if it is drawn at random."""
    declared = variable.get_metadata("fill", None)
    if declared is not None:
        return declared
    if variable.get_metadata("sampler", None):
        return None
    if role_of(variable) == "norm":
        return 1
    if role_of(variable) == "bias":
        return 0
    if zero_outputs and name.endswith(INTO_RESIDUAL):
        return 0
    return None


@functools.cache
def _normal_sampler(shape: tuple[int, ...], sharding: jax.sharding.Sharding | None) -> jax.stages.Wrapped:
    return jax.jit(lambda key, std: std * jax.random.normal(key, shape), out_shardings=sharding)


def _name(path: tuple[Hashable, ...]) -> str:
    # A `PlainModel` keeps the user's module in its attribute `module`, which is left out of the names.
    return ".".join(map(str, path)).removeprefix("module.")

"""Runs a function on each device's rows: brings the weights to it, and sums what it returns.

Everything inside is local, so no kernel can make XLA gather the batch. Without FSDP, a weight is its own only shard.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, PyTree

from jaxlm.parallel.mesh import AXES, ROWS, split_axis, with_shardings


class Gathering(NamedTuple):
    """How a weight reaches the function."""

    dtype: str | None
    """In which it travels. None: its own."""
    by_layer: bool
    """Whether it stays a `Shard`, for its layer to gather."""
    widen: bool = False
    """Whether it is fp32 again when it arrives."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """A device's part of a weight, left for the layer that uses it to gather."""

    part: Array
    axis: int = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})


def gather_shards(layer: PyTree) -> PyTree:
    """The layer with whole weights. The gradient of each is summed over the devices and split again."""

    def whole(weight: PyTree) -> PyTree:
        return _gather(weight.part, weight.axis, weight.dtype) if isinstance(weight, Shard) else weight

    return jax.tree.map(whole, layer, is_leaf=lambda weight: isinstance(weight, Shard))


def sum_over_devices(
    function: Callable[[dict[str, PyTree], PyTree], tuple[dict[str, PyTree], PyTree]],
    weights: Mapping[str, Array],
    batch: PyTree,
    mesh: Mesh,
    gathering: Mapping[str, Gathering],
    trained: Collection[str] = (),
) -> tuple[dict[str, Array], PyTree]:
    """Sums `function(weights, rows) -> (gradients of the trained weights, other sums)` over the mesh.

    Gradients are summed in fp32, and sharded as their weights are. Those of a single device keep their dtype.
    """
    specs = {name: like.sharding.spec for name, like in with_shardings(weights, mesh).items()}
    axes = {name: split_axis(weight.shape, mesh) for name, weight in weights.items()}

    def bring(name: str, part: Array) -> Array | Shard:
        how, axis = gathering[name], axes[name]
        dtype = how.dtype or part.dtype.name
        if axis is None:
            return part if how.widen else part.astype(dtype)
        if how.by_layer:
            return Shard(part, axis, dtype)
        whole = _gather(part, axis, dtype)
        return whole.astype(jnp.float32) if how.widen else whole

    def add_up(value: PyTree, over: tuple[str, ...]) -> PyTree:
        several = tuple(axis for axis in over if mesh.shape[axis] > 1)
        return jax.lax.psum(value, several) if several else value

    def reduce(gradient: Array | Shard, axis: int | None) -> Array:
        if isinstance(gradient, Shard):
            return add_up(gradient.part, ("replica",))
        if mesh.size == 1:  # widening it here would write it out once more
            return gradient
        if axis is None:
            return add_up(gradient.astype(jnp.float32), AXES)
        return add_up(_reduce_scatter(gradient, axis), ("replica",))

    def local(parts: Mapping[str, Array], rows: PyTree) -> tuple[dict[str, Array], PyTree]:
        gradients, sums = function({name: bring(name, part) for name, part in parts.items()}, rows)
        return {name: reduce(gradients[name], axes[name]) for name in trained}, add_up(sums, AXES)

    out_specs = ({name: specs[name] for name in trained}, PartitionSpec())
    return jax.shard_map(local, mesh=mesh, in_specs=(specs, ROWS), out_specs=out_specs, check_vma=False)(weights, batch)


def share_out_matrices(function: Callable[[Array], Array], stack: Array, mesh: Mesh | None) -> Array:
    """`function(stack)`, for a function of each whole matrix by itself. Every device works on a share of them."""
    if mesh is None or mesh.size == 1:
        return function(stack)
    axis = split_axis(stack.shape, mesh)
    replicas, count = mesh.shape["replica"], len(stack)

    def local(parts: Array) -> Array:
        parts = jnp.pad(parts, ((0, -count % mesh.size), (0, 0), (0, 0)))
        if axis is None:
            own = parts.reshape(mesh.size, -1, *parts.shape[1:])[jax.lax.axis_index(AXES)]
            return jax.lax.all_gather(function(own), AXES, tiled=True)[:count]
        of_replica = parts.reshape(replicas, -1, *parts.shape[1:])[jax.lax.axis_index("replica")]
        own = jax.lax.all_to_all(of_replica, "fsdp", split_axis=0, concat_axis=axis, tiled=True)
        of_replica = jax.lax.all_to_all(function(own), "fsdp", split_axis=axis, concat_axis=0, tiled=True)
        return jax.lax.all_gather(of_replica, "replica", tiled=True)[:count]

    spec = with_shardings(stack, mesh).sharding.spec
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(stack)


def _all_gather(part: Array, axis: int, dtype: str) -> Array:
    return jax.lax.all_gather(part.astype(dtype), "fsdp", axis=axis, tiled=True)


def _reduce_scatter(gradient: Array, axis: int) -> Array:
    return jax.lax.psum_scatter(gradient.astype(jnp.float32), "fsdp", scatter_dimension=axis, tiled=True)


# Autodiff would sum the gradients in bf16.
_gather = jax.custom_vjp(_all_gather, nondiff_argnums=(1, 2))
_gather.defvjp(
    lambda part, axis, dtype: (_all_gather(part, axis, dtype), None),
    lambda axis, dtype, _, gradient: (_reduce_scatter(gradient, axis),),
)

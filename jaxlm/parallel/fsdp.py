"""Data parallelism and FSDP, with every collective written out: all-gather the weights, compute, reduce the gradients.

The computation runs inside `shard_map`, where each device sees only its own rows, as a process does under PyTorch's
DDP. So no kernel can make XLA gather the batch. Without FSDP the same code runs, and each weight has a single shard.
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
    """How one weight is gathered for the forward pass."""

    dtype: str | None
    """The dtype to which the weight is cast before the all-gather. None keeps its own."""
    by_layer: bool
    """Whether the all-gather is left to the layer that uses the weight. Until then, the weight is a `Shard`."""
    widen: bool = False
    """Whether the weight is cast back to fp32 after the all-gather."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's part of a weight that has not been gathered yet. Its layer calls `gather_shards` to do that."""

    part: Array
    axis: int = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})


def sum_over_devices(
    function: Callable[[dict[str, PyTree], PyTree], tuple[dict[str, PyTree], PyTree]],
    weights: Mapping[str, Array],
    batch: PyTree,
    mesh: Mesh,
    gathering: Mapping[str, Gathering],
    trained: Collection[str] = (),
) -> tuple[dict[str, Array], PyTree]:
    """Calls `gradients, sums = function(weights, rows)` on each device's rows, and sums both results over the mesh.

    `gradients` has an entry for each name in `trained`. They are summed in fp32, and end up sharded like their weights.
    On a single device they keep their dtype.
    """
    specs = {name: like.sharding.spec for name, like in with_shardings(weights, mesh).items()}
    sharded_axes = {name: split_axis(weight.shape, mesh) for name, weight in weights.items()}

    def local(parts: Mapping[str, Array], rows: PyTree) -> tuple[dict[str, Array], PyTree]:
        gathered = {name: _gather_weight(part, sharded_axes[name], gathering[name]) for name, part in parts.items()}
        gradients, sums = function(gathered, rows)
        reduced = {name: _reduce_gradient(gradients[name], sharded_axes[name], mesh) for name in trained}
        return reduced, _all_reduce(sums, AXES, mesh)

    out_specs = ({name: specs[name] for name in trained}, PartitionSpec())
    return jax.shard_map(local, mesh=mesh, in_specs=(specs, ROWS), out_specs=out_specs, check_vma=False)(weights, batch)


def gather_shards(layer: PyTree) -> PyTree:
    """Returns the layer with each `Shard` replaced by the whole weight. The backward pass reduce-scatters gradients."""

    def gather_if_shard(weight: PyTree) -> PyTree:
        if isinstance(weight, Shard):
            return _gather(weight.part, weight.axis, weight.dtype)
        return weight

    return jax.tree.map(gather_if_shard, layer, is_leaf=lambda weight: isinstance(weight, Shard))


def map_over_devices(function: Callable[[Array], Array], stack: Array, mesh: Mesh | None) -> Array:
    """Computes `function(stack)` for a stack of matrices, with each device taking some of the matrices.

    `function` must treat each matrix independently, and gets whole matrices. Muon's orthogonalisation is an example.
    """
    if mesh is None or mesh.size == 1:
        return function(stack)
    axis = split_axis(stack.shape, mesh)
    count = len(stack)

    def local(parts: Array) -> Array:
        padding = -count % mesh.size  # so that every device gets equally many matrices
        parts = jnp.pad(parts, ((0, padding), (0, 0), (0, 0)))
        if axis is None:  # every device has all the matrices already
            by_device = parts.reshape(mesh.size, -1, *parts.shape[1:])
            matrices = by_device[jax.lax.axis_index(AXES)]
            return jax.lax.all_gather(function(matrices), AXES, tiled=True)[:count]

        # Each replica takes a share of the matrices. A device has a slice of each of those, and the all-to-all trades
        # the slices for a few whole matrices. The second all-to-all trades them back.
        by_replica = parts.reshape(mesh.shape["replica"], -1, *parts.shape[1:])
        slices = by_replica[jax.lax.axis_index("replica")]
        matrices = jax.lax.all_to_all(slices, "fsdp", split_axis=0, concat_axis=axis, tiled=True)
        slices = jax.lax.all_to_all(function(matrices), "fsdp", split_axis=axis, concat_axis=0, tiled=True)
        return jax.lax.all_gather(slices, "replica", tiled=True)[:count]

    spec = with_shardings(stack, mesh).sharding.spec
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(stack)


def _gather_weight(part: Array, axis: int | None, gathering: Gathering) -> Array | Shard:
    """Turns this device's part of a weight into what the forward pass gets. `axis` is None if it is not sharded."""
    dtype = gathering.dtype or part.dtype.name
    if axis is None:
        return part if gathering.widen else part.astype(dtype)
    if gathering.by_layer:
        return Shard(part, axis, dtype)
    whole = _gather(part, axis, dtype)
    return whole.astype(jnp.float32) if gathering.widen else whole


def _reduce_gradient(gradient: Array | Shard, axis: int | None, mesh: Mesh) -> Array:
    """Sums a weight's gradient over all devices, and returns this device's shard of the sum."""
    if isinstance(gradient, Shard):  # the backward pass of `gather_shards` has already summed it along `fsdp`
        return _all_reduce(gradient.part, ("replica",), mesh)
    if mesh.size == 1:  # a cast to fp32 here would write the whole gradient to memory once more
        return gradient
    if axis is None:
        return _all_reduce(gradient.astype(jnp.float32), AXES, mesh)
    return _all_reduce(_reduce_scatter(gradient, axis), ("replica",), mesh)


def _all_reduce(value: PyTree, mesh_axes: tuple[str, ...], mesh: Mesh) -> PyTree:
    mesh_axes = tuple(name for name in mesh_axes if mesh.shape[name] > 1)
    return jax.lax.psum(value, mesh_axes) if mesh_axes else value


def _all_gather(part: Array, axis: int, dtype: str) -> Array:
    return jax.lax.all_gather(part.astype(dtype), "fsdp", axis=axis, tiled=True)


def _reduce_scatter(gradient: Array, axis: int) -> Array:
    return jax.lax.psum_scatter(gradient.astype(jnp.float32), "fsdp", scatter_dimension=axis, tiled=True)


def _gather_forward(part: Array, axis: int, dtype: str) -> tuple[Array, None]:
    return _all_gather(part, axis, dtype), None


def _gather_backward(axis: int, dtype: str, saved: None, gradient: Array) -> tuple[Array]:
    return (_reduce_scatter(gradient, axis),)


# `_gather` is an all-gather whose backward pass sums in fp32, as a `torch.autograd.Function` would define it.
# JAX's own derivative would sum in the gathered dtype, such as bf16.
_gather = jax.custom_vjp(_all_gather, nondiff_argnums=(1, 2))
_gather.defvjp(_gather_forward, _gather_backward)

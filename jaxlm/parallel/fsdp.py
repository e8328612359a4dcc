"""Runs a function on each device's rows: brings the weights to it, and sums what it returns.

Everything inside is local, so no kernel can make XLA gather the batch. Without FSDP, a weight is its own only shard.
"""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from jaxlm.parallel.mesh import AXES, ROWS, split_axis, with_shardings

# Besides vectors, these are used in fp32 whatever the precision.
_ALWAYS_FP32 = ("*.mlp.gate.weight", "*embed_positions.weight", "*embed_types.weight")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """A device's part of a weight, left for the layer that uses it to gather."""

    part: Array
    axis: int = dataclasses.field(metadata={"static": True})
    dtype: str = dataclasses.field(metadata={"static": True})


def gather_shards(layer: Any) -> Any:
    """The layer with whole weights. The gradient of each is summed over the devices and split again."""

    def whole(weight: Any) -> Any:
        return _gather(weight.part, weight.axis, weight.dtype) if isinstance(weight, Shard) else weight

    return jax.tree.map(whole, layer, is_leaf=lambda weight: isinstance(weight, Shard))


def sum_over_devices(
    function: Callable[[dict[str, Any], Any], tuple[dict[str, Any], Any]],
    weights: Mapping[str, Array],
    batch: Any,
    mesh: Mesh,
    dtype: str,
    by_layer: bool,
    trained: tuple[str, ...] = (),
) -> tuple[dict[str, Array], Any]:
    """Sums `function(weights, rows) -> (gradients of the trained weights, other sums)` over the mesh.

    The layers' matrices reach the function in `dtype`, or with `by_layer` as shards. The summed gradients are fp32,
    and sharded as their weights are.
    """
    specs = {name: like.sharding.spec for name, like in with_shardings(weights, mesh).items()}
    axes = {name: split_axis(name, weight.shape, mesh) for name, weight in weights.items()}

    def bring(name: str, part: Array) -> Array | Shard:
        in_fp32 = part.ndim == 1 or any(fnmatch.fnmatchcase(name, pattern) for pattern in _ALWAYS_FP32)
        narrow, axis = "float32" if in_fp32 else dtype, axes[name]
        if "layers" not in name.split("."):  # an embedding's gradient is a sum of many rows, which needs fp32
            return part if axis is None else _gather(part, axis, narrow).astype(jnp.float32)
        if axis is None:
            return part.astype(narrow)
        return Shard(part, axis, narrow) if by_layer else _gather(part, axis, narrow)

    def add_up(value: Any, over: tuple[str, ...]) -> Any:
        several = tuple(axis for axis in over if mesh.shape[axis] > 1)
        return jax.lax.psum(value, several) if several else value

    def reduce(gradient: Array | Shard, axis: int | None) -> Array:
        if isinstance(gradient, Shard):
            return add_up(gradient.part, ("replica",))
        if axis is None:
            return add_up(gradient.astype(jnp.float32), AXES)
        return add_up(_reduce_scatter(gradient, axis), ("replica",))

    def local(parts: Mapping[str, Array], rows: Any) -> tuple[dict[str, Array], Any]:
        gradients, sums = function({name: bring(name, part) for name, part in parts.items()}, rows)
        return {name: reduce(gradients[name], axes[name]) for name in trained}, add_up(sums, AXES)

    out_specs = ({name: specs[name] for name in trained}, PartitionSpec())
    return jax.shard_map(local, mesh=mesh, in_specs=(specs, ROWS), out_specs=out_specs, check_vma=False)(weights, batch)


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

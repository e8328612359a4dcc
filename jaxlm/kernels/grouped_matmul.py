"""A matmul in which each row is multiplied by its own expert's matrix, at the cost of one expert a row.

Rows are sorted by expert, and each expert's rows are padded to whole tiles. So shapes are static however the router
chooses, and no token is dropped.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.kernels.matmul import einsum

Rows = Float[Array, "tiles tile width"]
Experts = Float[Array, "experts outputs inputs"]


class Tiling(NamedTuple):
    """Where each pair of a token and one of its experts lies."""

    slots: Int[Array, "tokens k"]
    pairs: Int[Array, "tiles tile"]
    """The inverse: the pair in each slot, or an index out of range for padding."""
    experts: Int[Array, " tiles"]
    used: Int[Array, ""]
    """How many of the tiles hold rows. They come first."""


def tile_size(rows: int, experts: int, kernel: str) -> int:
    mean = rows / experts
    if mean <= 1:
        return 1
    if kernel == "batched":  # every tile gets a copy of its expert's matrix, so there are few: five an expert
        return min(128 * math.ceil(mean / 4 / 128), math.ceil(mean))
    # An expert wastes half a tile on padding, and each tile pays about 35 rows' time to fetch the matrix. Near the
    # size that balances the two, take one whose multiple just holds an expert with a little more than the mean load.
    tiles = max(round(mean / math.sqrt(2 * 35 * mean)), 1)
    return math.ceil((mean + 2 * math.sqrt(mean)) / tiles)


def tiling(chosen: Int[Array, "tokens k"], experts: int, tile: int) -> Tiling:
    flat, rows = chosen.ravel(), chosen.size
    most_tiles = (rows + min(experts, rows) * (tile - 1)) // tile
    counts = jnp.bincount(flat, length=experts)
    tiles = -(-counts // tile)
    padding_before = jnp.cumsum(tiles * tile - counts) - (tiles * tile - counts)
    order = jnp.argsort(flat, stable=True)
    sorted_slots = jnp.arange(rows) + padding_before[flat[order]]
    slots = jnp.zeros(rows, int).at[order].set(sorted_slots, unique_indices=True)
    pairs = jnp.full(most_tiles * tile, rows).at[sorted_slots].set(order, unique_indices=True).reshape(-1, tile)
    # An unused tile names an expert that is in use, so that no other expert's weights are ever read.
    owners = flat.at[pairs[:, 0]].get(mode="fill", fill_value=-1)
    return Tiling(slots.reshape(chosen.shape), pairs, jnp.where(owners < 0, flat[0], owners), tiles.sum())


def dispatch(x: Float[Array, "tokens width"], layout: Tiling) -> Rows:
    """A copy of each token in each of its slots, and zeros in the others."""
    return _spread(x, layout.pairs // layout.slots.shape[1], layout.slots)


def combine(rows: Rows, weights: Float[Array, "tokens k"], layout: Tiling) -> Float[Array, "tokens width"]:
    """The weighted sum of each token's rows."""
    slot_weights = _spread(weights.reshape(-1, 1), layout.pairs, layout.slots.reshape(-1, 1))
    return _collect(rows * slot_weights, layout.pairs // weights.shape[1], layout.slots).astype(rows.dtype)


def reference(rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
    """Every expert on every row, of which one result is kept."""
    everything = einsum("nti,eoi->neto", rows, matrices)
    return everything[jnp.arange(len(rows)), layout.experts]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _grouped(kernel: str, rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
    return _multiply(kernel, "oi", rows, matrices, layout)


def _forward(kernel: str, rows: Rows, matrices: Experts, layout: Tiling) -> tuple[Rows, tuple]:
    return _grouped(kernel, rows, matrices, layout), (rows, matrices, layout)


def _backward(kernel: str, saved: tuple, d_out: Rows) -> tuple[Rows, Experts, None]:
    rows, matrices, layout = saved
    if kernel == "batched":
        each = einsum("nto,nti->noi", d_out, rows, jnp.float32)
        d_matrices = jax.ops.segment_sum(each, layout.experts, len(matrices))
    else:

        def write_expert(expert: Array, first: Array, stop: Array, d_matrices: Array) -> Array:
            def of_tile(index: Array) -> Array:
                return einsum("to,ti->oi", d_out[index], rows[index], jnp.float32)

            total = jax.lax.fori_loop(first + 1, stop, lambda index, total: total + of_tile(index), of_tile(first))
            return jax.lax.dynamic_update_index_in_dim(d_matrices, total, expert, 0)

        d_matrices = _for_each_expert(layout, write_expert, jnp.zeros(matrices.shape, jnp.float32))
    return _multiply(kernel, "io", d_out, matrices, layout), d_matrices.astype(matrices.dtype), None


def _multiply(kernel: str, axes: str, rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
    """Contracts the rows with the axis of the matrices that `axes` calls i."""
    if kernel == "batched":
        return einsum(f"nti,n{axes}->nto", rows, matrices[layout.experts])

    def write_expert(expert: Array, first: Array, stop: Array, out: Rows) -> Rows:
        matrix = matrices[expert]  # a copy, which its tiles share

        def write_tile(index: Array, out: Rows) -> Rows:
            product = einsum(f"ti,{axes}->to", rows[index], matrix, jnp.float32)
            return jax.lax.dynamic_update_index_in_dim(out, product, index, 0)

        return jax.lax.fori_loop(first, stop, write_tile, out)

    # A CPU updates fp32 in place, but would copy a whole bf16 array for each tile.
    out = jnp.zeros((*rows.shape[:2], matrices.shape[1 + axes.index("o")]), jnp.float32)
    return _for_each_expert(layout, write_expert, out).astype(rows.dtype)


def _for_each_expert(layout: Tiling, update: Callable[[Array, Array, Array, Array], Array], value: Array) -> Array:
    """Applies `update(expert, first tile, stop, value)` for each expert that has rows."""
    in_use = jnp.arange(len(layout.experts)) < layout.used

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, value = state
        expert = layout.experts[first]
        stop = first + (in_use & (layout.experts == expert)).sum()
        return stop, update(expert, first, stop, value)

    return jax.lax.while_loop(lambda state: state[0] < layout.used, advance, (jnp.int32(0), value))[1]


_grouped.defvjp(_forward, _backward)

KERNELS: dict[str, Callable[..., Rows]] = {
    "reference": reference,
    # For a CPU: a loop over the tiles in use. Its length is known only at run time, which would stall a GPU.
    "loop": functools.partial(_grouped, "loop"),
    # For a GPU: one batched matmul over all tiles.
    "batched": functools.partial(_grouped, "batched"),
}


# These two are each other's gradient, and both are gathers: faster than the scatter that autodiff would make, and
# deterministic. `sources` names the row of x in each slot, and `slots` the slots of each row of x.


@jax.custom_vjp
def _spread(x: Array, sources: Int[Array, "tiles tile"], slots: Int[Array, "rows copies"]) -> Rows:
    return jnp.take(x, sources, axis=0, fill_value=0)


@jax.custom_vjp
def _collect(rows: Rows, sources: Int[Array, "tiles tile"], slots: Int[Array, "rows copies"]) -> Array:
    flat = rows.reshape(-1, rows.shape[-1])
    return functools.reduce(jnp.add, (flat[copy] for copy in slots.T))  # on a CPU, ten times as fast as a reduction


_spread.defvjp(lambda x, *maps: (_spread(x, *maps), maps), lambda maps, d_out: (_collect(d_out, *maps), None, None))
_collect.defvjp(lambda x, *maps: (_collect(x, *maps), maps), lambda maps, d_out: (_spread(d_out, *maps), None, None))

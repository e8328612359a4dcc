"""A matmul in which each row is multiplied by its own expert's matrix, at the cost of one expert a row.

Rows are sorted by expert, and each expert's rows are padded to whole tiles. So shapes are static however the router
chooses, and no token is dropped.

To add a kernel, write a function of `(rows, matrices, layout)` and give it a record in `KERNELS`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxlm.kernels import choice
from jaxlm.kernels.matmul import einsum
from jaxlm.parallel.devices import Device

Rows = Float[Array, "tiles tile width"]
Experts = Float[Array, "experts outputs inputs"]

_SMALL_TILE, _LARGE_TILE = 16, 128  # of the Triton kernel. Tensor cores multiply no fewer than 16 rows


class Tiling(NamedTuple):
    """Where each pair of a token and one of its experts lies."""

    slots: Int[Array, "tokens k"]
    pairs: Int[Array, "tiles tile"]
    """The inverse: the pair in each slot, or an index out of range for padding."""
    experts: Int[Array, " tiles"]
    used: Int[Array, ""]
    """How many of the tiles hold rows. They come first."""


class Shape(NamedTuple):
    """The routed experts of a layer."""

    experts: int
    per_token: int
    width: int
    inner: int
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Kernel(choice.Kernel[Shape]):
    call: Callable[[Rows, Experts, Tiling], Rows]
    tile_size: Callable[[float], int]
    """The rows in a tile, given an expert's mean number of rows."""
    runs_all: bool = False
    """Whether the layer runs every expert on every token, as one wide MLP. `call` then only serves decoding."""

    def kept_numbers(self, shape: Shape, tokens: int) -> float:
        """How many numbers the routed experts hold of each token until the backward pass."""
        if self.runs_all:
            return 2 * shape.experts * shape.inner
        padding = shape.experts * self.tile_size(tokens * shape.per_token / shape.experts) / tokens
        return 2 * (shape.per_token + padding) * (shape.width + shape.inner)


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


def _with_gradients(
    multiply: Callable[[str, Rows, Experts, Tiling], Rows],
    sum_outer_products: Callable[[Rows, Rows, Tiling, int], Experts],
) -> Callable[[Rows, Experts, Tiling], Rows]:
    """Makes a differentiable kernel of two functions.

    `multiply(axes, rows, matrices, layout)` contracts the rows with the axis of the matrices that `axes` calls i.
    `sum_outer_products(d_out, rows, layout, experts)` is the gradient of the matrices.
    """

    @jax.custom_vjp
    def kernel(rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
        return multiply("oi", rows, matrices, layout)

    def backward(saved: tuple, d_out: Rows) -> tuple[Rows, Experts, None]:
        rows, matrices, layout = saved
        d_matrices = sum_outer_products(d_out, rows, layout, len(matrices))
        return multiply("io", d_out, matrices, layout), d_matrices.astype(matrices.dtype), None

    kernel.defvjp(lambda *inputs: (kernel(*inputs), inputs), backward)
    return kernel


def _count_tiles(layout: Tiling, experts: int) -> Int[Array, " experts"]:
    in_use = jnp.arange(len(layout.experts)) < layout.used
    return (in_use & (layout.experts == jnp.arange(experts)[:, None])).sum(1)


# batched: one batched matmul over all tiles, for which each tile gets a copy of its expert's matrix.


def _batched_tile_size(mean: float) -> int:
    """Large, so that there are few copies: five for an expert."""
    return min(128 * math.ceil(mean / 4 / 128), math.ceil(mean))


def _batched_multiply(axes: str, rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
    return einsum(f"nti,n{axes}->nto", rows, matrices[layout.experts])


def _batched_outer_products(d_out: Rows, rows: Rows, layout: Tiling, experts: int) -> Experts:
    return jax.ops.segment_sum(einsum("nto,nti->noi", d_out, rows, jnp.float32), layout.experts, experts)


# loop: a loop over the tiles in use. Its length is known only at run time, which would stall a GPU.


def _loop_tile_size(mean: float) -> int:
    if mean <= 1:
        return 1
    # An expert wastes half a tile on padding, and each tile pays about 35 rows' time to fetch the matrix. Near the
    # size that balances the two, take one whose multiple just holds an expert with a little more than the mean load.
    tiles = max(round(mean / math.sqrt(2 * 35 * mean)), 1)
    return math.ceil((mean + 2 * math.sqrt(mean)) / tiles)


def _loop_multiply(axes: str, rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
    def write_expert(expert: Array, first: Array, stop: Array, out: Rows) -> Rows:
        matrix = matrices[expert]  # a copy, which its tiles share

        def write_tile(index: Array, out: Rows) -> Rows:
            product = einsum(f"ti,{axes}->to", rows[index], matrix, jnp.float32)
            return jax.lax.dynamic_update_index_in_dim(out, product, index, 0)

        return jax.lax.fori_loop(first, stop, write_tile, out)

    # A CPU updates fp32 in place, but would copy a whole bf16 array for each tile.
    out = jnp.zeros((*rows.shape[:2], matrices.shape[1 + axes.index("o")]), jnp.float32)
    return _for_each_expert(layout, write_expert, out).astype(rows.dtype)


def _loop_outer_products(d_out: Rows, rows: Rows, layout: Tiling, experts: int) -> Experts:
    def of_tile(index: Array) -> Array:
        return einsum("to,ti->oi", d_out[index], rows[index], jnp.float32)

    def write_expert(expert: Array, first: Array, stop: Array, sums: Experts) -> Experts:
        total = jax.lax.fori_loop(first + 1, stop, lambda index, total: total + of_tile(index), of_tile(first))
        return jax.lax.dynamic_update_index_in_dim(sums, total, expert, 0)

    return _for_each_expert(layout, write_expert, jnp.zeros((experts, d_out.shape[2], rows.shape[2]), jnp.float32))


def _for_each_expert(layout: Tiling, update: Callable[[Array, Array, Array, Array], Array], value: Array) -> Array:
    """Applies `update(expert, first tile, stop, value)` for each expert that has rows."""
    in_use = jnp.arange(len(layout.experts)) < layout.used

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, value = state
        expert = layout.experts[first]
        stop = first + (in_use & (layout.experts == expert)).sum()
        return stop, update(expert, first, stop, value)

    return jax.lax.while_loop(lambda state: state[0] < layout.used, advance, (jnp.int32(0), value))[1]


# triton: Pallas kernels for NVIDIA's cards. Each block of the result reads its expert's matrix where that lies.


def triton(rows: Rows, matrices: Experts, layout: Tiling, interpret: bool = False) -> Rows:
    """With `interpret`, any device emulates it."""
    multiply = functools.partial(_triton_multiply, interpret=interpret)
    sum_outer_products = functools.partial(_triton_outer_products, interpret=interpret)
    return _with_gradients(multiply, sum_outer_products)(rows, matrices.astype(rows.dtype), layout)


def _triton_multiply(axes: str, rows: Rows, matrices: Experts, layout: Tiling, interpret: bool) -> Rows:
    from jax.experimental import pallas as pl  # late, as it is slow to import

    tiles, tile, inputs = rows.shape
    outputs = matrices.shape[1 + axes.index("o")]
    input_block, output_block = math.gcd(inputs, 64), math.gcd(outputs, 128)

    def multiply_block(rows_ref: Any, matrices_ref: Any, experts_ref: Any, steps_ref: Any, out_ref: Any) -> None:
        index, columns = pl.program_id(1), pl.ds(pl.program_id(0) * output_block, output_block)
        expert = experts_ref[index]

        def add(step: Array, total: Array) -> Array:
            summed = pl.ds(step * input_block, input_block)
            matrix = matrices_ref[expert, columns, summed].T if axes == "oi" else matrices_ref[expert, summed, columns]
            return total + jnp.dot(rows_ref[index, :, summed], matrix, preferred_element_type=jnp.float32)

        total = jax.lax.fori_loop(0, steps_ref[index], add, jnp.zeros((tile, output_block), jnp.float32))
        out_ref[index, :, columns] = total.astype(out_ref.dtype)

    steps = jnp.where(jnp.arange(tiles) < layout.used, inputs // input_block, 0)  # an unused tile only writes zeros
    out = jax.ShapeDtypeStruct((tiles, tile, outputs), rows.dtype)
    launch = _launch_triton(multiply_block, out, (outputs // output_block, tiles), interpret)
    return launch(rows, matrices, layout.experts, steps)


def _triton_outer_products(d_out: Rows, rows: Rows, layout: Tiling, experts: int, interpret: bool) -> Experts:
    from jax.experimental import pallas as pl

    outputs, inputs = d_out.shape[2], rows.shape[2]
    row_block, output_block, input_block = math.gcd(rows.shape[1], 64), math.gcd(outputs, 128), math.gcd(inputs, 128)

    def sum_block(d_out_ref: Any, rows_ref: Any, firsts_ref: Any, stops_ref: Any, out_ref: Any) -> None:
        of_inputs = pl.ds(pl.program_id(0) * input_block, input_block)
        of_outputs = pl.ds(pl.program_id(1) * output_block, output_block)
        expert = pl.program_id(2)

        def add(step: Array, total: Array) -> Array:
            left, right = d_out_ref[step, :, of_outputs], rows_ref[step, :, of_inputs]
            return total + jnp.dot(left.T, right, preferred_element_type=jnp.float32)

        zeros = jnp.zeros((output_block, input_block), jnp.float32)
        total = jax.lax.fori_loop(firsts_ref[expert], stops_ref[expert], add, zeros)
        out_ref[expert, of_outputs, of_inputs] = total.astype(out_ref.dtype)

    steps = _count_tiles(layout, experts) * (rows.shape[1] // row_block)
    stops = steps.cumsum()
    out = jax.ShapeDtypeStruct((experts, outputs, inputs), rows.dtype)
    launch = _launch_triton(sum_block, out, (inputs // input_block, outputs // output_block, experts), interpret)
    return launch(d_out.reshape(-1, row_block, outputs), rows.reshape(-1, row_block, inputs), stops - steps, stops)


def _launch_triton(body: Callable, out: jax.ShapeDtypeStruct, grid: tuple[int, ...], interpret: bool) -> Callable:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas.triton import CompilerParams

    options = CompilerParams(num_warps=4, num_stages=3)  # three stages fit a consumer card's 99 KB of shared memory
    return pl.pallas_call(body, out, grid=grid, compiler_params=options, interpret=interpret)


def _triton_obstacle(device: Device, shape: Shape) -> str | None:
    if shape.width % 16 or shape.inner % 16:
        return f"needs widths that divide by 16, and these are {shape.width} and {shape.inner}"
    return choice.needs_ampere_and_16_bits(device, shape.dtype)


def ragged(rows: Rows, matrices: Experts, layout: Tiling) -> Rows:
    """XLA's own grouped matmul. Only a TPU has a kernel for it: other devices run every expert on every row."""
    sizes = _count_tiles(layout, len(matrices)) * rows.shape[1]
    out = jax.lax.ragged_dot(rows.reshape(-1, rows.shape[2]), matrices.astype(rows.dtype).mT, sizes)
    return out.reshape(*rows.shape[:2], -1)


def _dense_obstacle(device: Device, shape: Shape) -> str | None:
    return "costs more than sorting the tokens" if shape.experts > 2 * shape.per_token else None


_batched = _with_gradients(_batched_multiply, _batched_outer_products)

# `auto` takes the first that applies.
KERNELS = {
    "dense": Kernel(
        call=_batched, tile_size=_batched_tile_size, runs_all=True, platforms=("gpu", "tpu"), obstacle=_dense_obstacle
    ),
    "triton": Kernel(
        call=triton,
        tile_size=lambda mean: _LARGE_TILE if mean >= _LARGE_TILE / 2 else _SMALL_TILE,
        platforms=("gpu",),
        obstacle=_triton_obstacle,
        fused=True,
    ),
    "ragged": Kernel(
        call=ragged,
        tile_size=lambda mean: 1,
        platforms=("tpu",),
        obstacle=lambda device, shape: choice.needs_tpu_and_bf16(device, shape.dtype),
        fused=True,
    ),
    "batched": Kernel(call=_batched, tile_size=_batched_tile_size, platforms=("gpu", "tpu")),
    "loop": Kernel(
        call=_with_gradients(_loop_multiply, _loop_outer_products), tile_size=_loop_tile_size, platforms=("cpu",)
    ),
    "reference": Kernel(call=reference, tile_size=_loop_tile_size, platforms=()),
}


def self_check(name: str, shape: Shape) -> str | None:
    """Why a kernel cannot be trusted with matrices of this shape on the default device, or None if it can.

    Four experts stand for all, and one of them gets no token. There are many tokens as in training, and then few.
    """
    kernel, random = KERNELS[name], np.random.default_rng(0)

    def bind(call: Callable[[Rows, Experts, Tiling], Rows], chosen: np.ndarray) -> Callable[..., Array]:
        def up_and_down(x: Array, up: Experts, down: Experts) -> Array:
            layout = tiling(jnp.asarray(chosen), 4, kernel.tile_size(chosen.size / 4))
            rows = call(call(dispatch(x, layout), up, layout), down, layout)
            return combine(rows, jnp.ones(chosen.shape), layout)

        return up_and_down

    for tokens in (200, 3):
        chosen = random.choice([0, 1, 3], size=(tokens, 2), p=[0.6, 0.1, 0.3])
        inputs = {
            "input": random.normal(size=(tokens, shape.width)),
            "first matrix": random.normal(0, shape.width**-0.5, (4, shape.inner, shape.width)),
            "second matrix": random.normal(0, shape.inner**-0.5, (4, shape.width, shape.inner)),
        }
        narrow = {label: array.astype(shape.dtype) for label, array in inputs.items()}
        if fault := choice.disagreement(bind(kernel.call, chosen), bind(reference, chosen), narrow):
            return fault
    return None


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

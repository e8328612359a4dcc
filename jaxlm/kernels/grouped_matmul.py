"""Grouped matmuls for a mixture of experts: each row is multiplied by the matrix of its own expert, and by no other.

A token has one row for each of its `k` experts. The rows are sorted by expert, and each expert's rows are padded to a
whole number of tiles. So the shapes are static whatever the router chooses, and no token is dropped.

A layer calls `tiling`, `dispatch`, a kernel for each of its matmuls, and `combine`. To add a kernel, write a function
of `(rows, matrices, layout)` and add it to `KERNELS`.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels import choice
from jaxlm.kernels.matmul import ceil_div, einsum
from jaxlm.parallel.devices import Device

Rows = Float[Array, "tiles tile width"]
Matrices = Float[Array, "experts outputs inputs"]


class Tiling(NamedTuple):
    """Maps each (token, expert) pair to a slot, which is a row of the flattened tiles, and back."""

    slots: Int[Array, "tokens k"]
    """The slot of each pair."""
    pairs: Int[Array, "tiles tile"]
    """The pair in each slot, as an index into the flattened [tokens, k]. Padding has an index that is out of range."""
    experts: Int[Array, " tiles"]
    """The expert of each tile."""
    used: Int[Array, ""]
    """The number of tiles that hold any rows. These come first."""


class Shape(NamedTuple):
    """The sizes of a layer's routed experts, which a kernel has to support."""

    experts: int
    per_token: int
    width: int
    inner: int
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Kernel(choice.Kernel[Shape]):
    call: Callable[[Rows, Matrices, Tiling], Rows]
    tile_size: Callable[[float], int]
    """Returns the number of rows in a tile, given the mean number of rows per expert."""
    runs_all_experts: bool = False
    """Whether the layer runs every expert on every token, as one wide MLP. `call` is then used only for decoding."""

    def saved_activations(self, shape: Shape, tokens: int) -> float:
        """Returns how many activations per token the routed experts save for the backward pass."""
        if self.runs_all_experts:
            return 2 * shape.experts * shape.inner
        tile = self.tile_size(tokens * shape.per_token / shape.experts)
        padding_per_token = shape.experts * tile / tokens
        return 2 * (shape.per_token + padding_per_token) * (shape.width + shape.inner)


def tiling(chosen: Int[Array, "tokens k"], experts: int, tile: int) -> Tiling:
    """Lays out the router's choices in tiles of `tile` rows, each of which belongs to one expert."""
    pair_experts = chosen.ravel()  # [pairs]
    pair_count = chosen.size
    # In the worst case, every expert in use has a last tile with a single row.
    max_tiles = (pair_count + min(experts, pair_count) * (tile - 1)) // tile

    counts = jnp.bincount(pair_experts, length=experts)  # [experts]
    tiles = ceil_div(counts, tile)
    padding_before = jnp.cumsum(tiles * tile - counts) - (tiles * tile - counts)
    order = jnp.argsort(pair_experts, stable=True)
    sorted_slots = jnp.arange(pair_count) + padding_before[pair_experts[order]]
    slots = jnp.zeros(pair_count, int).at[order].set(sorted_slots, unique_indices=True)
    pairs = jnp.full(max_tiles * tile, pair_count).at[sorted_slots].set(order, unique_indices=True).reshape(-1, tile)

    tile_experts = pair_experts.at[pairs[:, 0]].get(mode="fill", fill_value=-1)
    slots = slots.reshape(chosen.shape)
    # An unused tile is given an expert that is in use anyway, so that no other expert's weights are ever read.
    tile_experts = jnp.where(tile_experts < 0, pair_experts[0], tile_experts)
    return Tiling(slots, pairs, tile_experts, tiles.sum())


def dispatch(x: Float[Array, "tokens width"], layout: Tiling) -> Rows:
    """Copies each token into its `k` slots. The other slots are zero."""
    slot_tokens = layout.pairs // layout.slots.shape[1]
    return _copy_to_slots(x, slot_tokens, layout.slots)


def combine(rows: Rows, weights: Float[Array, "tokens k"], layout: Tiling) -> Float[Array, "tokens width"]:
    """Returns the weighted sum of each token's `k` rows."""
    slot_weights = _copy_to_slots(weights.reshape(-1, 1), layout.pairs, layout.slots.reshape(-1, 1))
    weighted = rows * slot_weights
    slot_tokens = layout.pairs // weights.shape[1]
    return _sum_from_slots(weighted, slot_tokens, layout.slots).astype(rows.dtype)


# Each of the next two functions is the other's gradient. Both are gathers, which are deterministic, and faster than
# the scatter that autodiff would make. `sources` has the row of `x` in each slot, and `slots` the slots of each row.


@jax.custom_vjp
def _copy_to_slots(
    x: Float[Array, "rows width"], sources: Int[Array, "tiles tile"], slots: Int[Array, "rows copies"]
) -> Rows:
    return jnp.take(x, sources, axis=0, fill_value=0)


@jax.custom_vjp
def _sum_from_slots(
    rows: Rows, sources: Int[Array, "tiles tile"], slots: Int[Array, "rows copies"]
) -> Float[Array, "rows width"]:
    flat = rows.reshape(-1, rows.shape[-1])
    # On a CPU, adding the copies one by one is ten times as fast as a sum over an axis.
    return functools.reduce(jnp.add, (flat[copy] for copy in slots.T))


_copy_to_slots.defvjp(
    fwd=lambda x, sources, slots: (_copy_to_slots(x, sources, slots), (sources, slots)),
    bwd=lambda saved, d_out: (_sum_from_slots(d_out, *saved), None, None),
)
_sum_from_slots.defvjp(
    fwd=lambda rows, sources, slots: (_sum_from_slots(rows, sources, slots), (sources, slots)),
    bwd=lambda saved, d_out: (_copy_to_slots(d_out, *saved), None, None),
)


def reference(rows: Rows, matrices: Matrices, layout: Tiling) -> Rows:
    """Runs every expert on every row, and keeps the result of the row's own expert."""
    by_expert = einsum("nti,eoi->neto", rows, matrices)
    return by_expert[jnp.arange(len(rows)), layout.experts]


def _with_gradients(
    multiply: Callable[[str, Rows, Matrices, Tiling], Rows],
    sum_outer_products: Callable[[Rows, Rows, Tiling, int], Matrices],
) -> Callable[[Rows, Matrices, Tiling], Rows]:
    """Builds a differentiable kernel from two functions.

    `multiply(axes, rows, matrices, layout)` computes `rows @ matrix.T` if `axes` is "oi", and `rows @ matrix` if it
    is "io". `sum_outer_products(d_out, rows, layout, experts)` computes the gradient of the matrices.
    """

    @jax.custom_vjp
    def kernel(rows: Rows, matrices: Matrices, layout: Tiling) -> Rows:
        return multiply("oi", rows, matrices, layout)

    def forward(rows: Rows, matrices: Matrices, layout: Tiling) -> tuple[Rows, tuple]:
        return kernel(rows, matrices, layout), (rows, matrices, layout)

    def backward(saved: tuple, d_out: Rows) -> tuple[Rows, Matrices, None]:
        rows, matrices, layout = saved
        d_matrices = sum_outer_products(d_out, rows, layout, len(matrices))
        d_rows = multiply("io", d_out, matrices, layout)
        return d_rows, d_matrices.astype(matrices.dtype), None

    kernel.defvjp(forward, backward)
    return kernel


def _output_width(axes: str, matrices: Matrices) -> int:
    return matrices.shape[1] if axes == "oi" else matrices.shape[2]


def _tiles_in_use(layout: Tiling) -> Bool[Array, " tiles"]:
    return jnp.arange(len(layout.experts)) < layout.used


def _tiles_per_expert(layout: Tiling, experts: int) -> Int[Array, " experts"]:
    return (_tiles_in_use(layout) & (layout.experts == jnp.arange(experts)[:, None])).sum(1)


# The `batched` kernel is one batched matmul over all tiles, for which each tile gets a copy of its expert's matrix.


def _batched_tile_size(mean_rows: float) -> int:
    # Large tiles mean few copies: about five of each matrix.
    return min(128 * math.ceil(mean_rows / 4 / 128), math.ceil(mean_rows))


def _batched_multiply(axes: str, rows: Rows, matrices: Matrices, layout: Tiling) -> Rows:
    return einsum(f"nti,n{axes}->nto", rows, matrices[layout.experts])


def _batched_outer_products(d_out: Rows, rows: Rows, layout: Tiling, experts: int) -> Matrices:
    return jax.ops.segment_sum(einsum("nto,nti->noi", d_out, rows, jnp.float32), layout.experts, experts)


_batched = _with_gradients(_batched_multiply, _batched_outer_products)


# The `loop` kernel loops over the tiles in use. It is for CPUs: a loop whose length is known only at run time would
# stall a GPU.


def _loop_tile_size(mean_rows: float) -> int:
    if mean_rows <= 1:
        return 1
    # On average an expert wastes half a tile on padding, and fetching the matrix costs each tile the time of about 35
    # rows. This size balances the two.
    balanced_size = math.sqrt(2 * 35 * mean_rows)
    # Adjust it so that a whole number of tiles just holds an expert whose load is a little above the mean.
    tiles = max(round(mean_rows / balanced_size), 1)
    return math.ceil((mean_rows + 2 * math.sqrt(mean_rows)) / tiles)


def _loop_multiply(axes: str, rows: Rows, matrices: Matrices, layout: Tiling) -> Rows:
    def write_expert(expert: Array, first_tile: Array, stop_tile: Array, out: Rows) -> Rows:
        matrix = matrices[expert]  # this makes a copy, so it is done once for all of the expert's tiles

        def write_tile(index: Array, out: Rows) -> Rows:
            product = einsum(f"ti,{axes}->to", rows[index], matrix, jnp.float32)
            return jax.lax.dynamic_update_index_in_dim(out, product, index, 0)

        return jax.lax.fori_loop(first_tile, stop_tile, write_tile, out)

    # A CPU updates an fp32 array in place, but would copy a whole bf16 array for each tile.
    out = jnp.zeros((*rows.shape[:2], _output_width(axes, matrices)), jnp.float32)
    return _for_each_expert(layout, write_expert, out).astype(rows.dtype)


def _loop_outer_products(d_out: Rows, rows: Rows, layout: Tiling, experts: int) -> Matrices:
    def outer_product(index: Array) -> Float[Array, "outputs inputs"]:
        return einsum("to,ti->oi", d_out[index], rows[index], jnp.float32)

    def add_tile(index: Array, total: Array) -> Array:
        return total + outer_product(index)

    def write_expert(expert: Array, first_tile: Array, stop_tile: Array, sums: Matrices) -> Matrices:
        total = jax.lax.fori_loop(first_tile + 1, stop_tile, add_tile, outer_product(first_tile))
        return jax.lax.dynamic_update_index_in_dim(sums, total, expert, 0)

    return _for_each_expert(layout, write_expert, jnp.zeros((experts, d_out.shape[2], rows.shape[2]), jnp.float32))


def _for_each_expert(layout: Tiling, update: Callable[[Array, Array, Array, Array], Array], value: Array) -> Array:
    """Runs `value = update(expert, first_tile, stop_tile, value)` for each expert that has rows."""
    in_use = _tiles_in_use(layout)

    def has_tiles_left(state: tuple[Array, Array]) -> Array:
        first_tile, _ = state
        return first_tile < layout.used

    def run_next_expert(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first_tile, value = state
        expert = layout.experts[first_tile]
        stop_tile = first_tile + (in_use & (layout.experts == expert)).sum()
        return stop_tile, update(expert, first_tile, stop_tile, value)

    _, value = jax.lax.while_loop(has_tiles_left, run_next_expert, (jnp.int32(0), value))
    return value


# The `triton` kernel is written in Pallas, for NVIDIA GPUs. It reads each expert's matrix in place, with no copy.


def triton(rows: Rows, matrices: Matrices, layout: Tiling, interpret: bool = False) -> Rows:
    """Runs the grouped matmul as a Triton kernel. With `interpret`, it is emulated on any device."""
    multiply = functools.partial(_triton_multiply, interpret=interpret)
    sum_outer_products = functools.partial(_triton_outer_products, interpret=interpret)
    return _with_gradients(multiply, sum_outer_products)(rows, matrices.astype(rows.dtype), layout)


def _triton_tile_size(mean_rows: float) -> int:
    return 128 if mean_rows >= 64 else 16  # tensor cores multiply no fewer than 16 rows


def _triton_multiply(axes: str, rows: Rows, matrices: Matrices, layout: Tiling, interpret: bool) -> Rows:
    from jax.experimental import pallas as pl  # here, because it is slow to import

    tiles, tile, inputs = rows.shape
    outputs = _output_width(axes, matrices)
    input_block = math.gcd(inputs, 64)
    output_block = math.gcd(outputs, 128)

    def multiply_block(rows_ref: Any, matrices_ref: Any, experts_ref: Any, steps_ref: Any, out_ref: Any) -> None:
        """Writes one [tile, output_block] block of the result."""
        tile_index = pl.program_id(1)
        output_slice = pl.ds(pl.program_id(0) * output_block, output_block)
        expert = experts_ref[tile_index]

        def add_input_block(step: Array, total: Array) -> Array:
            input_slice = pl.ds(step * input_block, input_block)
            if axes == "oi":
                matrix = matrices_ref[expert, output_slice, input_slice].T
            else:
                matrix = matrices_ref[expert, input_slice, output_slice]
            return total + jnp.dot(rows_ref[tile_index, :, input_slice], matrix, preferred_element_type=jnp.float32)

        steps = steps_ref[tile_index]
        total = jax.lax.fori_loop(0, steps, add_input_block, jnp.zeros((tile, output_block), jnp.float32))
        out_ref[tile_index, :, output_slice] = total.astype(out_ref.dtype)

    steps_per_tile = jnp.where(_tiles_in_use(layout), inputs // input_block, 0)  # an unused tile only writes zeros
    out = jax.ShapeDtypeStruct((tiles, tile, outputs), rows.dtype)
    launch = _triton_launcher(multiply_block, out, (outputs // output_block, tiles), interpret)
    return launch(rows, matrices, layout.experts, steps_per_tile)


def _triton_outer_products(d_out: Rows, rows: Rows, layout: Tiling, experts: int, interpret: bool) -> Matrices:
    from jax.experimental import pallas as pl

    _, tile, inputs = rows.shape
    outputs = d_out.shape[2]
    row_block = math.gcd(tile, 64)
    input_block = math.gcd(inputs, 128)
    output_block = math.gcd(outputs, 128)

    def sum_block(d_out_ref: Any, rows_ref: Any, starts_ref: Any, stops_ref: Any, out_ref: Any) -> None:
        """Writes one [output_block, input_block] block of one expert's gradient."""
        input_slice = pl.ds(pl.program_id(0) * input_block, input_block)
        output_slice = pl.ds(pl.program_id(1) * output_block, output_block)
        expert = pl.program_id(2)

        def add_row_block(step: Array, total: Array) -> Array:
            left = d_out_ref[step, :, output_slice]
            right = rows_ref[step, :, input_slice]
            return total + jnp.dot(left.T, right, preferred_element_type=jnp.float32)

        zeros = jnp.zeros((output_block, input_block), jnp.float32)
        total = jax.lax.fori_loop(starts_ref[expert], stops_ref[expert], add_row_block, zeros)
        out_ref[expert, output_slice, input_slice] = total.astype(out_ref.dtype)

    row_blocks = _tiles_per_expert(layout, experts) * (tile // row_block)  # [experts]
    stops = row_blocks.cumsum()
    out = jax.ShapeDtypeStruct((experts, outputs, inputs), rows.dtype)
    launch = _triton_launcher(sum_block, out, (inputs // input_block, outputs // output_block, experts), interpret)
    return launch(d_out.reshape(-1, row_block, outputs), rows.reshape(-1, row_block, inputs), stops - row_blocks, stops)


def _triton_launcher(body: Callable, out: jax.ShapeDtypeStruct, grid: tuple[int, ...], interpret: bool) -> Callable:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas.triton import CompilerParams

    options = CompilerParams(num_warps=4, num_stages=3)  # three stages fit in a consumer GPU's 99 KB of shared memory
    return pl.pallas_call(body, out, grid=grid, compiler_params=options, interpret=interpret)


def _triton_obstacle(device: Device, shape: Shape) -> str | None:
    if shape.width % 16 or shape.inner % 16:
        return f"needs widths that are multiples of 16, and these are {shape.width} and {shape.inner}"
    return choice.needs_ampere_and_16_bits(device, shape.dtype)


def ragged(rows: Rows, matrices: Matrices, layout: Tiling) -> Rows:
    """Runs XLA's own grouped matmul. Only a TPU has a kernel for it; other devices run every expert on every row."""
    tiles, tile, inputs = rows.shape
    group_sizes = _tiles_per_expert(layout, len(matrices)) * tile
    out = jax.lax.ragged_dot(rows.reshape(-1, inputs), matrices.astype(rows.dtype).mT, group_sizes)
    return out.reshape(tiles, tile, -1)


def _dense_obstacle(device: Device, shape: Shape) -> str | None:
    if shape.experts > 2 * shape.per_token:
        return "costs more than sorting the tokens"
    return None


# `auto` takes the first kernel that suits the device and the shapes.
KERNELS = {
    "dense": Kernel(
        call=_batched,
        tile_size=_batched_tile_size,
        runs_all_experts=True,
        platforms=("gpu", "tpu"),
        obstacle=_dense_obstacle,
    ),
    "triton": Kernel(
        call=triton, tile_size=_triton_tile_size, platforms=("gpu",), obstacle=_triton_obstacle, fused=True
    ),
    "ragged": Kernel(
        call=ragged,
        tile_size=lambda mean_rows: 1,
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
    """Compares a kernel with the reference on the default device. Returns what went wrong, or None if it passed.

    The check has matrices of the real size but only four experts, one of which gets no token. It runs once with many
    tokens, as in training, and once with few, as in decoding.
    """
    kernel = KERNELS[name]
    experts = 4
    random = np.random.default_rng(0)

    def make_mlp(matmul: Callable[[Rows, Matrices, Tiling], Rows], chosen: np.ndarray) -> Callable[..., Array]:
        def mlp(x: Float[Array, "tokens width"], up: Matrices, down: Matrices) -> Float[Array, "tokens width"]:
            layout = tiling(jnp.asarray(chosen), experts, kernel.tile_size(chosen.size / experts))
            inner = matmul(dispatch(x, layout), up, layout)
            return combine(matmul(inner, down, layout), jnp.ones(chosen.shape), layout)

        return mlp

    for tokens in (200, 3):
        chosen = random.choice([0, 1, 3], size=(tokens, 2), p=[0.6, 0.1, 0.3])
        inputs = {
            "input": random.normal(size=(tokens, shape.width)),
            "first matrix": random.normal(0, shape.width**-0.5, (experts, shape.inner, shape.width)),
            "second matrix": random.normal(0, shape.inner**-0.5, (experts, shape.width, shape.inner)),
        }
        inputs = {label: array.astype(shape.dtype) for label, array in inputs.items()}
        problem = choice.disagreement(make_mlp(kernel.call, chosen), make_mlp(reference, chosen), inputs)
        if problem:
            return problem
    return None

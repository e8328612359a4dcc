"""Flash attention in plain JAX, for any device.

A row is cut into blocks, and a block of queries with a block of keys is a tile. A loop visits only the tiles in which
some query may attend to some key. So it skips the future, whatever lies beyond a sliding window, and the tiles that
lie across documents. The attention weights are not saved: the backward pass recomputes them.
"""

import functools
from collections.abc import Callable
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from jaxlm.errors import UserError
from jaxlm.kernels.masks import MASKED, Attended, Branches, Keys, Mask, Queries, Segments, Values, Window
from jaxlm.kernels.matmul import ceil_div, einsum, from_bits, to_bits

# The `group` query heads that share a key head become rows of one matmul.
_QueryBlocks = Float[Array, "blocks batch kv_heads group*size width"]
_KeyBlocks = Float[Array, "blocks batch kv_heads size width"]
_Index = Int[Array, ""]
_Carry = TypeVar("_Carry")

_BLOCK = 256  # on a CPU, smaller matmuls are too short to share among threads
_MAX_BLOCKS = 8  # longer rows get larger blocks, since an accelerator pays for every turn of the loop
_ALIGNMENT = 8


@functools.partial(jax.jit, static_argnames=("scale", "window"))  # so that it is traced once for all layers
def blockwise(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: Segments,
    scale: float,
    window: Window = None,
    branch_ids: Branches = None,
) -> Attended:
    batch, time, heads, _ = q.shape
    kv_heads = k.shape[2]
    blocks, size = choose_blocks(time, window)
    padding = blocks * size - time

    def to_blocks(x: Float[Array, "batch time heads width"]) -> _QueryBlocks | _KeyBlocks:
        x = jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, 0)))
        x = x.reshape(batch, blocks, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)  # [blocks, batch, heads, size, width]
        return x.reshape(blocks, batch, kv_heads, -1, x.shape[-1])

    mask = Mask(segment_ids, branch_ids, window).padded(padding)
    out = _attend(to_blocks(q * scale), to_blocks(k), to_blocks(v), mask)
    out = out.reshape(blocks, batch, heads, size, -1).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, blocks * size, heads, -1)[:, :time]


def choose_blocks(time: int, window: Window) -> tuple[int, int]:
    """Returns the number of blocks in a row, and their size."""
    max_blocks = _MAX_BLOCKS
    if window is not None and 2 * window <= time:
        max_blocks *= 2  # with a short window, the masked corners would be much of a large tile's work
    blocks = min(ceil_div(time, _BLOCK), max_blocks)
    return blocks, _ALIGNMENT * ceil_div(time, blocks * _ALIGNMENT)


def _for_each_tile(
    visit: Callable[[_Index, _Index, _Carry], _Carry], carry: _Carry, k: _KeyBlocks, mask: Mask
) -> _Carry:
    blocks, _, _, size, _ = k.shape
    needed = mask.find_tiles(blocks, size).any(0)  # a tile is computed for all rows at once
    count: int | Array
    if isinstance(needed, np.ndarray):  # with a fixed length, the loop needs no sync between a GPU and the host
        count = int(needed.sum())
        query_blocks, key_blocks = map(jnp.array, np.nonzero(needed))
    else:
        count = needed.sum()
        query_blocks, key_blocks = jnp.nonzero(needed, size=needed.size)
    return jax.lax.fori_loop(0, count, lambda tile, carry: visit(query_blocks[tile], key_blocks[tile], carry), carry)


def _scores(
    q: _QueryBlocks, k: _KeyBlocks, mask: Mask, i: _Index, j: _Index
) -> Float[Array, "batch kv_heads rows size"]:
    size = k.shape[3]
    scores = einsum("bkrd,bksd->bkrs", from_bits(q[i]), from_bits(k[j]), jnp.float32)
    by_head = scores.reshape(len(scores), -1, size, size)
    return jnp.where(mask.tile(i * size, j * size, size), by_head, MASKED).reshape(scores.shape)


def _for_slicing(blocks: Array) -> Array:
    """Returns the blocks in the form from which a loop reads them, through `from_bits`."""
    return _to_bits_or_refuse_derivative(blocks) if blocks.dtype == jnp.bfloat16 else blocks


_to_bits_or_refuse_derivative = jax.custom_jvp(to_bits)


@_to_bits_or_refuse_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    """Only a second derivative gets here. Integers have no derivative, so JAX would silently take it to be zero."""
    raise UserError("blockwise attention has no second derivative in bf16. Use fp32, or kernels.attention reference.")


def _set(blocks: Array, index: _Index, block: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, block, index, axis=0)


@jax.custom_vjp
def _attend(q: _QueryBlocks, k: _KeyBlocks, v: _KeyBlocks, mask: Mask) -> _QueryBlocks:
    out, _ = _forward(q, k, v, mask)
    return out


def _forward(q: _QueryBlocks, k: _KeyBlocks, v: _KeyBlocks, mask: Mask) -> tuple[_QueryBlocks, tuple]:
    """The softmax is built up tile by tile. Its sums are kept relative to each query's largest score so far."""
    dtype = q.dtype
    q, k, v = (checkpoint_name(_for_slicing(x), "kept") for x in (q, k, v))

    def add_tile(i: _Index, j: _Index, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        largest, totals, outs = sums
        scores = _scores(q, k, mask, i, j)
        new_largest = jnp.maximum(largest[i], scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_largest)
        rescale = jnp.exp(largest[i] - new_largest)
        total = totals[i] * rescale + weights.sum(-1, keepdims=True)
        out = outs[i] * rescale + einsum("bkrs,bksd->bkrd", weights.astype(dtype), from_bits(v[j]), jnp.float32)
        return _set(largest, i, new_largest), _set(totals, i, total), _set(outs, i, out)

    rows = q.shape[:-1]
    empty = (jnp.full((*rows, 1), MASKED, jnp.float32), jnp.zeros((*rows, 1)), jnp.zeros((*rows, v.shape[-1])))
    largest, totals, outs = _for_each_tile(add_tile, empty, k, mask)
    # Under `jax.checkpoint`, the backward pass would run the loop again for any result that has no name.
    out = from_bits(checkpoint_name(to_bits((outs / totals).astype(dtype)), "kept"))
    logsumexp = checkpoint_name(largest + jnp.log(totals), "kept")
    return out, (q, k, v, mask, out, logsumexp)


def _backward(saved: tuple, d_out: _QueryBlocks) -> tuple[_QueryBlocks, _KeyBlocks, _KeyBlocks, None]:
    q, k, v, mask, out, logsumexp = saved
    # Softmax's gradient needs the weighted mean of `d_weights` in each row, which equals this cheaper sum.
    dtype = d_out.dtype
    products = d_out.astype(jnp.float32) * out
    if dtype == jnp.bfloat16:  # a CPU would fuse the casts into the sum, which is far slower
        products = jax.lax.optimization_barrier(products)
    mean_d_weights = products.sum(-1, keepdims=True)
    d_out = _for_slicing(d_out)

    def add_tile(i: _Index, j: _Index, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        d_q, d_k, d_v = sums
        weights = jnp.exp(_scores(q, k, mask, i, j) - logsumexp[i])
        d_weights = einsum("bkrd,bksd->bkrs", from_bits(d_out[i]), from_bits(v[j]), jnp.float32)
        d_scores = (weights * (d_weights - mean_d_weights[i])).astype(dtype)
        d_q = _set(d_q, i, d_q[i] + einsum("bkrs,bksd->bkrd", d_scores, from_bits(k[j]), jnp.float32))
        # These two are built as [batch, kv_heads, width, size], so that XLA transposes narrow arrays, not the scores.
        d_k = _set(d_k, j, d_k[j] + einsum("bkrd,bkrs->bkds", from_bits(q[i]), d_scores, jnp.float32))
        d_v = _set(d_v, j, d_v[j] + einsum("bkrd,bkrs->bkds", from_bits(d_out[i]), weights, jnp.float32))
        return d_q, d_k, d_v

    zeros = (jnp.zeros(q.shape), jnp.zeros(k.mT.shape), jnp.zeros(v.mT.shape))
    d_q, d_k, d_v = _for_each_tile(add_tile, zeros, k, mask)
    return d_q.astype(dtype), d_k.mT.astype(dtype), d_v.mT.astype(dtype), None


_attend.defvjp(_forward, _backward)

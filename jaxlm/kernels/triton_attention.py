"""Flash attention for NVIDIA GPUs that skips the tiles between documents. It is written in Pallas, for Triton.

The arithmetic is that of `blockwise.py`. Here each block of each head is one GPU program, which loops over the tiles
that it needs, so the rows of a batch may skip different tiles. The backward pass has one kernel for the queries and one
for the keys and values. No two programs add to the same array, so the result has the same bits in every run.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.pallas.triton import CompilerParams
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxlm.kernels.masks import MASKED, Attended, Keys, Mask, Queries, Tokens, Values

Ref = Any
"""A whole array in the GPU's memory. Indexing it loads or stores a part."""
_Index = Int[Array, ""]

_MIN_WIDTH = 16  # tensor cores multiply nothing narrower
_LOG2_E = math.log2(math.e)  # the scores are kept in base 2, since that is a GPU's own exponential


class _Settings(NamedTuple):
    scale: float
    size: int
    """The tokens in a block."""
    warps: int
    stages: int
    """How many tiles are in shared memory at once, so that loading overlaps with computing."""
    interpret: bool


def attend(q: Queries, k: Keys, v: Values, mask: Mask, scale: float, interpret: bool) -> Attended:
    """Pads the rows to whole blocks, and the heads to a power of two, which changes no result."""
    batch, time = q.shape[:2]
    mask = jax.tree.map(lambda ids: jnp.broadcast_to(ids, (batch, time)), mask)  # a kernel's loads do not broadcast
    width = _padded_width(max(q.shape[-1], v.shape[-1]))
    settings = _Settings(scale, *_choose_tiling(width), interpret)
    padding = -time % settings.size

    def pad(x: Float[Array, "batch time heads width"]) -> Array:
        return jnp.pad(x, ((0, 0), (0, padding), (0, 0), (0, _padded_width(x.shape[-1]) - x.shape[-1])))

    out = _attend(settings, pad(q), pad(k), pad(v), mask.padded(padding))
    return out[:, :time, :, : v.shape[-1]]


def _padded_width(width: int) -> int:
    return max(pl.next_power_of_2(width), _MIN_WIDTH)


def _choose_tiling(width: int) -> tuple[int, int, int]:
    """Returns a size, warps and stages that fit in the registers, and in a consumer GPU's 99 KB of shared memory."""
    if width <= 64:
        return 64, 4, 3
    if width <= 128:
        return 64, 4, 2
    return 32, 4, 2


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Queries, k: Keys, v: Values, mask: Mask) -> Attended:
    out, _ = _forward(settings, q, k, v, mask)
    return out


def _forward(settings: _Settings, q: Queries, k: Keys, v: Values, mask: Mask) -> tuple[Attended, tuple]:
    batch, time, heads, _ = q.shape
    results = (
        jax.ShapeDtypeStruct((batch, time, heads, v.shape[-1]), v.dtype),
        jax.ShapeDtypeStruct((batch, heads, time), jnp.float32),
    )
    # The spans are the same in every layer, and the compiler merges that work only in the forward pass. So they are
    # named, which saves them for the backward pass.
    tiles = _find_tiles(mask, q, settings)
    key_spans = checkpoint_name(_find_spans(tiles), "key_spans")
    query_spans = checkpoint_name(_find_spans(tiles.mT), "query_spans")
    out, logsumexp = _launch(_attention_forward, settings, results, q, k, v, mask, key_spans)
    return out, (q, k, v, mask, out, logsumexp, key_spans, query_spans)


def _backward(settings: _Settings, saved: tuple, d_out: Attended) -> tuple[Queries, Keys, Values, None]:
    q, k, v, mask, out, logsumexp, key_spans, query_spans = saved
    inputs = (q, k, v, mask, logsumexp, d_out)
    d_q, mean_d_weights = _launch(_attention_d_queries, settings, (q, logsumexp), *inputs, out, key_spans)
    d_k, d_v = _launch(_attention_d_keys, settings, (k, v), *inputs, mean_d_weights, query_spans)
    return d_q, d_k, d_v, None


_attend.defvjp(_forward, _backward)


def _find_tiles(mask: Mask, q: Queries, settings: _Settings) -> Bool[Array, "batch blocks blocks"]:
    batch, time = q.shape[:2]
    blocks = time // settings.size
    return jnp.broadcast_to(mask.find_tiles(blocks, settings.size), (batch, blocks, blocks))


def _find_spans(tiles: Bool[Array, "batch blocks blocks"]) -> Int[Array, "batch blocks 2"]:
    """Returns the start and the stop of each block's loop, which runs from its first needed tile to its last.

    Every block needs its tile on the diagonal, so no loop is empty. A tile in between that is not needed is masked.
    """
    start = tiles.argmax(-1)
    stop = tiles.shape[-1] - tiles[..., ::-1].argmax(-1)
    return jnp.stack([start, stop], axis=-1)


def _launch(kernel: Callable, settings: _Settings, results: tuple[Any, Any], *inputs: PyTree) -> tuple[Array, Array]:
    """Runs a kernel once for each block, head and row of its first result. Of `results`, only the shapes are read."""
    batch, time, heads, _ = results[0].shape
    call = pl.pallas_call(
        functools.partial(kernel, settings),
        [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results],
        grid=(time // settings.size, heads, batch),
        compiler_params=CompilerParams(num_warps=settings.warps, num_stages=settings.stages),
        interpret=settings.interpret,
    )
    return call(*inputs)


def _attention_forward(
    settings: _Settings, q: Ref, k: Ref, v: Ref, mask: Mask, spans: Ref, out: Ref, logsumexp: Ref
) -> None:
    """Writes the output of one block of queries."""
    block, head, row = map(pl.program_id, range(3))
    kv_head = head // (q.shape[2] // k.shape[2])
    queries = _tokens_of(block, settings)
    q_block = q[row, queries, head]
    of_queries = _describe(mask, row, queries, axis=0)

    def add_tile(key_block: _Index, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        largest, total, weighted = sums
        keys = _tokens_of(key_block, settings)
        allowed = mask.allows(of_queries, _describe(mask, row, keys, axis=1))
        scores = _scores(q_block, k[row, keys, kv_head], allowed, settings)  # [queries, keys]
        new_largest = jnp.maximum(largest, scores.max(1))
        weights = jnp.exp2(scores - new_largest[:, None])
        rescale = jnp.exp2(largest - new_largest)
        total = total * rescale + weights.sum(1)
        weighted = weighted * rescale[:, None] + _dot(weights, v[row, keys, kv_head])
        return new_largest, total, weighted

    size = settings.size
    empty = (jnp.full(size, MASKED, jnp.float32), jnp.zeros(size), jnp.zeros((size, v.shape[-1])))
    largest, total, weighted = jax.lax.fori_loop(spans[row, block, 0], spans[row, block, 1], add_tile, empty)
    out[row, queries, head] = (weighted / total[:, None]).astype(out.dtype)
    logsumexp[row, head, queries] = largest + jnp.log2(total)  # in base 2, like the scores


def _attention_d_queries(
    settings: _Settings,
    q: Ref,
    k: Ref,
    v: Ref,
    mask: Mask,
    logsumexp: Ref,
    d_out: Ref,
    out: Ref,
    spans: Ref,
    d_q: Ref,
    mean_d_weights: Ref,
) -> None:
    """Writes the gradient of one block of queries, and a sum that the gradient of the keys needs too."""
    block, head, row = map(pl.program_id, range(3))
    kv_head = head // (q.shape[2] // k.shape[2])
    queries = _tokens_of(block, settings)
    q_block = q[row, queries, head]
    d_out_block = d_out[row, queries, head]
    logsumexp_block = logsumexp[row, head, queries]
    of_queries = _describe(mask, row, queries, axis=0)
    mean = (d_out_block.astype(jnp.float32) * out[row, queries, head].astype(jnp.float32)).sum(1)

    def add_tile(key_block: _Index, total: Array) -> Array:
        keys = _tokens_of(key_block, settings)
        k_block = k[row, keys, kv_head]
        allowed = mask.allows(of_queries, _describe(mask, row, keys, axis=1))
        weights = jnp.exp2(_scores(q_block, k_block, allowed, settings) - logsumexp_block[:, None])  # [queries, keys]
        d_weights = _dot(d_out_block, v[row, keys, kv_head].T)
        return total + _dot(weights * (d_weights - mean[:, None]), k_block)

    total = jax.lax.fori_loop(spans[row, block, 0], spans[row, block, 1], add_tile, jnp.zeros(q_block.shape))
    d_q[row, queries, head] = (total * settings.scale).astype(d_q.dtype)
    mean_d_weights[row, head, queries] = mean


def _attention_d_keys(
    settings: _Settings,
    q: Ref,
    k: Ref,
    v: Ref,
    mask: Mask,
    logsumexp: Ref,
    d_out: Ref,
    mean_d_weights: Ref,
    spans: Ref,
    d_k: Ref,
    d_v: Ref,
) -> None:
    """Writes the gradients of one block of keys and values, summed over the query heads that share them.

    Its tiles are [keys, queries], so that no matmul needs a transposed tile.
    """
    block, kv_head, row = map(pl.program_id, range(3))
    group = q.shape[2] // k.shape[2]
    keys = _tokens_of(block, settings)
    k_block = k[row, keys, kv_head]
    v_block = v[row, keys, kv_head]
    of_keys = _describe(mask, row, keys, axis=0)

    def add_tile(head: _Index, query_block: _Index, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        k_total, v_total = sums
        queries = _tokens_of(query_block, settings)
        q_block = q[row, queries, head]
        d_out_block = d_out[row, queries, head]
        allowed = mask.allows(_describe(mask, row, queries, axis=1), of_keys)
        weights = jnp.exp2(_scores(k_block, q_block, allowed, settings) - logsumexp[row, head, queries][None])
        d_weights = _dot(v_block, d_out_block.T)
        d_scores = weights * (d_weights - mean_d_weights[row, head, queries][None])
        return k_total + _dot(d_scores, q_block), v_total + _dot(weights, d_out_block)

    def add_head(member: _Index, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        add_tile_of_head = functools.partial(add_tile, kv_head * group + member)
        return jax.lax.fori_loop(spans[row, block, 0], spans[row, block, 1], add_tile_of_head, sums)

    k_total, v_total = jax.lax.fori_loop(0, group, add_head, (jnp.zeros(k_block.shape), jnp.zeros(v_block.shape)))
    d_k[row, keys, kv_head] = (k_total * settings.scale).astype(d_k.dtype)
    d_v[row, keys, kv_head] = v_total.astype(d_v.dtype)


def _tokens_of(block: _Index, settings: _Settings) -> Any:
    return pl.ds(block * settings.size, settings.size)


def _describe(mask: Mask, row: _Index, tokens: Any, axis: int) -> Tokens:
    """Loads what the mask knows about a block's tokens, laid along one axis of a tile."""
    ids = jax.tree.map(lambda ref: ref[row, tokens], (mask.segment_ids, mask.branch_ids))
    described = Tokens(tokens.start + jnp.arange(tokens.size), *ids)
    return jax.tree.map(lambda x: jnp.expand_dims(x, 1 - axis), described)


def _scores(left: Array, right: Array, allowed: Array, settings: _Settings) -> Float[Array, "size size"]:
    return jnp.where(allowed, _dot(left, right.T) * (settings.scale * _LOG2_E), MASKED)


def _dot(left: Array, right: Array) -> Array:
    """Multiplies in the dtype of `right`, and sums in fp32."""
    return jnp.dot(left.astype(right.dtype), right, preferred_element_type=jnp.float32)

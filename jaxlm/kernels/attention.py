"""Causal grouped-query attention.

Every kernel takes `(q, k, v, segment_ids, scale)`. With segment ids, a token sees only its own segment.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.contract import contract

Queries = Float[Array, "batch time heads qk"]
Keys = Float[Array, "batch time kv_heads qk"]
Values = Float[Array, "batch time kv_heads v"]
Attended = Float[Array, "batch time heads v"]
Segments = Int[Array, "batch time"] | None

_MIN_BLOCK = 128
_MAX_BLOCKS = 8  # blocks are unrolled, so more of them cost compile time


def reference(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float) -> Attended:
    """The textbook form, with the whole time-by-time matrix."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = contract("bthd,bshd->bhts", q, k, jnp.float32) * scale
    weights = jax.nn.softmax(jnp.where(_visible(0, q.shape[1], segment_ids), scores, -jnp.inf))
    return contract("bhts,bshd->bthd", weights.astype(v.dtype), v)


def cudnn(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float) -> Attended:
    """cuDNN's flash attention. It takes bf16 only, and a document mask becomes a dense bias."""
    mask = None if segment_ids is None else segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, is_causal=True, implementation="cudnn")


@functools.partial(jax.jit, static_argnames="scale")  # traced once for all layers
def blockwise(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float) -> Attended:
    """Blocks of queries against the keys up to each block's end, which skips most of the masked half.

    The query heads that share a key head become rows of one matmul, and the backward pass recomputes the weights.
    """
    batch, time, heads, _ = q.shape
    grouped = (q * scale).reshape(batch, time, k.shape[2], -1, q.shape[-1]).swapaxes(1, 2)
    out = _grouped(grouped, k.swapaxes(1, 2), v.swapaxes(1, 2), segment_ids)
    return out.swapaxes(1, 2).reshape(batch, time, heads, -1)


def cached(
    q: Float[Array, "batch heads qk"],
    k: Float[Array, "batch kv_heads capacity qk"],
    v: Float[Array, "batch kv_heads capacity v"],
    positions: Int[Array, " batch"],
    scale: float,
) -> Float[Array, "batch heads v"]:
    """One new token a row, against the cache up to and including its position."""
    batch, kv_heads, capacity, width = k.shape
    scores = contract("bkgd,bksd->bkgs", q.reshape(batch, kv_heads, -1, width), k, jnp.float32) * scale
    weights = jax.nn.softmax(jnp.where(jnp.arange(capacity) <= positions[:, None, None, None], scores, -jnp.inf))
    return contract("bkgs,bksd->bkgd", weights.astype(v.dtype), v).reshape(*q.shape[:2], -1)


KERNELS: dict[str, Callable[..., Attended]] = {"reference": reference, "blockwise": blockwise, "cudnn": cudnn}


def block_size(time: int) -> int:
    return min(time, max(_MIN_BLOCK, -(-time // _MAX_BLOCKS)))


def _visible(start: int, stop: int, segment_ids: Segments) -> Bool[Array, "#batch 1 queries keys"]:
    """Which of the first `stop` keys the queries from `start` to `stop` may see."""
    visible = (jnp.arange(start, stop)[:, None] >= jnp.arange(stop))[None, None]
    if segment_ids is None:
        return visible
    return visible & (segment_ids[:, None, start:stop, None] == segment_ids[:, None, None, :stop])


def _blocks(time: int) -> Iterator[tuple[int, int]]:
    size = block_size(time)
    return ((start, min(start + size, time)) for start in range(0, time, size))


# Below, queries are [batch, kv_heads, time, group, qk], and keys and values [batch, kv_heads, time, width].


def _scores(q: Array, k: Array, segment_ids: Segments, start: int, stop: int) -> Array:
    scores = contract("bktgd,bksd->bktgs", q[:, :, start:stop], k[:, :, :stop], jnp.float32)
    return jnp.where(_visible(start, stop, segment_ids)[:, :, :, None], scores, -jnp.inf)


@jax.custom_vjp
def _grouped(q: Array, k: Array, v: Array, segment_ids: Segments) -> Array:
    return _forward(q, k, v, segment_ids)[0]


def _forward(q: Array, k: Array, v: Array, segment_ids: Segments) -> tuple[Array, tuple]:
    outs, normalizers = [], []
    for start, stop in _blocks(q.shape[2]):
        scores = _scores(q, k, segment_ids, start, stop)
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        outs.append(contract("bktgs,bksd->bktgd", weights.astype(v.dtype), v[:, :, :stop], jnp.float32) / total)
        normalizers.append(peak + jnp.log(total))
    out = jnp.concatenate(outs, axis=2).astype(v.dtype)
    return out, (q, k, v, segment_ids, out, jnp.concatenate(normalizers, axis=2))


def _backward(saved: tuple, d_out: Array) -> tuple[Array, Array, Array, None]:
    # Without the barrier, XLA sees that the scores were computed before, and keeps those of every layer alive.
    (q, k, v, segment_ids, out, normalizer), d_out = jax.lax.optimization_barrier((saved, d_out))
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    d_q, d_k, d_v = [], jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    for start, stop in _blocks(q.shape[2]):
        rows = (slice(None), slice(None), slice(start, stop))
        later = ((0, 0), (0, 0), (0, q.shape[2] - stop), (0, 0))
        weights = jnp.exp(_scores(q, k, segment_ids, start, stop) - normalizer[rows])
        d_weights = contract("bktgd,bksd->bktgs", d_out[rows], v[:, :, :stop], jnp.float32)
        d_scores = (weights * (d_weights - mean[rows])).astype(q.dtype)
        d_q.append(contract("bktgs,bksd->bktgd", d_scores, k[:, :, :stop]))
        d_k += jnp.pad(contract("bktgs,bktgd->bksd", d_scores, q[rows], jnp.float32), later)
        d_v += jnp.pad(contract("bktgs,bktgd->bksd", weights.astype(v.dtype), d_out[rows], jnp.float32), later)
    return jnp.concatenate(d_q, axis=2), d_k.astype(k.dtype), d_v.astype(v.dtype), None


_grouped.defvjp(_forward, _backward)

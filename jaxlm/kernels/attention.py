"""Causal grouped-query attention.

Every kernel takes `(q, k, v, segment_ids, scale, window)`. With segment ids, a token sees only its own segment, which
is a run of equal ids. With a window, it sees only that many positions, its own among them.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.matmul import einsum

Queries = Float[Array, "batch time heads qk"]
Keys = Float[Array, "batch time kv_heads qk"]
Values = Float[Array, "batch time kv_heads v"]
Attended = Float[Array, "batch time heads v"]
Segments = Int[Array, "batch time"] | None
Window = int | None

DETERMINISTIC = {"xla_gpu_deterministic_ops": True}
"""Under this option of the compiler, cuDNN takes another backward pass."""
_PENALTY = 2**20  # far beyond any real score, and far from overflow
_MIN_BLOCK = 128
_MAX_BLOCKS = 8  # blocks are unrolled, so more of them cost compile time


def reference(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None) -> Attended:
    """The textbook form, with the whole time-by-time matrix."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = einsum("bthd,bshd->bhts", q, k, jnp.float32) * scale
    weights = jax.nn.softmax(jnp.where(_visible(0, 0, q.shape[1], 1, segment_ids, window), scores, -jnp.inf))
    return einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def cudnn(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None) -> Attended:
    """cuDNN's flash attention, which takes bf16 only."""
    if segment_ids is not None:
        q, k = _separate_segments(q, k, segment_ids)
    # It wants an even length, and heads of one width that divides by 8. Zeros are inert, and so is a later token.
    time, width = q.shape[1], -(-max(q.shape[-1], v.shape[-1]) // 8) * 8
    q, k, wide_v = (jnp.pad(x, ((0, 0), (0, time % 2), (0, 0), (0, width - x.shape[-1]))) for x in (q, k, v))
    reach = (window - 1, 0) if window and window < time else None
    out = jax.nn.dot_product_attention(
        q, k, wide_v, scale=scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
    return out[:, :time, :, : v.shape[-1]]


def _separate_segments(q: Queries, k: Keys, segment_ids: Int[Array, "batch time"]) -> tuple[Queries, Keys]:
    """Adds channels that sink the scores of earlier segments. A mask would become a dense bias, with a gradient.

    Segments are numbered in their order. The query's number is larger than an earlier one, so it has a bit that the
    key's lacks, and each such bit costs a penalty. Within a segment every added product is zero, so no score changes.
    """
    numbers = (jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0).cumsum(1)
    bits = (numbers[:, :, None, None] >> jnp.arange((q.shape[1] - 1).bit_length())) & 1

    def extend(x: Array, channels: Array) -> Array:
        return jnp.concatenate([x, jnp.tile(channels.astype(x.dtype), (1, 1, x.shape[2], 1))], axis=-1)

    return extend(q, bits), extend(k, (bits - 1) * _PENALTY)


@functools.partial(jax.jit, static_argnames=("scale", "window"))  # traced once for all layers
def blockwise(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None) -> Attended:
    """Blocks of queries against the keys that each block reaches, which skips most of what is masked.

    The query heads that share a key head become rows of one matmul, and the backward pass recomputes the weights.
    """
    batch, time, heads, _ = q.shape
    kv_heads = k.shape[2]
    rows = (q * scale).reshape(batch, time, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, q.shape[-1])
    out = _attend_folded(rows, k.swapaxes(1, 2), v.swapaxes(1, 2), segment_ids, window)
    return out.reshape(batch, kv_heads, time, -1).swapaxes(1, 2).reshape(batch, time, heads, -1)


def cached(
    q: Float[Array, "batch heads qk"],
    k: Float[Array, "batch*kv_heads capacity qk"],
    v: Float[Array, "batch*kv_heads capacity v"],
    positions: Int[Array, " batch"],
    scale: float,
) -> Float[Array, "batch heads v"]:
    """One new token a row, against the cache up to and including its position. Beyond its end, that is all of it."""
    rows, capacity, width = k.shape
    visible = jnp.arange(capacity) <= jnp.repeat(positions, rows // len(q))[:, None, None]
    # The keys go on the left, where a CPU does not repack them.
    scores = jax.lax.optimization_barrier(einsum("rsd,rgd->rsg", k, q.reshape(rows, -1, width), jnp.float32)).mT
    weights = jax.nn.softmax(jnp.where(visible, scores * scale, -jnp.inf))
    return einsum("rgs,rsd->rgd", weights.astype(v.dtype), v).reshape(*q.shape[:2], -1)


KERNELS: dict[str, Callable[..., Attended]] = {"reference": reference, "blockwise": blockwise, "cudnn": cudnn}


def _visible(
    first: int, start: int, stop: int, group: int, segment_ids: Segments, window: Window
) -> Bool[Array, "#batch 1 rows keys"]:
    """Which keys from `first` on each query from `start` to `stop` may see, with `group` rows for a query."""
    rows, keys = jnp.arange(start * group, stop * group)[None, None, :, None], jnp.arange(first, stop) * group
    visible = rows >= keys if window is None else (rows >= keys) & (rows < keys + window * group)
    if segment_ids is None:
        return visible
    of_rows = jnp.repeat(segment_ids[:, start:stop], group, axis=1)
    return visible & (of_rows[:, None, :, None] == segment_ids[:, None, None, first:stop])


# Below, queries are [batch, kv_heads, time * group, qk], and keys and values [batch, kv_heads, time, width].


def _score_blocks(q: Array, k: Array, segment_ids: Segments, window: Window) -> Iterator[tuple[slice, slice, Array]]:
    """Each block's rows, the keys that it reaches, and its masked scores."""
    time, group = k.shape[2], q.shape[2] // k.shape[2]
    slides = window is not None and 2 * window <= time  # then a block's masked corners are much of its work
    size = max(_MIN_BLOCK, -(-time // (2 * _MAX_BLOCKS if slides else _MAX_BLOCKS)))
    for start in range(0, time, size):
        first, stop = max(start - (window or time), 0), min(start + size, time)
        rows, keys = slice(start * group, stop * group), slice(first, stop)
        scores = einsum("bkrd,bksd->bkrs", q[:, :, rows], k[:, :, keys], jnp.float32)
        yield rows, keys, jnp.where(_visible(first, start, stop, group, segment_ids, window), scores, -jnp.inf)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend_folded(q: Array, k: Array, v: Array, segment_ids: Segments, window: Window) -> Array:
    return _forward(q, k, v, segment_ids, window)[0]


def _forward(q: Array, k: Array, v: Array, segment_ids: Segments, window: Window) -> tuple[Array, tuple]:
    outs, normalizers = [], []
    for _, keys, scores in _score_blocks(q, k, segment_ids, window):
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        total = weights.sum(-1, keepdims=True)
        outs.append(einsum("bkrs,bksd->bkrd", weights.astype(v.dtype), v[:, :, keys], jnp.float32) / total)
        normalizers.append(peak + jnp.log(total))
    out = jnp.concatenate(outs, axis=2).astype(v.dtype)
    return out, (q, k, v, segment_ids, out, jnp.concatenate(normalizers, axis=2))


def _backward(window: Window, saved: tuple, d_out: Array) -> tuple[Array, Array, Array, None]:
    # Without the barrier, XLA sees that the scores were computed before, and keeps those of every layer alive.
    (q, k, v, segment_ids, out, normalizer), d_out = jax.lax.optimization_barrier((saved, d_out))
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    d_q, d_k, d_v = [], [], []
    for rows, keys, scores in _score_blocks(q, k, segment_ids, window):
        weights = jnp.exp(scores - normalizer[:, :, rows])
        d_weights = einsum("bkrd,bksd->bkrs", d_out[:, :, rows], v[:, :, keys], jnp.float32)
        d_scores = (weights * (d_weights - mean[:, :, rows])).astype(q.dtype)
        d_q.append(einsum("bkrs,bksd->bkrd", d_scores, k[:, :, keys]))
        # These two are built transposed, so that what XLA has to transpose is narrow and not the scores.
        d_k.append((keys, einsum("bkrd,bkrs->bkds", q[:, :, rows], d_scores, jnp.float32)))
        d_v.append((keys, einsum("bkrd,bkrs->bkds", d_out[:, :, rows], weights, jnp.float32)))
    return jnp.concatenate(d_q, axis=2), _total(d_k).mT.astype(k.dtype), _total(d_v).mT.astype(v.dtype), None


def _total(parts: list[tuple[slice, Array]]) -> Array:
    """Adds arrays that each cover a slice of the last axis."""
    keys, last = parts[-1]
    total = jnp.pad(last, ((0, 0), (0, 0), (0, 0), (keys.start, 0)))
    for keys, part in parts[:-1]:
        total = jax.lax.dynamic_update_slice_in_dim(total, total[..., keys] + part, keys.start, axis=-1)
    return total


_attend_folded.defvjp(_forward, _backward)

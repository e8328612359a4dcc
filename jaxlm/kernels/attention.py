"""Causal grouped-query attention.

Every kernel takes `(q, k, v, segment_ids, scale, window)`. With segment ids, a token sees only its own segment, which
is a run of equal ids. With a window, it sees only that many positions, its own among them.

To add a kernel, write that function and give it a record in `KERNELS`.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels import choice
from jaxlm.kernels.matmul import einsum
from jaxlm.parallel.devices import Device, cuda_capability

Queries = Float[Array, "batch time heads qk"]
Keys = Float[Array, "batch time kv_heads qk"]
Values = Float[Array, "batch time kv_heads v"]
Attended = Float[Array, "batch time heads v"]
Segments = Int[Array, "batch time"] | None
Window = int | None

DETERMINISTIC = {"xla_gpu_deterministic_ops": True}
"""Under this option of the compiler, cuDNN takes another backward pass."""
_ROOT_OF_PENALTY = 2**10  # it fits fp16, and its square is far beyond any real score
_TPU_LANES = 128
_SHORT_WINDOW = 8  # in the self-check, so that one position more or less shows
_MIN_BLOCK = 128
_MAX_BLOCKS = 8  # blocks are unrolled, so more of them cost compile time


class Shape(NamedTuple):
    """The attention that a model needs."""

    heads: int
    kv_heads: int
    qk: int
    v: int
    time: int
    dtype: str
    masked: bool = False
    """Whether rows may come with segment ids."""
    window: Window = None
    """Of the layers that have one."""
    deterministic: bool = False


@dataclass(frozen=True, kw_only=True)
class Kernel(choice.Kernel[Shape]):
    call: Callable[..., Attended]
    kept_bytes: Callable[[Shape], int] = lambda shape: 0
    """What each layer holds of a token until the backward pass, besides the kernel's inputs and output."""
    scratch_bytes: Callable[[Shape], int] = lambda shape: 0
    """What the layer that is running needs for a token."""
    copies_inputs: bool = True
    """Whether it brings q, k and v into a layout of its own."""


def reference(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None) -> Attended:
    """The textbook form, with the whole time-by-time matrix."""
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = einsum("bthd,bshd->bhts", q, k, jnp.float32) * scale
    weights = jax.nn.softmax(jnp.where(_visible(0, 0, q.shape[1], 1, segment_ids, window), scores, -jnp.inf))
    return einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def cudnn(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None) -> Attended:
    """cuDNN's flash attention. Extra channels of q and k keep the segments apart."""
    if segment_ids is not None:
        q, k = _separate_segments(q, k, segment_ids)
    return cudnn_mask(q, k, v, None, scale, window)


def cudnn_mask(q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None) -> Attended:
    """The same, for heads with no room for extra channels. Every head reads a time-by-time mask of the segments."""
    # cuDNN wants an even length, and heads of one width that divides by 8. Zeros are inert, and so is a later token.
    time, v_width = q.shape[1], v.shape[-1]
    width = _cudnn_width(q.shape[-1], v_width)
    q, k, v = (jnp.pad(x, ((0, 0), (0, time % 2), (0, 0), (0, width - x.shape[-1]))) for x in (q, k, v))
    mask = None
    if segment_ids is not None:
        ids = jnp.pad(segment_ids, ((0, 0), (0, time % 2)), mode="edge")
        mask = ids[:, None, :, None] == ids[:, None, None, :]
    reach = (window - 1, 0) if window and window < time else None
    out = jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=scale, is_causal=True, local_window_size=reach, implementation="cudnn"
    )
    return out[:, :time, :, :v_width]


def _separate_segments(q: Queries, k: Keys, segment_ids: Int[Array, "batch time"]) -> tuple[Queries, Keys]:
    """Adds channels that sink the scores of earlier segments.

    Segments are numbered in their order. The query's number is larger than an earlier one, so it has a bit that the
    key's lacks, and each such bit costs a penalty. Within a segment every added product is zero, so no score changes.
    """
    numbers = (jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0).cumsum(1)
    bits = (numbers[:, :, None, None] >> jnp.arange(_segment_channels(q.shape[1]))) & 1

    def extend(x: Array, channels: Array) -> Array:
        return jnp.concatenate([x, jnp.tile(channels.astype(x.dtype), (1, 1, x.shape[2], 1))], axis=-1)

    return extend(q, bits * _ROOT_OF_PENALTY), extend(k, (bits - 1) * _ROOT_OF_PENALTY)


def _segment_channels(time: int) -> int:
    return (time - 1).bit_length()


def _cudnn_width(qk: int, v: int) -> int:
    return -(-max(qk, v) // 8) * 8


def _cudnn_obstacle(device: Device, shape: Shape, extra_channels: bool) -> str | None:
    if obstacle := choice.needs_ampere_and_16_bits(device, shape.dtype):
        return obstacle
    extra = _segment_channels(shape.time) if extra_channels and shape.masked else 0
    width = _cudnn_width(shape.qk + extra, shape.v)
    widest = 256 if cuda_capability(device) == 9 else 128  # only Hopper has a backward pass for wider heads
    if width > widest:
        return f"takes heads of up to {widest} channels on the {device.device_kind}, and these have {width}"
    return None


def _cudnn_workspace(shape: Shape) -> int:
    """The deterministic backward pass writes out the gradients of the scores, in 16 bits."""
    return 2 * shape.heads * shape.time if shape.deterministic else 0


def splash(
    q: Queries, k: Keys, v: Values, segment_ids: Segments, scale: float, window: Window = None, interpret: bool = False
) -> Attended:
    """Pallas's flash attention for TPUs. With `interpret`, any device emulates it."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library  # late, as it is slow to import

    time, heads = q.shape[1:3]
    padding = -time % _TPU_LANES  # later tokens, which no real one sees
    square = (time + padding, time + padding)
    mask: library.Mask = library.CausalMask(square)
    if window is not None:
        mask = library.LocalMask(square, window_size=(window - 1, 0), offset=0)
    block = min((time + padding) & -(time + padding), 512)  # the largest power of two that divides the length
    blocks = library.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    with jax.ensure_compile_time_eval():  # the library caches its tables of blocks, so they must not be tracers
        attend_row = library.make_splash_mha_single_device(
            library.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
        )

    def heads_first(x: Array) -> Array:
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, padding), (0, 0)))

    segments = None
    if segment_ids is not None:
        ids = jnp.pad(segment_ids, ((0, 0), (0, padding)), mode="edge")
        segments = library.SegmentIds(q=ids, kv=ids)
    out = jax.vmap(attend_row)(heads_first(q * scale), heads_first(k), heads_first(v), segments)
    return out[:, :, :time].swapaxes(1, 2)


def _splash_scratch(shape: Shape) -> int:
    """The backward pass writes a gradient of the queries for each block of keys, and then adds them up."""
    return 2 * shape.heads * max(shape.qk, _TPU_LANES) * -(-shape.time // 512)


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


def _score_bytes(shape: Shape) -> int:
    """One token's scores, in fp32."""
    return 4 * shape.heads * shape.time


# `auto` takes the first that applies.
KERNELS = {
    "cudnn": Kernel(
        call=cudnn,
        platforms=("gpu",),
        obstacle=functools.partial(_cudnn_obstacle, extra_channels=True),
        fused=True,
        scratch_bytes=_cudnn_workspace,
        copies_inputs=False,
    ),
    "cudnn_mask": Kernel(
        call=cudnn_mask,
        platforms=("gpu",),
        obstacle=functools.partial(_cudnn_obstacle, extra_channels=False),
        fused=True,
        scratch_bytes=lambda shape: _cudnn_workspace(shape) + 2 * shape.time * shape.masked,
        copies_inputs=False,
    ),
    "splash": Kernel(
        call=splash,
        platforms=("tpu",),
        obstacle=lambda device, shape: choice.needs_tpu_and_bf16(device, shape.dtype),
        fused=True,
        scratch_bytes=_splash_scratch,
    ),
    "blockwise": Kernel(call=blockwise, scratch_bytes=lambda shape: 3 * _score_bytes(shape)),
    "reference": Kernel(
        call=reference,
        platforms=(),
        kept_bytes=lambda shape: 2 * _score_bytes(shape),
        scratch_bytes=lambda shape: 3 * _score_bytes(shape),
    ),
}


def self_check(name: str, shape: Shape) -> str | None:
    """Why a kernel cannot be trusted with this attention on the default device, or None if it can.

    It is compiled for rows of the real length, and compared with the reference on short ones. Those leave the same
    remainder by 128, on which it depends what path cuDNN takes.
    """
    call, options = KERNELS[name].call, DETERMINISTIC if shape.deterministic else None
    sizes = {"query": (shape.heads, shape.qk), "key": (shape.kv_heads, shape.qk), "value": (shape.kv_heads, shape.v)}

    def bind(function: Callable[..., Attended], time: int, window: Window) -> Callable[..., Attended]:
        def attend(q: Queries, k: Keys, v: Values) -> Attended:
            segment_ids = jnp.arange(time) // jnp.array([[50], [90]]) if shape.masked else None
            return function(q, k, v, segment_ids, shape.qk**-0.5, window)

        return attend

    real_rows = [jax.ShapeDtypeStruct((2, shape.time, *size), shape.dtype) for size in sizes.values()]
    for window in dict.fromkeys([None, shape.window]):
        if fault := choice.compile_error(bind(call, shape.time, window), real_rows, options):
            return fault

    time, random = 256 + shape.time % 128, np.random.default_rng(0)
    short_rows = {label: random.normal(size=(2, time, *size)).astype(shape.dtype) for label, size in sizes.items()}
    for window in [None, _SHORT_WINDOW] if shape.window else [None]:
        if fault := choice.disagreement(bind(call, time, window), bind(reference, time, window), short_rows, options):
            return fault
    return None

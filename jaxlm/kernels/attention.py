"""Kernels for causal grouped-query attention.

Every kernel takes `(q, k, v, segment_ids, scale, window, branch_ids)`. `masks.py` says which keys a query may
attend to.

To add a kernel, write such a function and add it to `KERNELS`.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxlm.data.batch import MAX_BRANCHES
from jaxlm.kernels import choice
from jaxlm.kernels.blockwise import blockwise, choose_blocks
from jaxlm.kernels.masks import Attended, Branches, Keys, Mask, Queries, Segments, Values, Window
from jaxlm.kernels.matmul import ceil_div, einsum
from jaxlm.parallel.devices import Device, cuda_capability

DETERMINISTIC = {"xla_gpu_deterministic_ops": True}
"""The compiler options of a deterministic run. With them, cuDNN uses a different backward pass."""


class Shape(NamedTuple):
    """The sizes and features of a model's attention, which a kernel has to support."""

    heads: int
    kv_heads: int
    qk: int
    """The width of a query or key head."""
    v: int
    """The width of a value head."""
    time: int
    dtype: str
    masked: bool = False
    """Whether rows may have segment ids."""
    window: Window = None
    """The sliding window, if any layer has one."""
    deterministic: bool = False
    branched: bool = False
    """Whether rows may have branch ids too."""


@dataclass(frozen=True, kw_only=True)
class Kernel(choice.Kernel[Shape]):
    call: Callable[..., Attended]
    kept_bytes: Callable[[Shape], int] = lambda shape: 0
    """The bytes per token that every layer saves for the backward pass, besides the kernel's inputs and output."""
    scratch_bytes: Callable[[Shape], int] = lambda shape: 0
    """The bytes per token of temporary memory, which only the running layer needs."""
    copies_inputs: bool = True
    """Whether the kernel copies q, k and v into a layout of its own."""


def reference(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: Segments,
    scale: float,
    window: Window = None,
    branch_ids: Branches = None,
) -> Attended:
    """Computes attention in the textbook way, with the whole time-by-time matrix of scores."""
    time, heads = q.shape[1:3]
    k = jnp.repeat(k, heads // k.shape[2], axis=2)
    v = jnp.repeat(v, heads // v.shape[2], axis=2)
    scores = einsum("bthd,bshd->bhts", q, k, jnp.float32) * scale
    mask = Mask(segment_ids, branch_ids, window).tile(0, 0, time)
    weights = jax.nn.softmax(jnp.where(mask, scores, -jnp.inf))
    return einsum("bhts,bshd->bthd", weights.astype(v.dtype), v)


def cached(
    q: Float[Array, "batch heads qk"],
    k: Float[Array, "batch*kv_heads capacity qk"],
    v: Float[Array, "batch*kv_heads capacity v"],
    positions: Int[Array, " batch"],
    scale: float,
) -> Float[Array, "batch heads v"]:
    """Attends from one new token in each row to the KV cache, up to and including the token's own position.

    A position beyond the cache's capacity, as with a sliding window, attends to the whole cache.
    """
    batch, heads, width = q.shape
    cache_rows, capacity, _ = k.shape
    mask = jnp.arange(capacity) <= jnp.repeat(positions, cache_rows // batch)[:, None, None]
    q = q.reshape(cache_rows, -1, width)  # [batch*kv_heads, group, qk]
    # The keys are the left operand, which a CPU does not repack. The barrier keeps them there.
    scores = jax.lax.optimization_barrier(einsum("rsd,rgd->rsg", k, q, jnp.float32)).mT
    weights = jax.nn.softmax(jnp.where(mask, scores * scale, -jnp.inf))  # [batch*kv_heads, group, capacity]
    return einsum("rgs,rsd->rgd", weights.astype(v.dtype), v).reshape(batch, heads, -1)


# cuDNN's flash attention, for NVIDIA GPUs.

_SQRT_OF_PENALTY = 2**10  # it fits in fp16, and its square is far larger than any real score
_BRANCH_CHANNELS = (MAX_BRANCHES - 1).bit_length()


def cudnn(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: Segments,
    scale: float,
    window: Window = None,
    branch_ids: Branches = None,
) -> Attended:
    """Runs cuDNN's flash attention. Segments are kept apart by extra channels of q and k, which needs no mask."""
    if segment_ids is not None:
        q, k = _add_segment_channels(q, k, segment_ids)
    if branch_ids is not None:
        q, k = _add_branch_channels(q, k, branch_ids)
    return cudnn_mask(q, k, v, None, scale, window)


def cudnn_mask(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: Segments,
    scale: float,
    window: Window = None,
    branch_ids: Branches = None,
) -> Attended:
    """Runs cuDNN's flash attention with a time-by-time mask of the segments, which every head has to read.

    It is for heads that are too wide to take extra channels.
    """
    # cuDNN needs an even length, and one head width that is a multiple of 8. The padding changes no result: zero
    # channels add nothing to a score, and no real token attends to a later one.
    time = q.shape[1]
    v_width = v.shape[-1]
    width = _cudnn_width(q.shape[-1], v_width)
    q, k, v = (jnp.pad(x, ((0, 0), (0, time % 2), (0, 0), (0, width - x.shape[-1]))) for x in (q, k, v))
    mask = None
    if segment_ids is not None:
        mask = Mask(segment_ids, branch_ids).padded(time % 2).tile(0, 0, time + time % 2)  # [batch, 1, time, time]
    local_window = None
    if window and window < time:
        local_window = (window - 1, 0)  # the tokens before and after the query
    out = jax.nn.dot_product_attention(
        q, k, v, mask=mask, scale=scale, is_causal=True, local_window_size=local_window, implementation="cudnn"
    )
    return out[:, :time, :, :v_width]


def _add_segment_channels(q: Queries, k: Keys, segment_ids: Int[Array, "batch time"]) -> tuple[Queries, Keys]:
    """Appends channels to q and k that give a hugely negative score to every key in an earlier segment.

    The segments of a row are numbered in order. A query's extra channels hold the bits of its segment's number, and
    a key's hold those bits minus one. So each bit that is 1 for the query and 0 for the key subtracts a penalty. An
    earlier segment has a smaller number, so there is at least one such bit. Within a segment there is none, and the
    scores are unchanged.
    """
    starts_segment = jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
    numbers = starts_segment.cumsum(1)  # [batch, time]
    bits = _binary_digits(numbers, _count_segment_channels(q.shape[1]))
    return _append_penalty_channels(q, bits), _append_penalty_channels(k, bits - 1)


def _add_branch_channels(q: Queries, k: Keys, branch_ids: Int[Array, "batch time"]) -> tuple[Queries, Keys]:
    """Likewise penalises every key in an earlier branch. The shared prompt has zeros, so all queries see its keys."""
    bits = _binary_digits(jnp.maximum(branch_ids - 1, 0), _BRANCH_CHANNELS)
    is_in_branch = branch_ids[:, :, None, None] > 0
    return _append_penalty_channels(q, bits), _append_penalty_channels(k, (bits - 1) * is_in_branch)


def _binary_digits(numbers: Int[Array, "batch time"], count: int) -> Int[Array, "batch time 1 count"]:
    return (numbers[:, :, None, None] >> jnp.arange(count)) & 1


def _append_penalty_channels(x: Queries | Keys, signs: Int[Array, "batch time 1 channels"]) -> Queries | Keys:
    channels = (signs * _SQRT_OF_PENALTY).astype(x.dtype)
    return jnp.concatenate([x, jnp.tile(channels, (1, 1, x.shape[2], 1))], axis=-1)


def _count_segment_channels(time: int) -> int:
    return (time - 1).bit_length()  # every token could be a segment of its own


def _cudnn_width(qk: int, v: int) -> int:
    return 8 * ceil_div(max(qk, v), 8)


def _cudnn_obstacle(device: Device, shape: Shape, extra_channels: bool) -> str | None:
    obstacle = choice.needs_ampere_and_16_bits(device, shape.dtype)
    if obstacle:
        return obstacle
    qk = shape.qk
    if extra_channels and shape.masked:
        qk += _count_segment_channels(shape.time)
    if extra_channels and shape.branched:
        qk += _BRANCH_CHANNELS
    width = _cudnn_width(qk, shape.v)
    widest = 256 if cuda_capability(device) == 9 else 128  # only Hopper has a backward pass for wider heads
    if width > widest:
        return f"takes heads of up to {widest} channels on the {device.device_kind}, and these have {width}"
    return None


def _cudnn_scratch_bytes(shape: Shape) -> int:
    # The deterministic backward pass writes out the gradients of the scores, in 16 bits.
    return 2 * shape.heads * shape.time if shape.deterministic else 0


def _cudnn_mask_scratch_bytes(shape: Shape) -> int:
    mask_bytes = 2 * shape.time if shape.masked else 0
    return _cudnn_scratch_bytes(shape) + mask_bytes


# jaxlm's own flash attention, for NVIDIA GPUs.

_MAX_TRITON_WIDTH = 256


@functools.partial(jax.jit, static_argnames=("scale", "window", "interpret"))  # so that it is traced only once
def triton(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: Segments,
    scale: float,
    window: Window = None,
    branch_ids: Branches = None,
    interpret: bool = False,
) -> Attended:
    """Runs a Triton kernel that skips the tiles between documents. With `interpret`, it is emulated on any device."""
    from jaxlm.kernels import triton_attention  # here, because Pallas is slow to import

    return triton_attention.attend(q, k, v, Mask(segment_ids, branch_ids, window), scale, interpret)


def _triton_obstacle(device: Device, shape: Shape) -> str | None:
    width = max(shape.qk, shape.v)
    if width > _MAX_TRITON_WIDTH:
        return f"takes heads of up to {_MAX_TRITON_WIDTH} channels, and these have {width}"
    return choice.needs_ampere_and_16_bits(device, shape.dtype)


# Splash attention, for TPUs.

_TPU_LANES = 128
_MAX_SPLASH_BLOCK = 512


def splash(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: Segments,
    scale: float,
    window: Window = None,
    branch_ids: Branches = None,
    interpret: bool = False,
) -> Attended:
    """Runs Pallas's flash attention for TPUs. With `interpret`, it is emulated on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library  # here, because it is slow to import

    time, heads = q.shape[1:3]
    padding = -time % _TPU_LANES  # it goes at the end, where no real token attends to it
    length = time + padding
    mask: library.Mask
    if window is None:
        mask = library.CausalMask((length, length))
    else:
        mask = library.LocalMask((length, length), window_size=(window - 1, 0), offset=0)
    block = math.gcd(length, _MAX_SPLASH_BLOCK)
    blocks = library.BlockSizes(
        block_q=block, block_kv=block, block_q_dkv=block, block_kv_dkv=block, use_fused_bwd_kernel=True
    )
    with jax.ensure_compile_time_eval():  # the library caches its tables of blocks, so they must not be tracers
        attend_row = library.make_splash_mha_single_device(
            library.MultiHeadMask([mask] * heads), block_sizes=blocks, interpret=interpret
        )

    def heads_first(x: Float[Array, "batch time heads width"]) -> Float[Array, "batch heads length width"]:
        return jnp.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, padding), (0, 0)))

    segments = None
    if segment_ids is not None:
        ids = jnp.pad(segment_ids, ((0, 0), (0, padding)), mode="edge")
        segments = library.SegmentIds(q=ids, kv=ids)
        # All rows share one table of tiles. With a table for each, Pallas would run the rows in a loop, with copies.
        needed = jnp.any(Mask(ids).find_tiles(length // block, block), axis=0)
        attend_row = _skip_other_tiles(attend_row, needed)
    q = q * scale
    if branch_ids is not None:
        q, k = _add_branch_channels(q, k, branch_ids)
    out = jax.vmap(attend_row)(heads_first(q), heads_first(k), heads_first(v), segments)
    return out[:, :, :time].swapaxes(1, 2)


def _skip_other_tiles(kernel: Any, needed: Bool[Array, "blocks blocks"]) -> Any:
    """Returns a splash kernel that computes only the needed tiles. By itself, it would mask those between documents.

    Each pass has a table in which a zero skips a tile. With a window, the forward pass's table has only the columns
    near the diagonal, and `data_next` says which block of keys each entry stands for.
    """
    forward = kernel.fwd_mask_info
    backward = kernel.dkv_mask_info
    needed_forward = jnp.take_along_axis(needed[None], forward.data_next.astype(jnp.int32), axis=2)
    narrowed = copy.copy(kernel)
    narrowed.fwd_mask_info = forward._replace(block_mask=forward.block_mask * needed_forward)
    narrowed.dkv_mask_info = backward._replace(block_mask=backward.block_mask * needed)
    return narrowed


def _splash_scratch_bytes(shape: Shape) -> int:
    # The backward pass writes a gradient of the queries for each block of keys, and then adds them up.
    key_blocks = ceil_div(shape.time, _MAX_SPLASH_BLOCK)
    return 2 * shape.heads * max(shape.qk, _TPU_LANES) * key_blocks


def _blockwise_scratch_bytes(shape: Shape) -> int:
    # The backward pass holds four arrays of one tile's size in fp32, and sums the gradients of q, k and v in fp32.
    blocks, size = choose_blocks(shape.time, None)
    return 16 * shape.heads * size // blocks + 4 * (shape.heads + 2 * shape.kv_heads) * max(shape.qk, shape.v)


def _score_bytes(shape: Shape) -> int:
    """Returns the size of one token's scores in fp32."""
    return 4 * shape.heads * shape.time


KERNELS = {
    "cudnn": Kernel(
        call=cudnn,
        platforms=("gpu",),
        obstacle=functools.partial(_cudnn_obstacle, extra_channels=True),
        fused=True,
        scratch_bytes=_cudnn_scratch_bytes,
        copies_inputs=False,
    ),
    "cudnn_mask": Kernel(
        call=cudnn_mask,
        platforms=("gpu",),
        obstacle=functools.partial(_cudnn_obstacle, extra_channels=False),
        fused=True,
        scratch_bytes=_cudnn_mask_scratch_bytes,
        copies_inputs=False,
    ),
    "triton": Kernel(call=triton, platforms=("gpu",), obstacle=_triton_obstacle, fused=True, copies_inputs=False),
    "splash": Kernel(
        call=splash,
        platforms=("tpu",),
        obstacle=lambda device, shape: choice.needs_tpu_and_bf16(device, shape.dtype),
        fused=True,
        scratch_bytes=_splash_scratch_bytes,
    ),
    "blockwise": Kernel(call=blockwise, scratch_bytes=_blockwise_scratch_bytes),
    "reference": Kernel(
        call=reference,
        platforms=(),
        kept_bytes=lambda shape: 2 * _score_bytes(shape),
        scratch_bytes=lambda shape: 3 * _score_bytes(shape),
    ),
}


def rank_kernels(shapes: Sequence[Shape]) -> dict[str, Kernel]:
    """Returns the kernels in the order in which `auto` tries them."""
    if any(shape.masked for shape in shapes):  # cuDNN would compute the scores between documents, only to mask them
        return {"triton": KERNELS["triton"]} | KERNELS
    return KERNELS


_SELF_CHECK_WINDOW = 8  # short, so that an off-by-one error changes the result visibly


def self_check(name: str, shape: Shape) -> str | None:
    """Tests a kernel on the default device. Returns what went wrong, or None if it passed.

    The kernel is compiled for rows of the real length, and then compared with the reference on short rows.
    """
    kernel = KERNELS[name].call
    options = DETERMINISTIC if shape.deterministic else None
    sizes = {"query": (shape.heads, shape.qk), "key": (shape.kv_heads, shape.qk), "value": (shape.kv_heads, shape.v)}

    def bind_other_arguments(
        function: Callable[..., Attended], window: Window
    ) -> Callable[[Queries, Keys, Values], Attended]:
        def attend(q: Queries, k: Keys, v: Values) -> Attended:
            document_lengths = jnp.array([[50], [90]])  # in the first row, and in the second
            segment_ids = jnp.arange(q.shape[1]) // document_lengths if shape.masked else None
            branch_ids = None
            if shape.branched:  # each document has a prompt of 20 tokens, and then branches of 10
                branch_ids = jnp.maximum(jnp.arange(q.shape[1]) % document_lengths // 10 - 1, 0)
            return function(q, k, v, segment_ids, shape.qk**-0.5, window, branch_ids)

        return attend

    real_rows = [jax.ShapeDtypeStruct((2, shape.time, *size), shape.dtype) for size in sizes.values()]
    windows = [None, shape.window] if shape.window else [None]
    for window in windows:
        problem = choice.compile_error(bind_other_arguments(kernel, window), real_rows, options)
        if problem:
            return problem

    short_time = 256 + shape.time % 128  # cuDNN's code path depends on this remainder
    random = np.random.default_rng(0)
    short_rows = {key: random.normal(size=(2, short_time, *size)).astype(shape.dtype) for key, size in sizes.items()}
    windows = [None, _SELF_CHECK_WINDOW] if shape.window else [None]
    for window in windows:
        actual = bind_other_arguments(kernel, window)
        expected = bind_other_arguments(reference, window)
        problem = choice.disagreement(actual, expected, short_rows, options)
        if problem:
            return problem
    return None

"""The output head and its cross-entropy, for each token or as one weighted sum."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxlm.kernels.matmul import einsum, scale_into_fp16

Hidden = Float[Array, "tokens embed"]
Head = Float[Array, "vocab embed"]
Targets = Int[Array, " tokens"]
PerToken = Float[Array, " tokens"]
Wanted = Bool[Array, " tokens"] | None
Bias = Float[Array, " vocab"] | None

_LARGEST_EXPONENT = 50  # e**88 is the largest fp32 number, and the sums over the vocabulary need some room
_ALIGNMENT = 8  # tensor cores want each side of a matrix to be a multiple of this


class _Gradients(NamedTuple):
    hidden: Hidden
    head: Head
    weights: PerToken
    """Each token's loss."""
    bias: Bias


def reference(hidden: Hidden, head: Head, targets: Targets, weights: PerToken, bias: Bias = None) -> Float[Array, ""]:
    """The textbook form, with all logits at once."""
    everything = jax.nn.log_softmax(einsum("te,ve->tv", hidden, head, jnp.float32) + (0 if bias is None else bias))
    return -(jnp.take_along_axis(everything, targets[:, None], axis=1)[:, 0] * weights).sum()


def cap_logits(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def log_probs(
    hidden: Hidden,
    head: Head,
    targets: Targets,
    chunk: int,
    bias: Bias = None,
    cap: float | None = None,
    wanted: Wanted = None,
) -> PerToken:
    """Each target's log-probability. The logits of `chunk` tokens exist at a time, and again in the backward pass.

    Given the `wanted` tokens, it works on those alone, and the results of the others mean nothing.
    """

    def of_chunk(x: Hidden, target: Targets) -> PerToken:
        logits = cap_logits(einsum("te,ve->tv", x, head, jnp.float32) + (0 if bias is None else bias), cap)
        return -jax.nn.logsumexp(logits - jnp.take_along_axis(logits, target[:, None], axis=1), axis=1)

    def if_wanted(x: Hidden, target: Targets, flags: Bool[Array, " tokens"]) -> PerToken:
        return jax.lax.cond(flags.any(), of_chunk, lambda *_: jnp.zeros(len(target)), x, target)

    def map_chunks(function: Callable[..., PerToken], *arrays: Array) -> PerToken:
        recomputed = jax.checkpoint(lambda chunks: function(*chunks), prevent_cse=False)
        return join(jax.lax.map(recomputed, [split(x, chunk) for x in arrays]), len(targets))

    if wanted is None:
        return map_chunks(of_chunk, hidden, targets)
    order = jnp.argsort(~wanted)
    return map_chunks(if_wanted, hidden[order], targets[order], wanted[order])[jnp.argsort(order)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def chunked(
    hidden: Hidden, head: Head, targets: Targets, weights: PerToken, chunk: int, bias: Bias = None
) -> Float[Array, ""]:
    """The reference's sum, with the logits of at most `chunk` tokens alive at a time.

    Under differentiation it is three matmuls and no other pass over the logits. A softmax subtracts the largest
    logit, which takes a pass to find. This subtracts the target's, which is known beforehand, and starts again in
    the rare case that an exponent then comes near overflow. fp16 lacks the range for that, and takes a plain softmax.
    """
    return -(log_probs(hidden, head, targets, chunk, bias) * weights).sum()


def _forward(
    hidden: Hidden, head: Head, targets: Targets, weights: PerToken, chunk: int, bias: Bias
) -> tuple[Array, tuple]:
    differentiate = _differentiate_softmax if hidden.dtype == jnp.float16 else _differentiate_odds
    gradients = differentiate(hidden, head, bias, targets, weights, chunk)
    return (gradients.weights * weights).sum(), (gradients, _Gradients(hidden, head, weights, bias))


def _backward(chunk: int, saved: tuple, d_loss: Array) -> tuple[Array | None, ...]:
    gradients, inputs = saved
    scaled = jax.tree.map(lambda gradient, like: (d_loss * gradient).astype(like.dtype), gradients, inputs)
    return scaled.hidden, scaled.head, None, scaled.weights, scaled.bias


chunked.defvjp(_forward, _backward)


def _differentiate_softmax(
    hidden: Hidden, head: Head, bias: Bias, targets: Targets, weights: PerToken, chunk: int
) -> _Gradients:
    """The loss scale is not known yet. So the logits' gradients have a factor of their own, and results are fp32."""
    factor, narrow_head = scale_into_fp16(abs(weights).max()), head.astype(hidden.dtype)

    def add_chunk(sums: tuple[Head, Bias], tokens: tuple[Array, ...]) -> tuple[tuple[Head, Bias], tuple[Array, ...]]:
        (d_head, d_bias), (x, target, weight) = sums, tokens
        logits = einsum("te,ve->tv", x, narrow_head, jnp.float32) + (0 if bias is None else bias)
        log_probs = jax.nn.log_softmax(logits)
        is_target = jnp.arange(len(head)) == target[:, None]
        d_logits = ((jnp.exp(log_probs) - is_target) * (factor * weight[:, None])).astype(x.dtype)
        d_x = einsum("tv,ve->te", d_logits, narrow_head, jnp.float32) / factor
        d_head += einsum("tv,te->ve", d_logits, x, jnp.float32)
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=jnp.float32)
        return (d_head, d_bias), (d_x, -jnp.where(is_target, log_probs, 0).sum(1))

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (head, bias))
    sums, by_chunk = jax.lax.scan(add_chunk, zeros, tuple(split(x, chunk) for x in (hidden, targets, weights)))
    d_head, d_bias = jax.tree.map(lambda total: total / factor, sums)
    d_hidden, losses = (join(x, len(targets)) for x in by_chunk)
    return _Gradients(d_hidden, d_head, losses, d_bias)


def _differentiate_odds(
    hidden: Hidden, head: Head, bias: Bias, targets: Targets, weights: PerToken, chunk: int
) -> _Gradients:
    differentiate = functools.partial(_differentiate_shifted, hidden, head, bias, targets, weights, chunk)
    target_logits = _target_logits(hidden, head, bias, targets)
    first_try, in_range = differentiate(shifts=target_logits)
    return jax.lax.cond(
        in_range,
        lambda: first_try,
        lambda: differentiate(shifts=target_logits - log_probs(hidden, head, targets, chunk, bias))[0],
    )


def _differentiate_shifted(
    hidden: Hidden, head: Head, bias: Bias, targets: Targets, weights: PerToken, chunk: int, shifts: PerToken
) -> tuple[_Gradients, Bool[Array, ""]]:
    """The gradients, from the odds `exp(logit - shift)`, and whether those of every token that counts were in range."""
    dtype, width = hidden.dtype, head.shape[1]
    # Columns of ones make the first matmul subtract the shifts, and the second sum the odds. What is left to do
    # between the two has no other input, so a GPU does it in the first one's epilogue.
    with_ones = jnp.concatenate([head.astype(dtype), jnp.ones((len(head), _ALIGNMENT), dtype)], axis=1)

    def add_chunk(sums: tuple[Head, Bias], tokens: tuple[Array, ...]) -> tuple[tuple[Head, Bias], tuple[Array, ...]]:
        (d_head, d_bias), (x, target, weight, shift) = sums, tokens
        exponents = _logits(jnp.concatenate([x, _as_columns(-shift, dtype)], axis=1), with_ones, bias)
        odds = jnp.exp(jnp.minimum(exponents, _LARGEST_EXPONENT)).astype(dtype)
        mixed = einsum("ve,vt->et", with_ones, odds, jnp.float32).T
        total = mixed[:, width]
        scale = weight / total
        d_x = scale[:, None] * mixed[:, :width] - weight[:, None] * _round(head[target], dtype)
        # The target's term is taken from the same rounded factors, or a confident token's gradient would be noise.
        scaled_x = _round(scale[:, None] * x, dtype)
        d_head += einsum("vt,te->ve", odds, scaled_x, jnp.float32)
        d_head = d_head.at[target].add(-total[:, None] * scaled_x)
        if d_bias is not None:
            d_bias = (d_bias + (odds * scale).sum(1)).at[target].add(-weight)
        return (d_head, d_bias), (d_x.astype(dtype), total)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (head, bias))
    chunks = tuple(split(x, chunk) for x in (hidden, targets, weights, shifts))
    (d_head, d_bias), by_chunk = jax.lax.scan(add_chunk, zeros, chunks)
    d_hidden, totals = (join(x, len(targets)) for x in by_chunk)
    losses = jnp.log(totals) + (shifts - _target_logits(hidden, head, bias, targets))
    in_range = ((totals < math.exp(_LARGEST_EXPONENT - 1)) | (weights == 0)).all()
    return _Gradients(d_hidden, d_head.astype(head.dtype), losses, d_bias), in_range


def _round(x: Array, dtype: DTypeLike) -> Array:
    """To the values of `dtype`, in fp32. XLA may drop a cast there and back."""
    return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)


def _as_columns(values: PerToken, dtype: DTypeLike) -> Float[Array, "tokens columns"]:
    """Numbers of this dtype that add up to each fp32 value exactly: three of 8 bits hold its 24."""
    columns = []
    for _ in range(3):
        columns.append(_round(values, jnp.bfloat16))
        values -= columns[-1]
    return jnp.pad(jnp.stack(columns, axis=1), ((0, 0), (0, _ALIGNMENT - len(columns)))).astype(dtype)


def _logits(x: Hidden, matrix: Head, bias: Bias) -> Float[Array, "vocab tokens"]:
    """With the vocabulary first, no later matmul has to transpose them."""
    logits = einsum("ve,te->vt", matrix, x, jnp.float32)
    return logits if bias is None else logits + bias[:, None]


def _target_logits(hidden: Hidden, head: Head, bias: Bias, targets: Targets) -> PerToken:
    logits = (hidden * _round(head[targets], hidden.dtype)).sum(1)
    return logits if bias is None else logits + bias[targets]


def split(x: Array, chunk: int) -> Array:
    """Equal chunks of at most `chunk` tokens, the last of them padded with zeros."""
    count = -(-len(x) // chunk)
    padded = jnp.pad(x, [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(count, -1, *x.shape[1:])


def join(chunks: Array, tokens: int) -> Array:
    return chunks.reshape(-1, *chunks.shape[2:])[:tokens]

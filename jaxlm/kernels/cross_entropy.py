"""Cross-entropy fused with the output head, so that the [tokens, vocab] logits never exist all at once.

`log_probs` gives a value for each token. `chunked` gives only the weighted sum, and its gradient is cheaper.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxlm.kernels.matmul import ceil_div, einsum, scale_into_fp16

States = Float[Array, "tokens embed"]
HeadWeight = Float[Array, "vocab embed"]
Bias = Float[Array, " vocab"] | None
Targets = Int[Array, " tokens"]
PerToken = Float[Array, " tokens"]
TokenMask = Bool[Array, " tokens"] | None
Carry = TypeVar("Carry")

_LARGEST_EXPONENT = 50  # the largest fp32 number is e**88, and the sums over the vocabulary need some headroom
_ALIGNMENT = 8  # tensor cores need each side of a matrix to be a multiple of this


def reference(
    hidden: States, head: HeadWeight, targets: Targets, weights: PerToken, bias: Bias = None
) -> Float[Array, ""]:
    """Computes the weighted sum of the tokens' losses in the textbook way, with all logits at once."""
    all_log_probs = jax.nn.log_softmax(_logits(hidden, head, bias))
    return -(jnp.take_along_axis(all_log_probs, targets[:, None], axis=1)[:, 0] * weights).sum()


def cap_logits(logits: Array, cap: float | None) -> Array:
    """Applies Gemma's logit soft-capping, if there is a cap."""
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def log_probs(
    hidden: States,
    head: HeadWeight,
    targets: Targets,
    chunk: int,
    bias: Bias = None,
    cap: float | None = None,
    wanted: TokenMask = None,
) -> PerToken:
    """Returns each target's log-probability.

    The logits are computed for `chunk` tokens at a time, and are recomputed in the backward pass. If `wanted` is
    given, the other tokens are skipped, and their results are 0.
    """
    if wanted is not None:
        return _wanted_log_probs(hidden, head, bias, targets, wanted, chunk, cap)
    score_chunk = jax.checkpoint(lambda tokens: _score(tokens[0], head, bias, tokens[1], cap), prevent_cse=False)
    results = jax.lax.map(score_chunk, [split_chunks(x, chunk) for x in (hidden, targets)])
    return join_chunks(results, len(targets))


def _score(hidden: States, head: HeadWeight, bias: Bias, targets: Targets, cap: float | None) -> PerToken:
    logits = cap_logits(_logits(hidden, head, bias), cap)
    return -jax.nn.logsumexp(logits - jnp.take_along_axis(logits, targets[:, None], axis=1), axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5, 6))
def _wanted_log_probs(
    hidden: States, head: HeadWeight, bias: Bias, targets: Targets, wanted: TokenMask, chunk: int, cap: float | None
) -> PerToken:
    """JAX cannot differentiate a loop whose length is known only at run time, so the gradient is written out."""
    cast_head = head.astype(hidden.dtype)

    def score_chunk(_: None, tokens: tuple[Array, ...]) -> tuple[None, PerToken]:
        x, target = tokens
        return None, _score(x, cast_head, bias, target, cap)

    _, results = scan_chunks(score_chunk, None, (hidden, targets), chunk, wanted)
    return results


def _wanted_forward(
    hidden: States, head: HeadWeight, bias: Bias, targets: Targets, wanted: TokenMask, chunk: int, cap: float | None
) -> tuple[PerToken, tuple]:
    results = _wanted_log_probs(hidden, head, bias, targets, wanted, chunk, cap)
    return results, (hidden, head, bias, targets, wanted, results)


def _wanted_backward(chunk: int, cap: float | None, saved: tuple, d_results: PerToken) -> tuple[Array | None, ...]:
    hidden, head, bias, targets, wanted, results = saved
    tokens = _Tokens(hidden, targets, jnp.where(wanted, -d_results, 0), wanted)
    if cap is not None or hidden.dtype == jnp.float16:
        gradients = _gradients_by_softmax(tokens, head, bias, chunk, cap)
    else:
        logsumexp = _target_logits(hidden, head, bias, targets) - results
        gradients, _ = _gradients_with_shifts(tokens, head, bias, chunk, shifts=logsumexp)
    cast = jax.tree.map(
        lambda gradient, x: gradient.astype(x.dtype),
        (gradients.hidden, gradients.head, gradients.bias),
        (hidden, head, bias),
    )
    return *cast, None, None


_wanted_log_probs.defvjp(_wanted_forward, _wanted_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def chunked(
    hidden: States,
    head: HeadWeight,
    targets: Targets,
    weights: PerToken,
    chunk: int,
    bias: Bias = None,
    wanted: TokenMask = None,
) -> Float[Array, ""]:
    """Computes the same sum as `reference`, with the logits of at most `chunk` tokens in memory at a time.

    When it is differentiated, the forward pass computes each chunk's gradients while its logits exist. That takes
    three matmuls, and no other pass over the logits. If `wanted` is given, all other tokens must have the weight 0.
    """
    return -(log_probs(hidden, head, targets, chunk, bias, wanted=wanted) * weights).sum()


def scan_chunks(
    function: Callable[[Carry, PyTree], tuple[Carry, PyTree]],
    carry: Carry,
    arrays: PyTree,
    chunk: int,
    wanted: TokenMask,
) -> tuple[Carry, PyTree]:
    """Like `lax.scan`, over chunks of tokens. `arrays` and the results have one entry for each token.

    If `wanted` is given, those tokens go first and the loop ends after them. The others get results of 0. A chunk is
    filled up with zeros or with unwanted tokens, which must add nothing to the carry.
    """
    token_count = len(jax.tree.leaves(arrays)[0])
    if wanted is None:
        carry, results = jax.lax.scan(function, carry, jax.tree.map(lambda x: split_chunks(x, chunk), arrays))
        return carry, jax.tree.map(lambda x: join_chunks(x, token_count), results)

    order = jnp.argsort(~wanted)
    chunks = jax.tree.map(lambda x: split_chunks(jnp.asarray(x)[order], chunk), arrays)
    chunk_count, chunk_size = jax.tree.leaves(chunks)[0].shape[:2]

    def run_chunk(index: Array, state: tuple[Carry, PyTree]) -> tuple[Carry, PyTree]:
        carry, results = state
        carry, new = function(carry, jax.tree.map(lambda x: x[index], chunks))
        return carry, jax.tree.map(lambda result, x: result.at[index].set(x), results, new)

    _, shapes = jax.eval_shape(function, carry, jax.tree.map(lambda x: x[0], chunks))
    zeros = jax.tree.map(lambda like: jnp.zeros((chunk_count, *like.shape), like.dtype), shapes)
    carry, results = jax.lax.fori_loop(0, ceil_div(wanted.sum(), chunk_size), run_chunk, (carry, zeros))

    place_in_order = jnp.where(wanted, wanted.cumsum() - 1, token_count)  # out of range, for the unwanted tokens
    return carry, jax.tree.map(
        lambda x: join_chunks(x, token_count).at[place_in_order].get(mode="fill", fill_value=0), results
    )


def split_chunks(x: Float[Array, "tokens *rest"], chunk: int) -> Float[Array, "chunks size *rest"]:
    """Splits the first axis into equal chunks of at most `chunk` tokens. The last chunk is padded with zeros."""
    count = ceil_div(len(x), chunk)
    padding = [(0, -len(x) % count)] + [(0, 0)] * (x.ndim - 1)
    return jnp.pad(x, padding).reshape(count, -1, *x.shape[1:])


def join_chunks(chunks: Float[Array, "chunks size *rest"], tokens: int) -> Float[Array, "tokens *rest"]:
    """Undoes `split_chunks`."""
    return chunks.reshape(-1, *chunks.shape[2:])[:tokens]


class _Tokens(NamedTuple):
    hidden: States
    targets: Targets
    weights: PerToken
    wanted: TokenMask


class _Gradients(NamedTuple):
    """The gradients of the summed loss with respect to the arguments of `chunked`."""

    hidden: States
    head: HeadWeight
    weights: PerToken
    """The gradient with respect to a token's weight is that token's loss."""
    bias: Bias


def _forward(
    hidden: States, head: HeadWeight, targets: Targets, weights: PerToken, chunk: int, bias: Bias, wanted: TokenMask
) -> tuple[Array, tuple]:
    tokens = _Tokens(hidden, targets, weights, wanted)
    if hidden.dtype == jnp.float16:
        gradients = _gradients_by_softmax(tokens, head, bias, chunk)
    else:
        gradients = _gradients_by_odds(tokens, head, bias, chunk)
    losses = gradients.weights
    inputs = _Gradients(hidden, head, weights, bias)  # the backward pass needs only their dtypes
    return (losses * weights).sum(), (gradients, inputs)


def _backward(chunk: int, saved: tuple, d_loss: Array) -> tuple[Array | None, ...]:
    gradients, inputs = saved
    scaled = jax.tree.map(lambda gradient, x: (d_loss * gradient).astype(x.dtype), gradients, inputs)
    return scaled.hidden, scaled.head, None, scaled.weights, scaled.bias, None


chunked.defvjp(_forward, _backward)

_HeadSums = tuple[HeadWeight, Bias]
"""The gradients of the head's weight and bias, summed over the chunks so far."""


def _gradients_by_softmax(
    tokens: _Tokens, head: HeadWeight, bias: Bias, chunk: int, cap: float | None = None
) -> _Gradients:
    """Computes the gradients with an ordinary softmax. This is for capped logits, and for fp16.

    fp16 lacks the range for the odds, and the run's loss scale may arrive only later. So the logits' gradients are kept
    from underflowing by a scale of their own, and the results are fp32.
    """
    hidden, targets, weights, wanted = tokens
    scale = scale_into_fp16(abs(weights).max())
    cast_head = head.astype(hidden.dtype)

    def add_chunk(sums: _HeadSums, arrays: tuple[Array, ...]) -> tuple[_HeadSums, tuple[States, PerToken]]:
        d_head, d_bias = sums
        x, target, weight = arrays
        logits = cap_logits(_logits(x, cast_head, bias), cap)
        all_log_probs = jax.nn.log_softmax(logits)  # [tokens, vocab]
        is_target = jnp.arange(len(head)) == target[:, None]
        d_logits = (jnp.exp(all_log_probs) - is_target) * (scale * weight[:, None])
        if cap is not None:
            d_logits *= 1 - jnp.square(logits / cap)  # the derivative of tanh
        d_logits = d_logits.astype(x.dtype)
        d_x = einsum("tv,ve->te", d_logits, cast_head, jnp.float32) / scale
        d_head += einsum("tv,te->ve", d_logits, x, jnp.float32)
        if d_bias is not None:
            d_bias += d_logits.sum(0, dtype=jnp.float32)
        loss = -jnp.where(is_target, all_log_probs, 0).sum(1)
        return (d_head, d_bias), (d_x, loss)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (head, bias))
    (d_head, d_bias), (d_hidden, losses) = scan_chunks(add_chunk, zeros, (hidden, targets, weights), chunk, wanted)
    d_head, d_bias = jax.tree.map(lambda total: total / scale, (d_head, d_bias))
    return _Gradients(d_hidden, d_head, losses, d_bias)


def _gradients_by_odds(tokens: _Tokens, head: HeadWeight, bias: Bias, chunk: int) -> _Gradients:
    """Computes the gradients from `exp(logit - target's logit)`, the odds of each word against the target.

    An ordinary softmax subtracts the largest logit, which takes a pass over the logits to find. The target's logit
    is known beforehand. In the rare case that the odds come close to overflowing, everything is computed again with
    the logsumexp subtracted instead.
    """
    hidden, targets, _, wanted = tokens
    compute = functools.partial(_gradients_with_shifts, tokens, head, bias, chunk)
    target_logits = _target_logits(hidden, head, bias, targets)
    gradients, in_range = compute(shifts=target_logits)

    def compute_again() -> _Gradients:
        logsumexp = target_logits - log_probs(hidden, head, targets, chunk, bias, wanted=wanted)
        return compute(shifts=logsumexp)[0]

    return jax.lax.cond(in_range, lambda: gradients, compute_again)


def _gradients_with_shifts(
    tokens: _Tokens, head: HeadWeight, bias: Bias, chunk: int, shifts: PerToken
) -> tuple[_Gradients, Bool[Array, ""]]:
    """Computes the gradients from the odds `exp(logit - shift)`.

    Also returns whether the odds were safely within range for every token whose weight is not zero.
    """
    hidden, targets, weights, wanted = tokens
    dtype = hidden.dtype
    vocab, width = head.shape
    # With columns of ones appended to the head, the first matmul also subtracts the shifts, and the second also sums
    # the odds. The step between the two then has no other input, so a GPU fuses it into the first one's epilogue.
    head_with_ones = jnp.concatenate([head.astype(dtype), jnp.ones((vocab, _ALIGNMENT), dtype)], axis=1)

    def add_chunk(sums: _HeadSums, arrays: tuple[Array, ...]) -> tuple[_HeadSums, tuple[States, PerToken]]:
        d_head, d_bias = sums
        x, target, weight, shift = arrays
        x_with_shift = jnp.concatenate([x, _as_exact_columns(-shift, dtype)], axis=1)  # [tokens, embed + 8]
        # With the vocabulary as their first axis, no later matmul has to transpose the odds.
        exponents = einsum("ve,te->vt", head_with_ones, x_with_shift, jnp.float32)
        if bias is not None:
            exponents += bias[:, None]
        odds = jnp.exp(jnp.minimum(exponents, _LARGEST_EXPONENT)).astype(dtype)  # [vocab, tokens]

        weighted_rows = einsum("ve,vt->et", head_with_ones, odds, jnp.float32).T  # [tokens, embed + 8]
        total_odds = weighted_rows[:, width]
        scale = weight / total_odds
        d_x = scale[:, None] * weighted_rows[:, :width] - weight[:, None] * _round_to(head[target], dtype)

        # For a confident token, the two terms of `d_head` nearly cancel. They use the same rounded factors, or else
        # their difference would be rounding noise.
        scaled_x = _round_to(scale[:, None] * x, dtype)
        d_head += einsum("vt,te->ve", odds, scaled_x, jnp.float32)
        d_head = d_head.at[target].add(-total_odds[:, None] * scaled_x)
        if d_bias is not None:
            d_bias += (odds * scale).sum(1)
            d_bias = d_bias.at[target].add(-weight)
        return (d_head, d_bias), (d_x.astype(dtype), total_odds)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), (head, bias))
    (d_head, d_bias), (d_hidden, totals) = scan_chunks(
        add_chunk, zeros, (hidden, targets, weights, shifts), chunk, wanted
    )
    if wanted is not None:
        totals = jnp.where(wanted, totals, 1)
    losses = jnp.log(totals) + (shifts - _target_logits(hidden, head, bias, targets))
    in_range = ((totals < math.exp(_LARGEST_EXPONENT - 1)) | (weights == 0)).all()
    return _Gradients(d_hidden, d_head.astype(head.dtype), losses, d_bias), in_range


def _logits(hidden: States, head: HeadWeight, bias: Bias) -> Float[Array, "tokens vocab"]:
    return einsum("te,ve->tv", hidden, head, jnp.float32) + (0 if bias is None else bias)


def _target_logits(hidden: States, head: HeadWeight, bias: Bias, targets: Targets) -> PerToken:
    logits = (hidden * _round_to(head[targets], hidden.dtype)).sum(1)
    return logits if bias is None else logits + bias[targets]


def _round_to(x: Array, dtype: DTypeLike) -> Array:
    """Rounds `x` to the precision of `dtype`, and returns it as fp32. XLA may remove a cast there and back."""
    return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=jnp.finfo(dtype).nmant)


def _as_exact_columns(values: PerToken, dtype: DTypeLike) -> Float[Array, "tokens alignment"]:
    """Splits each fp32 value into numbers of `dtype` that add up to it exactly.

    Three bf16 numbers, with 8 significant bits each, hold fp32's 24. The remaining columns are zero.
    """
    columns = []
    for _ in range(3):
        columns.append(_round_to(values, jnp.bfloat16))
        values -= columns[-1]
    return jnp.pad(jnp.stack(columns, axis=1), ((0, 0), (0, _ALIGNMENT - len(columns)))).astype(dtype)

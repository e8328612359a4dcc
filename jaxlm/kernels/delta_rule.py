"""The gated delta rule (arXiv 2412.06464), which is Qwen3.5's linear attention.

Each head has a state S, a matrix that maps keys to values. A token with the log decay g and the writing strength beta
does this:

    S = exp(g) S                the state fades
    u = beta (v - S^T k)        the correction that moves the state's value for k towards v
    S = S + k u^T
    output = S^T q

`step` is that recurrence. It serves in decoding, and as the reference for `chunked`, which computes the same with
matmuls over 64 tokens at a time (arXiv 2406.06484). `chunked` keeps one state for each chunk, so its memory is linear
in the length.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxlm.kernels.matmul import ceil_div, einsum

CHUNK = 64

State = Float[Array, "batch heads key value"]


class Tokens(NamedTuple):
    """The inputs of the recurrence. `step` takes them without the time axis."""

    q: Float[Array, "batch time heads key"]
    k: Float[Array, "batch time heads key"]
    v: Float[Array, "batch time heads value"]
    log_decay: Float[Array, "batch time heads"]
    beta: Float[Array, "batch time heads"]


def step(state: State, token: Tokens) -> tuple[State, Float[Array, "batch heads value"]]:
    """Advances by one token, in fp32."""
    q, k, v, log_decay, beta = (x.astype(jnp.float32) for x in token)
    state *= jnp.exp(log_decay)[..., None, None]
    correction = beta[..., None] * (v - einsum("bhk,bhkv->bhv", k, state))
    state += k[..., None] * correction[..., None, :]
    return state, einsum("bhk,bhkv->bhv", q, state).astype(token.v.dtype)


def chunked(
    tokens: Tokens, starts: Bool[Array, "batch time"] | None, padding: Bool[Array, "batch time"] | None
) -> tuple[Float[Array, "batch time heads value"], State]:
    """Returns the outputs for whole rows, and the last state. The state is zero before each token in `starts`.

    The matmuls take their operands in the dtype of `tokens.v`. The state, the decays and the solve are in fp32.
    """
    batch, time, heads, key_size = tokens.k.shape
    count = ceil_div(time, CHUNK)
    if starts is None:
        starts = jnp.zeros((batch, time), bool)
    if padding is not None:  # a token that neither fades the state nor writes to it changes nothing
        is_token = ~padding[..., None]
        tokens = tokens._replace(log_decay=tokens.log_decay * is_token, beta=tokens.beta * is_token)

    def to_chunks(x: Float[Array, "batch time heads *width"]) -> Float[Array, "chunks batch heads chunk *width"]:
        x = jnp.pad(x, [(0, 0), (0, count * CHUNK - time)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, count, CHUNK, *x.shape[2:]), (1, 2), (0, 3))

    chunks = jax.tree.map(to_chunks, (tokens, starts[..., None]))
    zero = jnp.zeros((batch, heads, key_size, tokens.v.shape[-1]), jnp.float32)
    state, out = jax.lax.scan(jax.checkpoint(_advance_chunk, prevent_cse=False), zero, chunks)
    out = jnp.moveaxis(out, (0, 3), (1, 2)).reshape(batch, count * CHUNK, heads, -1)
    return out[:, :time], state


def _advance_chunk(
    state: State, chunk: tuple[Tokens, Bool[Array, "batch 1 chunk"]]
) -> tuple[State, Float[Array, "batch heads chunk value"]]:
    """Advances by a chunk, whose arrays are [batch, heads, chunk, ...].

    A token's correction depends linearly on those of the earlier tokens in the chunk. So all the corrections together
    solve one triangular system.
    """
    (q, k, v, log_decay, beta), starts = chunk
    dtype = v.dtype
    between, since_state = _decays(log_decay, starts)
    queries_and_keys = jnp.concatenate([q, k], axis=2)
    scores = einsum("bhik,bhjk->bhij", queries_and_keys, k, jnp.float32)
    query_scores, key_scores = (half * between for half in jnp.split(scores, 2, axis=2))
    readings = einsum("bhik,bhkv->bhiv", queries_and_keys, state, jnp.float32)
    query_readings, key_readings = (half * since_state[..., None] for half in jnp.split(readings, 2, axis=2))

    inverse = _invert_unit_lower(beta[..., None] * key_scores)
    errors = beta[..., None] * (v - key_readings)
    corrections = einsum("bhij,bhjv->bhiv", inverse.astype(dtype), errors.astype(dtype))
    out = query_readings + einsum("bhij,bhjv->bhiv", query_scores.astype(dtype), corrections, jnp.float32)

    faded_keys = (k * between[:, :, -1, :, None]).astype(dtype)
    written = einsum("bhjk,bhjv->bhkv", faded_keys, corrections, jnp.float32)
    return state * since_state[:, :, -1, None, None] + written, out.astype(dtype)


def _decays(
    log_decay: Float[Array, "batch heads chunk"], starts: Bool[Array, "batch 1 chunk"]
) -> tuple[Float[Array, "batch heads chunk chunk"], Float[Array, "batch heads chunk"]]:
    """Returns how much is left at token i of what token j wrote, and of the state before the chunk.

    Nothing is left across a document's start. Each exponent is summed by itself, because the difference of two running
    sums would carry the rounding error of every earlier token, including those of other documents.
    """
    causal = jnp.tri(CHUNK, dtype=bool)
    documents = starts.cumsum(axis=-1)  # 0 for the tokens that continue the last chunk's document
    is_visible = causal & (documents[..., :, None] == documents[..., None, :])
    up_to_token = jnp.where(causal, log_decay[..., None, :], 0)  # [batch, heads, i, m], which is g[m] if m <= i
    exponents = einsum("bhim,mj->bhij", up_to_token, jnp.tri(CHUNK, k=-1))  # the sum of g[m] over j < m <= i
    between = jnp.where(is_visible, jnp.exp(exponents), 0)
    since_state = jnp.where(documents == 0, jnp.exp(up_to_token.sum(-1)), 0)
    return between, since_state


@jax.custom_vjp
def _invert_unit_lower(matrix: Float[Array, "batch heads chunk chunk"]) -> Float[Array, "batch heads chunk chunk"]:
    """Inverts the identity plus the part of `matrix` below its diagonal. The gradient needs no second solve."""
    identity = jnp.broadcast_to(jnp.eye(CHUNK), matrix.shape)
    return jax.lax.linalg.triangular_solve(matrix, identity, left_side=True, lower=True, unit_diagonal=True)


def _invert_forward(matrix: Array) -> tuple[Array, Array]:
    inverse = _invert_unit_lower(matrix)
    return inverse, inverse


def _invert_backward(inverse: Array, d_inverse: Array) -> tuple[Array]:
    d_matrix = -einsum("bhji,bhjk->bhik", inverse, einsum("bhjl,bhkl->bhjk", d_inverse, inverse))
    return (jnp.tril(d_matrix, k=-1),)


_invert_unit_lower.defvjp(_invert_forward, _invert_backward)

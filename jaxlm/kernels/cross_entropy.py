"""The output head and its cross-entropy, as one weighted sum over tokens."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxlm.kernels.contract import contract

Hidden = Float[Array, "tokens embed"]
Head = Float[Array, "vocab embed"]
Targets = Int[Array, " tokens"]
Weights = Float[Array, " tokens"]
Bias = Float[Array, " vocab"] | None


def reference(hidden: Hidden, head: Head, targets: Targets, weights: Weights, bias: Bias = None) -> Float[Array, ""]:
    """The textbook form, with all logits at once."""
    log_probs = jax.nn.log_softmax(contract("te,ve->tv", hidden, head, jnp.float32) + (0 if bias is None else bias))
    return -(jnp.take_along_axis(log_probs, targets[:, None], axis=1)[:, 0] * weights).sum()


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def chunked(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, chunk: int, bias: Bias = None
) -> Float[Array, ""]:
    """The same sum, with the logits of at most `chunk` tokens alive at a time.

    Both gradients are finished while a chunk's logits exist, so nothing is computed twice: three matmuls, not four.
    """
    return _forward(hidden, head, targets, weights, chunk, bias)[0]  # XLA drops the unused gradients


def _forward(
    hidden: Hidden, head: Head, targets: Targets, weights: Weights, chunk: int, bias: Bias
) -> tuple[Array, tuple]:
    tokens = len(targets)
    count = -(-tokens // chunk)
    matrix = head.astype(hidden.dtype)

    def split(x: Array) -> Array:
        padded = jnp.pad(x, [(0, -tokens % count)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(count, -1, *x.shape[1:])

    def one_chunk(d_head: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, tuple]:
        x, target, weight = rows
        logits = contract("te,ve->tv", x, matrix, jnp.float32)
        logits = logits if bias is None else logits + bias
        peak = logits.max(axis=1, keepdims=True)
        odds = jnp.exp(logits - peak)
        total = odds.sum(axis=1, keepdims=True)
        loss = ((peak + jnp.log(total) - jnp.take_along_axis(logits, target[:, None], axis=1))[:, 0] * weight).sum()
        error = odds * (1 / total) - jax.nn.one_hot(target, len(head))
        d_logits = (error * weight[:, None]).astype(x.dtype)
        d_head += contract("tv,te->ve", d_logits, x, jnp.float32)
        return d_head, (
            loss,
            contract("tv,ve->te", d_logits, matrix),
            None if bias is None else (error * weight[:, None]).sum(0),
        )

    chunks = (split(hidden), split(targets), split(weights))
    d_head, outputs = jax.lax.scan(one_chunk, jnp.zeros(head.shape, jnp.float32), chunks)
    losses, d_hidden, d_bias = outputs
    d_bias = None if bias is None else d_bias.sum(0)
    return losses.sum(), (d_hidden.reshape(-1, hidden.shape[1])[:tokens], d_head.astype(head.dtype), d_bias)


def _backward(chunk: int, gradients: tuple, d_loss: Array) -> tuple[Array | None, ...]:
    d_hidden, d_head, d_bias = jax.tree.map(lambda gradient: (d_loss * gradient).astype(gradient.dtype), gradients)
    return d_hidden, d_head, None, None, d_bias


chunked.defvjp(_forward, _backward)

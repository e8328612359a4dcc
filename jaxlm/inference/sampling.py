"""From logits to the next token."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

_SHORTLIST = 1024  # spares top-p a sort of the whole vocabulary for each token


@functools.partial(jax.jit, static_argnames=("temperature", "top_k", "top_p", "min_p"))
def sample(
    logits: Float[Array, "batch vocab"],
    seeds: UInt32[Array, "batch 2"],
    index: int,
    *,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float = 0,
) -> Int[Array, " batch"]:
    """Draws token number `index` of each row, by that row's own seed. The filters act in transformers' order."""
    if temperature == 0:
        return logits.argmax(-1)

    vocab = logits.shape[1]

    def draw(among: int | None, total: Array | None = None) -> Array:
        """From the likeliest `among` tokens. `total` is each row's sum of odds, if it is over more than those."""
        rows, ids = (logits, None) if among is None else jax.lax.top_k(logits, among)
        rows = (rows - rows.max(1, keepdims=True)) / temperature
        if top_p < 1:
            probabilities = jax.nn.softmax(rows) if total is None else jnp.exp(rows) / total
            rows = jnp.where(probabilities.cumsum(1) - probabilities < top_p, rows, -jnp.inf)
        if min_p:
            rows = jnp.where(rows >= math.log(min_p), rows, -jnp.inf)
        keys = jax.vmap(jax.random.fold_in, (0, None))(jax.random.wrap_key_data(seeds, impl="threefry2x32"), index)
        chosen = jax.vmap(jax.random.categorical)(keys, rows)
        return chosen if ids is None else ids[jnp.arange(len(ids)), chosen]

    if top_k or top_p == 1:
        return draw(min(top_k, vocab) or None)
    # A token's noise depends on its rank alone, so where the shortlist holds the nucleus, it gives the same draw.
    shortlist = min(_SHORTLIST, vocab)
    odds = jnp.exp((logits - logits.max(1, keepdims=True)) / temperature)
    total = odds.sum(1, keepdims=True)
    enough = (jax.lax.top_k(odds, shortlist)[0].sum(1) >= top_p * total[:, 0]).all()
    return jax.lax.cond(enough, lambda: draw(shortlist, total), lambda: draw(vocab, total))


@jax.jit
def penalize(logits: Float[Array, "batch vocab"], seen: Bool[Array, "batch vocab"], penalty: float) -> Array:
    """The repetition penalty of CTRL (Keskar et al.), in transformers' form."""
    return jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

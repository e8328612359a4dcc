"""From logits to the next token."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


@functools.partial(jax.jit, static_argnames=("temperature", "top_k", "top_p"))
def sample(
    logits: Float[Array, "batch vocab"],
    seeds: UInt32[Array, "batch 2"],
    index: int,
    *,
    temperature: float,
    top_k: int,
    top_p: float,
) -> Int[Array, " batch"]:
    """Draws token number `index` of each row, by that row's own seed. The filters act in transformers' order."""
    if temperature == 0:
        return logits.argmax(-1)

    def draw(row: Array, seed: Array) -> Array:
        ids = jnp.arange(len(row))
        if top_k or top_p < 1:
            row, ids = jax.lax.top_k(row, min(top_k or len(row), len(row)))
        row = (row - row.max()) / temperature
        if top_p < 1:
            probabilities = jax.nn.softmax(row)
            row = jnp.where(probabilities.cumsum() - probabilities < top_p, row, -jnp.inf)
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), index)
        return ids[jax.random.categorical(key, row)]

    return jax.vmap(draw)(logits, seeds)

"""Chooses the next token from the logits, with the same filters as transformers' `generate`."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key, UInt32

Logits = Float[Array, "batch vocab"]

_BLOCK = 256
_LOWEST_SCORE = -1e4  # in place of -inf, whose product with odds of 0 would be NaN
_SHORTLIST = 1024  # top-p first tries this many tokens, so that it rarely has to sort the whole vocabulary


@functools.partial(jax.jit, static_argnames=("temperature", "top_k", "top_p", "min_p"))
def sample(
    logits: Logits,
    seeds: UInt32[Array, "batch 2"],
    index: int | Int[Array, " batch"],
    *,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float = 0,
) -> Int[Array, " batch"]:
    """Draws one token for each row. The randomness depends only on the row's seed and the token's `index`.

    As in transformers, the order is temperature, top-k, top-p and min-p. A temperature of 0 is greedy.
    """
    if temperature == 0:
        return logits.argmax(-1)

    def draw(count: int | None, total_odds: Float[Array, "batch 1"] | None = None) -> Int[Array, " batch"]:
        """Draws from the `count` likeliest tokens, or with None from the unsorted vocabulary.

        Top-p normalizes over those tokens, unless it is given `total_odds`, the sum over the whole vocabulary.
        """
        scores = logits
        ids = None
        if count is not None:
            scores, ids = jax.lax.top_k(logits, count)  # both [batch, count]
        scores = (scores - scores.max(1, keepdims=True)) / temperature
        if top_p < 1:
            probabilities = jax.nn.softmax(scores) if total_odds is None else jnp.exp(scores) / total_odds
            mass_before = probabilities.cumsum(1) - probabilities
            scores = jnp.where(mass_before < top_p, scores, -jnp.inf)
        if min_p:
            scores = jnp.where(scores >= math.log(min_p), scores, -jnp.inf)
        row_keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
        keys = jax.vmap(jax.random.fold_in)(row_keys, jnp.broadcast_to(index, len(seeds)))
        if ids is None:
            return jax.vmap(_draw_in_two_steps)(keys, scores)
        return ids[jnp.arange(len(ids)), jax.vmap(jax.random.categorical)(keys, scores)]

    vocab = logits.shape[1]
    if top_k:
        return draw(min(top_k, vocab))
    if top_p == 1:
        return draw(None)

    # A token's random noise depends only on its rank. So if the shortlist holds every token that top-p keeps, drawing
    # from it gives the same token as drawing from the whole sorted vocabulary.
    shortlist = min(_SHORTLIST, vocab)
    odds = jnp.exp((logits - logits.max(1, keepdims=True)) / temperature)
    total_odds = odds.sum(1, keepdims=True)
    shortlist_odds, _ = jax.lax.top_k(odds, shortlist)
    is_enough = (shortlist_odds.sum(1) >= top_p * total_odds[:, 0]).all()
    return jax.lax.cond(is_enough, lambda: draw(shortlist, total_odds), lambda: draw(vocab, total_odds))


def _draw_in_two_steps(key: Key[Array, ""], scores: Float[Array, " vocab"]) -> Int[Array, ""]:
    """Draws a block of tokens by its total probability, and then a token in it. That takes far fewer random numbers.

    The largest score must be 0.
    """
    blocks = jnp.pad(scores, (0, -len(scores) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, jnp.log(jnp.exp(blocks).sum(1)))
    return block * _BLOCK + jax.random.categorical(token_key, blocks[block])


@functools.partial(jax.jit, static_argnames="temperature")
def entropy(logits: Logits, temperature: float) -> Float[Array, " batch"]:
    """The entropy of each row's distribution in nats, before any filter such as top-k."""
    scores = (logits - logits.max(1, keepdims=True)) / temperature
    odds = jnp.exp(scores)
    total_odds = odds.sum(1)
    return jnp.log(total_odds) - (odds * jnp.maximum(scores, _LOWEST_SCORE)).sum(1) / total_odds


@jax.jit
def penalize_repetition(logits: Logits, seen: Bool[Array, "batch vocab"], penalty: float) -> Logits:
    """Applies the repetition penalty of CTRL (Keskar et al.) to the tokens `seen` so far, as transformers does."""
    penalized = jnp.where(logits < 0, logits * penalty, logits / penalty)
    return jnp.where(seen, penalized, logits)

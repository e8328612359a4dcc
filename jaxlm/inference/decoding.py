"""Token-by-token decoding with a KV cache.

Prompts are padded on the right, where causal attention never looks, and each row writes to the cache at its own
position. So a row in a batch computes just what it would alone.

From logits to the next token.
"""

import functools
import math
import zlib
from collections.abc import Collection, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxlm.config.sections import Sampling
from jaxlm.data.batch import Batch
from jaxlm.models.attention import LayerCache, size_cache
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import cast_for_inference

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


Logits = Float[Array, "batch vocab"]

_SHORTEST_PROMPT = 16
_SHORTEST_CACHE = 128


def decode(
    model: LanguageModel, prompts: list[list[int]], sampling: Sampling, stop_ids: Collection[int]
) -> Iterator[dict[int, int]]:
    """Yields the next token of each unfinished row, by row. A row's stop id is its last token."""
    context = model.context
    arrays, structure = jax.tree.flatten(cast_for_inference(model))  # once: a walk of the modules costs a small step
    windows = [list(prompt) for prompt in prompts]
    width = _bucket(max(map(len, windows)), _SHORTEST_PROMPT, context)
    capacity = _bucket(width + sampling.max_new_tokens - 1, _SHORTEST_CACHE, context)
    # Seeded by the prompt and not by its place in the batch, but repeats of one prompt differ.
    seeds = [(sampling.seed, zlib.crc32(repr((p, prompts[:row].count(p))).encode())) for row, p in enumerate(prompts)]
    filters = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")}

    logits, cache = _prefill(structure, arrays, *_pad(windows, width), capacity)
    active, seen = list(range(len(prompts))), np.zeros(logits.shape, bool)
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True
    for index in range(sampling.max_new_tokens):
        if sampling.repetition_penalty != 1:
            logits = penalize(logits, seen.copy(), sampling.repetition_penalty)
        drawn = sample(logits, np.array(seeds, np.uint32), index, **filters)
        witness = logits[:, 0] if model.execution.dtype == "float16" else 0  # an overflow spoils all of a row's logits
        last = index + 1 == sampling.max_new_tokens
        anew = any(layer is None for layer in cache) or any(len(windows[row]) == context for row in active)
        if not (last or anew):  # the next step starts before the host has seen this token
            positions = np.array([min(len(window), capacity - 1) for window in windows], np.int32)
            logits, cache = _step(structure, arrays, drawn, positions, cache)
        tokens = np.asarray(drawn).tolist()
        model.require_no_overflow(witness)
        yield {row: tokens[row] for row in active}
        active = [row for row in active if tokens[row] not in stop_ids]
        if last or not active:
            return
        for row in active:
            windows[row].append(tokens[row])
            seen[row, tokens[row]] = True
        if anew:  # a layer has no cache, or a row is full
            # A full row drops its oldest quarter. Every cached key depends on what was dropped, so all are made anew.
            windows = [w[-(context - context // 4) :] if len(w) > context else w for w in windows]
            logits, cache = _prefill(structure, arrays, *_pad(windows, capacity), capacity)


def _bucket(length: int, shortest: int, longest: int) -> int:
    """The next power of two, so that lengths close to each other share a compiled program."""
    return min(max(1 << (length - 1).bit_length(), shortest), longest)


def _pad(rows: list[list[int]], width: int) -> tuple[np.ndarray, np.ndarray]:
    tokens = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
    return tokens, np.array([len(row) for row in rows], np.int32)


@functools.partial(jax.jit, static_argnames=("structure", "capacity"))
def _prefill(
    structure: PyTreeDef,
    arrays: list[Array],
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, " batch"],
    capacity: int,
) -> tuple[Logits, list[LayerCache | None]]:
    model = jax.tree.unflatten(structure, arrays)
    hidden = model.forward(Batch(tokens))
    held, room = lengths + model.prompt_length, capacity + model.prompt_length
    cache = [size_cache(x, held, room, model.config.layer(n).window) for n, x in enumerate(hidden.cache)]
    last = hidden.states[jnp.arange(len(tokens)), lengths - 1]
    return model.head(last), cache


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="cache")
def _step(
    structure: PyTreeDef,
    arrays: list[Array],
    tokens: Int[Array, " batch"],
    positions: Int[Array, " batch"],
    cache: list[LayerCache | None],
) -> tuple[Logits, list[LayerCache | None]]:
    model = jax.tree.unflatten(structure, arrays)
    hidden = model.hidden(model.embed(tokens[:, None]), positions[:, None] + model.prompt_length, cache=cache)
    return model.head(hidden.states[:, 0]), hidden.cache

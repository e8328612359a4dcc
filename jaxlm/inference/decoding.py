"""The decoding loop: a prefill of the prompts, and then one token at a time with a KV cache.

Prompts are padded on the right, where causal attention never looks, and each row writes to the cache at its own
position. So a row in a batch gets exactly the result that it would get alone.
"""

import functools
import zlib
from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int, UInt32

from jaxlm.config.sections import Sampling
from jaxlm.data.batch import Batch
from jaxlm.inference.sampling import Logits, penalize_repetition, sample
from jaxlm.models.attention import LayerCache, resize_cache
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import cast_for_inference

# Lengths are rounded up to a power of two, and at least to these, so that similar lengths share a compiled program.
_MIN_PROMPT_WIDTH = 16
_MIN_CACHE_CAPACITY = 128


def decode(
    model: LanguageModel,
    prompts: list[list[int]],
    sampling: Sampling,
    stop_ids: Collection[int],
    copy_numbers: Sequence[int] | None = None,
) -> Iterator[dict[int, int]]:
    """Yields `{row: next token}` for the unfinished rows at each step. A row finishes once it has yielded a stop id.

    Each copy of a prompt gets its own sample. `copy_numbers` says how many copies came before each row, and is only
    needed if some of them were in earlier batches.
    """
    context = model.context
    # The model is flattened only once, because walking its modules takes as long as a small model's step.
    arrays, structure = jax.tree.flatten(cast_for_inference(model))
    rows = [list(prompt) for prompt in prompts]
    width = _bucket(max(len(row) for row in rows), _MIN_PROMPT_WIDTH, context)
    capacity = _bucket(width + sampling.max_new_tokens - 1, _MIN_CACHE_CAPACITY, context)
    if copy_numbers is None:
        copy_numbers = [prompts[:row].count(prompt) for row, prompt in enumerate(prompts)]
    seeds = _row_seeds(prompts, copy_numbers, sampling.seed)

    logits, cache = _prefill(structure, arrays, *_pad(rows, width), capacity)
    every_layer_has_cache = all(layer is not None for layer in cache)
    seen = np.zeros(logits.shape, bool)  # [batch, vocab]
    for row, prompt in enumerate(prompts):
        seen[row, prompt] = True

    active = list(range(len(prompts)))
    for index in range(sampling.max_new_tokens):
        if sampling.repetition_penalty != 1:
            logits = penalize_repetition(logits, seen.copy(), sampling.repetition_penalty)
        drawn = sample(
            logits,
            seeds,
            index,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
        )
        # An overflow in fp16 spoils all of a row's logits, so it is enough to check one.
        first_logits = logits[:, 0] if model.execution.dtype == "float16" else 0

        is_last_step = index + 1 == sampling.max_new_tokens
        any_row_is_full = any(len(rows[row]) == context for row in active)
        can_use_cache = every_layer_has_cache and not any_row_is_full
        if can_use_cache and not is_last_step:
            # Dispatch the next step before reading this token, so that the device does not wait for the host.
            positions = np.array([min(len(ids), capacity - 1) for ids in rows], np.int32)
            logits, cache = _step(structure, arrays, drawn, positions, cache)

        tokens = np.asarray(drawn).tolist()
        model.require_no_overflow(first_logits)
        yield {row: tokens[row] for row in active}

        active = [row for row in active if tokens[row] not in stop_ids]
        if is_last_step or not active:
            return
        for row in active:
            rows[row].append(tokens[row])
            seen[row, tokens[row]] = True
        if not can_use_cache:
            # Every cached key depends on the tokens that a full row drops, so the whole cache is computed again.
            rows = [_fit_to_context(ids, context) for ids in rows]
            logits, cache = _prefill(structure, arrays, *_pad(rows, capacity), capacity)


def next_power_of_two(number: int) -> int:
    """Returns the smallest power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def _bucket(length: int, shortest: int, longest: int) -> int:
    return min(max(next_power_of_two(length), shortest), longest)


def _row_seeds(prompts: list[list[int]], copy_numbers: Sequence[int], seed: int) -> UInt32[np.ndarray, "batch 2"]:
    """Seeds each row by its prompt, and not by its place in the batch. Repeats of a prompt get different seeds."""
    seeds = []
    for prompt, earlier_copies in zip(prompts, copy_numbers, strict=True):
        seeds.append((seed, zlib.crc32(repr((prompt, earlier_copies)).encode())))
    return np.array(seeds, np.uint32)


def _fit_to_context(ids: list[int], context: int) -> list[int]:
    """Drops the oldest quarter of a row that has outgrown the context."""
    if len(ids) <= context:
        return ids
    kept = context - context // 4
    return ids[-kept:]


def _pad(rows: list[list[int]], width: int) -> tuple[Int[np.ndarray, "batch width"], Int[np.ndarray, " batch"]]:
    """Returns the rows padded on the right, and their lengths."""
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
    """Runs the model on whole rows. Returns the logits after each row's last token, and a cache for decoding."""
    model = jax.tree.unflatten(structure, arrays)
    hidden = model.forward(Batch(tokens))
    cached_lengths = lengths + model.prompt_length  # the cache also holds a soft prompt
    cache = [
        resize_cache(layer_cache, cached_lengths, capacity + model.prompt_length, model.config.layer(index).window)
        for index, layer_cache in enumerate(hidden.cache)
    ]
    last_states = hidden.states[jnp.arange(len(tokens)), lengths - 1]  # [batch, embed]
    return model.head(last_states), cache


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="cache")
def _step(
    structure: PyTreeDef,
    arrays: list[Array],
    tokens: Int[Array, " batch"],
    positions: Int[Array, " batch"],
    cache: list[LayerCache | None],
) -> tuple[Logits, list[LayerCache | None]]:
    """Runs the model on one new token in each row, and updates the cache in place."""
    model = jax.tree.unflatten(structure, arrays)
    hidden = model.hidden(model.embed(tokens[:, None]), positions[:, None] + model.prompt_length, cache=cache)
    return model.head(hidden.states[:, 0]), hidden.cache

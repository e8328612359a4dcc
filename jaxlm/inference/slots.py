"""The rows that are decoded together, with their cache, and the compiled programs that advance them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Float, Int, PyTree

from jaxlm.config.sections import Sampling
from jaxlm.errors import UserError
from jaxlm.inference.sampling import Logits, entropy, penalize_repetition, sample
from jaxlm.kernels.attention import DETERMINISTIC
from jaxlm.models.attention import KVCache
from jaxlm.models.base import LanguageModel
from jaxlm.models.mixers import LayerCache
from jaxlm.parallel.devices import release_heap

_MIN_PROMPT_WIDTH = 16

Cache = list[LayerCache]


@dataclass
class Row:
    index: int
    """The place of its prompt among all prompts."""
    ids: list[int]
    """The prompt and the answer so far, as far as they fit the context."""
    seed: tuple[int, int]
    full_capacity: int
    """The capacity that holds the prompt and its longest answer."""
    max_slots: int
    """The most rows that are decoded together while this is one of them."""
    new_tokens: int = 0


class CacheShape(NamedTuple):
    slots: int
    capacity: int
    """The tokens that each slot can hold."""


class Slots:
    """Holds each row's cache, and the logits of its next token."""

    def __init__(self, model: LanguageModel, sampling: Sampling) -> None:
        self.rows: dict[int, Row] = {}
        """The row in each slot that is in use."""
        self.shape = CacheShape(0, 0)
        self.prefilled_ids: list[int] = []
        """The prompt of the last prefill. Its result is kept, so that the copies of a prompt need only one."""
        self._prefilled: PyTree = None
        self._model = model
        self._sampling = sampling
        # The model is flattened only once, because walking its modules takes as long as a small model's step.
        self._arrays, self._structure = jax.tree.flatten(model)
        self._seen = np.zeros((0, model.config.vocab_size), bool)
        self._has_cache = True
        self._logits: Logits | None = None
        self._cache: Cache = []

    def resize(self, shape: CacheShape) -> None:
        """Moves the rows to the first slots of a cache with this shape."""
        if shape == self.shape:
            return
        self.shape = shape
        old_slots = np.zeros(shape.slots, np.int32)
        old_slots[: len(self.rows)] = list(self.rows)
        self.rows = dict(enumerate(self.rows.values()))
        self._seen = self._seen[old_slots] if self.rows else np.zeros((shape.slots, self._seen.shape[1]), bool)
        if self._logits is not None:
            self._take_slots(old_slots)

    def add(self, row: Row) -> None:
        slot = min(set(range(self.shape.slots)) - self.rows.keys())
        self.rows[slot] = row
        self._seen[slot] = False
        self._seen[slot, row.ids] = True
        self._prefill(slot)

    def append(self, slot: int, token: int) -> None:
        """Adds a token that was drawn to its row. If that outgrows the context, its oldest quarter is dropped."""
        row = self.rows[slot]
        row.ids.append(token)
        self._seen[slot, token] = True
        context = self._model.context
        if len(row.ids) > context:
            row.ids = row.ids[-(context - context // 4) :]
            self._prefill(slot)  # every cached key depended on the dropped tokens

    def forget_prefill(self) -> None:
        self.prefilled_ids = []
        self._prefilled = None

    def draw_tokens(self, entropies: list[float] | None) -> list[int]:
        """Returns the next token of each slot. Those of the slots that are not in use mean nothing."""
        sampling = self._sampling
        count, capacity = self.shape
        if self._has_cache:
            assert self._logits is not None
            logits = self._logits
        else:  # some layer has no cache, so all rows are read again
            rows = [self.rows[slot].ids if slot in self.rows else [0] for slot in range(count)]
            logits, _ = self._read(rows, capacity)

        seeds = np.zeros((count, 2), np.uint32)
        new_tokens, positions = np.zeros((2, count), np.int32)
        for slot, row in self.rows.items():
            seeds[slot] = row.seed
            new_tokens[slot] = row.new_tokens
            positions[slot] = min(len(row.ids), capacity - 1)
            row.new_tokens += 1

        if sampling.repetition_penalty != 1:
            logits = penalize_repetition(logits, self._seen.copy(), sampling.repetition_penalty)
        drawn = sample(
            logits,
            seeds,
            new_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
        )
        by_slot = None if entropies is None else entropy(logits, sampling.temperature)
        # An overflow in fp16 spoils all of a row's logits, so it is enough to check one.
        first_logits = logits[:, 0] if self._model.execution.dtype == "float16" else np.zeros(count)

        if self._has_cache and any(row.new_tokens < sampling.max_new_tokens for row in self.rows.values()):
            # Dispatch the next step before reading this token, so that the device does not wait for the host.
            step = jit_step(self._model.execution.deterministic)
            self._logits, self._cache = step(self._structure, self._arrays, drawn, positions, self._cache)
        self._model.require_no_overflow(np.asarray(first_logits)[list(self.rows)])
        if entropies is not None:
            values = np.asarray(by_slot).tolist()
            for slot, row in self.rows.items():
                entropies[row.index] += values[slot]
        return np.asarray(drawn).tolist()

    def _prefill(self, slot: int) -> None:
        if not self._has_cache:
            return
        ids = self.rows[slot].ids
        if ids != self.prefilled_ids:
            self._prefilled = self._read([ids], min(round_up_length(len(ids)), self._model.context))
            self.prefilled_ids = list(ids)
        logits, cache = self._prefilled
        if any(layer is None for layer in cache):
            self._has_cache = False
        elif self._logits is None:
            self._logits = logits
            self._cache = list(cache)
            self._take_slots(np.zeros(self.shape.slots, np.int32))
        else:
            self._logits = _put_in_slot(self._logits, logits, slot)
            self._cache = [_put_in_slot(old, new, slot) for old, new in zip(self._cache, cache, strict=True)]
        self._wait_on_cpu(self._cache)

    def _take_slots(self, old_slots: Int[np.ndarray, " slots"]) -> None:
        """Replaces one layer after another, so that there are never two whole caches."""
        assert self._logits is not None
        old_count = len(self._logits)
        self._logits = _take_rows(self._logits, old_slots)
        capacity = self.shape.capacity + self._model.prompt_length  # the cache also holds a soft prompt
        for index in range(len(self._cache)):
            self._cache[index] = _resize(self._cache[index], old_count, old_slots, capacity)
            self._wait_on_cpu(self._cache[index])
        release_heap()  # the old arrays leave holes that arrays of the new size do not fill

    def _wait_on_cpu(self, arrays: PyTree) -> None:
        """Work that is queued holds its memory already, and a CPU gains nothing from a long queue."""
        if self._model.execution.on_cpu:
            jax.block_until_ready(arrays)

    def _read(self, rows: list[list[int]], width: int) -> tuple[Logits, Cache]:
        """Runs the model on whole rows, which are padded on the right."""
        tokens = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
        lengths = np.array([len(row) for row in rows], np.int32)
        if self._model.runs_layer_by_layer:
            return _prefill(self._model, tokens, lengths)
        return jit_prefill(self._model.execution.deterministic)(self._structure, self._arrays, tokens, lengths)


def next_power_of_two(number: int) -> int:
    """Returns the smallest power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def round_up_length(length: int) -> int:
    """Rounds up to 16, 32, 64, 96, 128, 192, 256 and so on, which gives few programs to compile and little padding."""
    power = max(next_power_of_two(length), _MIN_PROMPT_WIDTH)
    three_quarters = power * 3 // 4
    return three_quarters if 64 < length <= three_quarters else power


def _prefill(
    model: LanguageModel, tokens: Int[np.ndarray, "batch time"], lengths: Int[np.ndarray, " batch"]
) -> tuple[Logits, Cache]:
    """Returns the logits after each row's last token, and each layer's cache."""
    hidden = model.prefill(jnp.asarray(tokens), jnp.asarray(lengths))
    return _apply_head(model, _take_last(hidden.states, lengths)), hidden.cache


@functools.cache
def jit_prefill(deterministic: bool) -> jax.stages.Wrapped:
    def prefill(structure: PyTreeDef, arrays: list[Array], *rows: np.ndarray) -> tuple[Logits, Cache]:
        return _prefill(jax.tree.unflatten(structure, arrays), *rows)

    return jax.jit(prefill, static_argnames="structure", compiler_options=DETERMINISTIC if deterministic else None)


@functools.cache
def jit_step(deterministic: bool) -> jax.stages.Wrapped:
    options = DETERMINISTIC if deterministic else None
    return jax.jit(_step, static_argnames="structure", donate_argnames="cache", compiler_options=options)


def _step(
    structure: PyTreeDef,
    arrays: list[Array],
    tokens: Int[Array, " batch"],
    positions: Int[Array, " batch"],
    cache: Cache,
) -> tuple[Logits, Cache]:
    """Runs the model on one new token in each row, and updates the cache in place."""
    model = jax.tree.unflatten(structure, arrays)
    hidden = model.hidden(model.embed(tokens[:, None]), positions[:, None] + model.prompt_length, cache=cache)
    return model.head(hidden.states[:, 0]), hidden.cache


@jax.jit
def _take_last(states: Float[Array, "batch time embed"], lengths: Int[Array, " batch"]) -> Float[Array, "batch embed"]:
    return states[jnp.arange(len(states)), lengths - 1]


@jax.jit
def _apply_head(model: LanguageModel, states: Float[Array, "batch embed"]) -> Logits:
    return model.head(states)


@jax.jit
def _take_rows(logits: Logits, rows: Int[Array, " slots"]) -> Logits:
    return logits[rows]


@functools.partial(jax.jit, static_argnames=("batch", "capacity"))
def _resize(cache: LayerCache, batch: int, rows: Int[Array, " rows"], capacity: int) -> LayerCache:
    """Takes these `rows` of a layer's cache, which has `batch`. Only a KV cache depends on the capacity."""

    def resize(part: KVCache | Array) -> KVCache | Array:
        if isinstance(part, KVCache):
            return part.resized(batch, rows, capacity)
        if part.shape[:1] != (batch,):
            raise UserError(
                f"A layer's cache has an array of shape {list(part.shape)} for a batch of {batch}. "
                "Make the batch the first axis of every array in it."
            )
        return part[rows]

    return jax.tree.map(resize, cache, is_leaf=lambda part: isinstance(part, KVCache))


@functools.partial(jax.jit, donate_argnames="all_rows")
def _put_in_slot(all_rows: PyTree, one_row: PyTree, slot: int) -> PyTree:
    """A KV cache may be shorter than its slot. What is left of an earlier row lies beyond its position."""
    return jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, slot * len(x), 0), all_rows, one_row)

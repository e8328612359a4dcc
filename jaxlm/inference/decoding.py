"""The decoding loop: each prompt is prefilled by itself, and then gets one token at a time from a KV cache.

The cache has a fixed number of slots. When an answer ends, the next prompt of the queue takes its slot, which is known
as continuous batching. Each row has its own position and its own random numbers, and its prompt's length alone decides
its padding. So a prompt gets the answer that it would get alone.
"""

import collections
import functools
import zlib
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, Int, PyTree

from jaxlm.config.sections import Sampling
from jaxlm.data.batch import Batch
from jaxlm.inference.sampling import Logits, penalize_repetition, sample
from jaxlm.models.attention import LayerCache, resize_cache
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import cast_for_inference
from jaxlm.parallel.devices import total_memory

# Lengths are rounded up, and at least to these, so that similar lengths share a compiled program.
_MIN_PROMPT_WIDTH = 16
_MIN_CACHE_CAPACITY = 128

_MAX_SLOTS = 64
_MAX_CPU_SLOTS = 16  # with more, a token costs no less, and more slots are idle at the end of the queue
_CACHE_SHARE = 1 / 4  # of the device's memory


@dataclass
class _Row:
    index: int
    """The place of its prompt among all prompts."""
    ids: list[int]
    """The prompt and the answer so far, as far as they fit the context."""
    seed: tuple[int, int]
    new_tokens: int = 0


def decode(
    model: LanguageModel,
    prompts: list[list[int]],
    sampling: Sampling,
    stop_ids: Collection[int],
    copy_numbers: Sequence[int] | None = None,
    ended: Container[int] = (),
) -> Iterator[dict[int, int]]:
    """Yields `{index of a prompt: its next token}` for the rows that are running at each step.

    A row finishes with a stop id, after `max_new_tokens`, or once the caller has put its index into `ended`.
    Each copy of a prompt gets its own sample. `copy_numbers` says how many copies came before each prompt, and is only
    needed if some of them were in earlier calls.
    """
    model = cast_for_inference(model)
    if copy_numbers is None:
        copy_numbers = _number_copies(prompts)

    # Attention reads a slot's whole capacity, so long prompts get a queue and a cache of their own.
    queues: dict[int, collections.deque[_Row]] = collections.defaultdict(collections.deque)
    for index, (prompt, earlier_copies) in enumerate(zip(prompts, copy_numbers, strict=True)):
        capacity = next_power_of_two(round_up_length(len(prompt)) + sampling.max_new_tokens - 1)
        capacity = min(max(capacity, _MIN_CACHE_CAPACITY), model.context)
        seed = (sampling.seed, zlib.crc32(repr((prompt, earlier_copies)).encode()))
        queues[capacity].append(_Row(index, list(prompt), seed))

    for capacity, queue in sorted(queues.items(), key=lambda item: len(item[1])):
        slot_count = min(next_power_of_two(len(queue)), _count_slots(model, capacity))
        slots = _Slots(model, sampling, slot_count, capacity)
        while queue or slots.rows:
            while queue and len(slots.rows) < slot_count:
                slots.add(queue.popleft())
            tokens = slots.draw_tokens()
            yield {row.index: tokens[slot] for slot, row in slots.rows.items()}
            for slot, row in list(slots.rows.items()):
                if tokens[slot] in stop_ids or row.index in ended or row.new_tokens == sampling.max_new_tokens:
                    del slots.rows[slot]
                else:
                    slots.append(slot, tokens[slot])


def _count_slots(model: LanguageModel, capacity: int) -> int:
    """Returns the most rows to decode together. It ignores how much memory is free, so that a resume gets the same."""
    config = model.config
    tokens = sum(min(layer.window or capacity, capacity) for layer in config.layers)
    numbers_per_token = config.kv_heads * (config.head_size + config.value_size)
    slot_bytes = tokens * numbers_per_token * jnp.dtype(model.execution.dtype).itemsize
    that_fit = int(_CACHE_SHARE * total_memory(jax.local_devices()[0]) / slot_bytes)
    return max(min(that_fit, _MAX_CPU_SLOTS if model.execution.on_cpu else _MAX_SLOTS), 1)


class _Slots:
    """The rows that are decoded together, with their KV cache and the logits of their next tokens."""

    def __init__(self, model: LanguageModel, sampling: Sampling, count: int, capacity: int) -> None:
        self.rows: dict[int, _Row] = {}
        """The row in each slot that is in use."""
        self._model = model
        self._sampling = sampling
        self._count = count
        self._capacity = capacity
        # The model is flattened only once, because walking its modules takes as long as a small model's step.
        self._arrays, self._structure = jax.tree.flatten(model)
        self._seen = np.zeros((count, model.config.vocab_size), bool)
        self._last_prefill: tuple[list[int], PyTree] = ([], None)
        self._has_cache = True
        self._logits_and_cache: PyTree = None

    def add(self, row: _Row) -> None:
        slot = min(set(range(self._count)) - self.rows.keys())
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

    def draw_tokens(self) -> list[int]:
        """Returns the next token of each slot. Those of the slots that are not in use mean nothing."""
        sampling = self._sampling
        self._last_prefill = ([], None)  # frees its cache
        logits, cache = self._logits_and_cache if self._has_cache else self._read_all_rows_again()
        seeds = np.zeros((self._count, 2), np.uint32)
        new_tokens, positions = np.zeros((2, self._count), np.int32)
        for slot, row in self.rows.items():
            seeds[slot] = row.seed
            new_tokens[slot] = row.new_tokens
            positions[slot] = min(len(row.ids), self._capacity - 1)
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
        # An overflow in fp16 spoils all of a row's logits, so it is enough to check one.
        first_logits = logits[:, 0] if self._model.execution.dtype == "float16" else np.zeros(self._count)

        if self._has_cache and any(row.new_tokens < sampling.max_new_tokens for row in self.rows.values()):
            # Dispatch the next step before reading this token, so that the device does not wait for the host.
            self._logits_and_cache = _step(self._structure, self._arrays, drawn, positions, cache)
        self._model.require_no_overflow(np.asarray(first_logits)[list(self.rows)])
        return np.asarray(drawn).tolist()

    def _prefill(self, slot: int) -> None:
        if not self._has_cache:
            return
        ids = self.rows[slot].ids
        last_ids, result = self._last_prefill
        if ids != last_ids:  # copies of a prompt that start together share one prefill
            width = min(round_up_length(len(ids)), self._capacity)
            result = _prefill(self._structure, self._arrays, *_pad([ids], width), self._capacity)
            self._last_prefill = (list(ids), result)
        _, cache = result
        if any(layer is None for layer in cache):
            self._has_cache = False
            return
        if self._logits_and_cache is None:
            self._logits_and_cache = _repeat(result, self._count)
        else:
            self._logits_and_cache = _put_in_slot(self._logits_and_cache, result, slot)

    def _read_all_rows_again(self) -> tuple[Logits, list[LayerCache | None]]:
        """This is for a model in which some layer has no cache."""
        rows = [self.rows[slot].ids if slot in self.rows else [0] for slot in range(self._count)]
        return _prefill(self._structure, self._arrays, *_pad(rows, self._capacity), self._capacity)


def next_power_of_two(number: int) -> int:
    """Returns the smallest power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def round_up_length(length: int) -> int:
    """Rounds up to 16, 32, 64, 96, 128, 192, 256 and so on, which gives few programs to compile and little padding."""
    power = max(next_power_of_two(length), _MIN_PROMPT_WIDTH)
    three_quarters = power * 3 // 4
    return three_quarters if 64 < length <= three_quarters else power


def _number_copies(prompts: list[list[int]]) -> list[int]:
    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    numbers = []
    for prompt in map(tuple, prompts):
        numbers.append(counts[prompt])
        counts[prompt] += 1
    return numbers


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


@functools.partial(jax.jit, static_argnames="count")
def _repeat(one_row: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)).reshape(-1, *x.shape[1:]), one_row)


@functools.partial(jax.jit, donate_argnames="all_rows")
def _put_in_slot(all_rows: PyTree, one_row: PyTree, slot: int) -> PyTree:
    return jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice_in_dim(old, x, slot * len(x), 0), all_rows, one_row)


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

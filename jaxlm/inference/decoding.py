"""The decoding loop: each prompt is prefilled by itself, and then gets one token at a time from a cache.

The cache has a number of slots. When an answer ends, the next prompt of the queue takes its slot, which is known as
continuous batching. Each row has its own position and its own random numbers, and its prompt's length alone decides
its padding. So a prompt gets the answer that it would get alone.
"""

import collections
import functools
import zlib
from collections.abc import Collection, Container, Iterator, Sequence
from dataclasses import dataclass

import jax

from jaxlm.config.sections import Sampling
from jaxlm.inference.slots import CacheShape, Row, Slots, next_power_of_two, round_up_length
from jaxlm.kernels.matmul import ceil_div
from jaxlm.models.adapters import merge_lora
from jaxlm.models.base import LanguageModel
from jaxlm.models.building import cast_for_inference
from jaxlm.models.execution import Workload
from jaxlm.parallel.devices import total_memory

_MIN_CAPACITY = 128  # lengths are rounded up, at least to this, so that similar lengths share a compiled program
_MAX_SLOTS = 64
_MAX_CPU_SLOTS = 32  # with more, a token costs no less
_FEW_CPU_SLOTS = 8  # with fewer, a step costs no less
# Long prompts get fewer slots, down to a few, so that together they have at most this many tokens. Reading a larger
# cache would be most of a step, so further slots would cost memory and gain little.
_CPU_PROMPT_TOKENS = 8192
_CACHE_SHARE = 1 / 4  # of the device's memory
_STEPS_BEFORE_SHORTENING = 32


def decode(
    model: LanguageModel,
    prompts: list[list[int]],
    sampling: Sampling,
    stop_ids: Collection[int],
    copy_numbers: Sequence[int] | None = None,
    ended: Container[int] = (),
    entropies: list[float] | None = None,
) -> Iterator[dict[int, int]]:
    """Yields `{index of a prompt: its next token}` for the rows that are running at each step.

    A row finishes with a stop id, after `max_new_tokens`, or once the caller has put its index into `ended`.
    Each copy of a prompt gets its own sample. `copy_numbers` says how many copies came before each prompt, and is only
    needed if some of them were in earlier calls. If `entropies` is given, each token's is added to its row's entry.
    """
    model = cast_for_inference(merge_lora(model))
    queue = _make_queue(model, prompts, sampling, copy_numbers or _number_copies(prompts))
    scheduler = _Scheduler(model.execution.on_cpu)
    slots = Slots(model, sampling)
    while queue or slots.rows:
        running = list(slots.rows.values())
        starting = _admit(running, queue)
        slots.resize(scheduler.choose_shape(running + starting, len(queue), slots.shape))
        for row in starting:
            slots.add(row)
        if not queue or queue[0].ids != slots.prefilled_ids:
            slots.forget_prefill()

        tokens = slots.draw_tokens(entropies)
        yield {row.index: tokens[slot] for slot, row in slots.rows.items()}
        for slot, row in list(slots.rows.items()):
            if tokens[slot] in stop_ids or row.index in ended or row.new_tokens == sampling.max_new_tokens:
                del slots.rows[slot]
            else:
                slots.append(slot, tokens[slot])


def _make_queue(
    model: LanguageModel, prompts: list[list[int]], sampling: Sampling, copy_numbers: Sequence[int]
) -> collections.deque[Row]:
    """Attention reads a slot's whole capacity, so prompts that need the same run together. The commonest come last."""
    device_bytes = total_memory(jax.local_devices()[0])
    count_that_fit = functools.cache(lambda capacity: count_slots(model, capacity, len(prompts), device_bytes))
    rows = []
    for index, (prompt, earlier_copies) in enumerate(zip(prompts, copy_numbers, strict=True)):
        capacity = next_power_of_two(round_up_length(len(prompt)) + sampling.max_new_tokens - 1)
        capacity = min(max(capacity, _MIN_CAPACITY), model.context)
        seed = (sampling.seed, zlib.crc32(repr((prompt, earlier_copies)).encode()))
        max_slots = count_that_fit(capacity)
        if model.execution.on_cpu:
            max_slots = min(max_slots, max(_CPU_PROMPT_TOKENS // next_power_of_two(len(prompt)), _FEW_CPU_SLOTS))
        rows.append(Row(index, list(prompt), seed, capacity, max_slots))
    counts = collections.Counter(row.full_capacity for row in rows)
    rows.sort(key=lambda row: (counts[row.full_capacity], row.full_capacity, row.max_slots))
    return collections.deque(rows)


def _admit(running: list[Row], queue: collections.deque[Row]) -> list[Row]:
    """Takes as many rows from the queue as there is room for."""
    starting: list[Row] = []
    while queue:
        together = [*running, *starting, queue[0]]
        if len(together) > min(row.max_slots for row in together):
            break
        starting.append(queue.popleft())
    return starting


@dataclass
class _Scheduler:
    """Decides the shape of the cache at each step. Each shape is a compiled program."""

    on_cpu: bool
    _steps: int = 0

    def choose_shape(self, rows: list[Row], waiting: int, current: CacheShape) -> CacheShape:
        """On a CPU, the cache grows with its rows, and loses slots at the end of the queue.

        An accelerator would take longer to compile those shapes than they save.
        """
        self._steps += 1
        full_capacity = max(row.full_capacity for row in rows)
        count = min(row.max_slots for row in rows)
        if not self.on_cpu:
            return CacheShape(count, full_capacity)
        if min(count, len(rows) + waiting) <= _FEW_CPU_SLOTS:
            count = min(count, _FEW_CPU_SLOTS)
            return CacheShape(count, max(full_capacity, current.capacity if count == current.slots else 0))

        longest = max(len(row.ids) for row in rows)
        capacity = _MIN_CAPACITY * ceil_div(round_up_length(longest + 1), _MIN_CAPACITY)
        # Every change of shape copies the cache, and may need a compilation.
        pays_to_shorten = self._steps % _STEPS_BEFORE_SHORTENING == 0 and 2 * capacity <= current.capacity
        if count == current.slots and not pays_to_shorten:
            capacity = max(capacity, current.capacity)
        return CacheShape(count, min(capacity, full_capacity))


def count_slots(model: LanguageModel, capacity: int, prompt_count: int, device_bytes: float) -> int:
    """Returns the most rows to decode together. It ignores how much memory is free, so that a resume gets the same."""
    that_fit = max(int(_CACHE_SHARE * device_bytes / max(slot_bytes(model, capacity), 1)), 1)
    return min(that_fit, _MAX_CPU_SLOTS if model.execution.on_cpu else _MAX_SLOTS, next_power_of_two(prompt_count))


def slot_bytes(model: LanguageModel, capacity: int) -> int:
    return sum(cost.cache_bytes for cost in model.mixer_costs(Workload(capacity, masked=False)))


def _number_copies(prompts: list[list[int]]) -> list[int]:
    counts: collections.Counter[tuple[int, ...]] = collections.Counter()
    numbers = []
    for prompt in map(tuple, prompts):
        numbers.append(counts[prompt])
        counts[prompt] += 1
    return numbers

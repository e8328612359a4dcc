"""Answers any number of prompts in order, in batches of similar length, and with few of them in memory at a time."""

import dataclasses
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxlm.config.sections import Sampling
from jaxlm.data.prompts import Prompt
from jaxlm.inference.decoding import next_power_of_two
from jaxlm.inference.generation import Completion, continue_ids
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 64
_MAX_CPU_BATCH_SIZE = 16
_MAX_CACHED_TOKENS = 2**15  # in all rows of a batch together. For Qwen3-0.6B in bf16, that is 3.8 GB.
_BATCHES_IN_A_GROUP = 4
_COPY_COUNTERS = 2**22


class Answer(NamedTuple):
    prompt: Prompt
    completion: Completion


def answer_prompts(
    model: LanguageModel, tokenizer: Tokenizer, prompts: Iterable[Prompt], sampling: Sampling, skip: int = 0
) -> Iterator[list[Answer]]:
    """Yields the answers in the order of the prompts, a few batches at a time. The first `skip` are left out.

    An answer does not depend on the other prompts, except that each copy of a prompt gets a sample of its own.
    """
    batch_size = _MAX_CPU_BATCH_SIZE if model.execution.on_cpu else _MAX_BATCH_SIZE
    remaining = itertools.islice(_number_copies(prompts), skip, None)
    while group := list(itertools.islice(remaining, _BATCHES_IN_A_GROUP * batch_size)):
        label_words = group[0][0].label_words
        if label_words:
            sampling = dataclasses.replace(sampling, max_new_tokens=1)
        completions: dict[int, Completion] = {}
        for rows in _make_batches([prompt for prompt, _ in group], batch_size, sampling.max_new_tokens):
            # Each size of batch is compiled, so a batch is filled up to a power of two with copies of its last row.
            padded = rows + [rows[-1]] * (next_power_of_two(len(rows)) - len(rows))
            batch = continue_ids(
                model,
                tokenizer,
                [group[row][0].ids for row in padded],
                sampling,
                end_ids=group[rows[0]][0].end_ids,
                copy_numbers=[group[row][1] for row in padded],
            )
            completions.update(zip(rows, batch, strict=False))
        if label_words:
            for completion in completions.values():
                completion.text = label_words.get(completion.token_ids[0], completion.text)
                completion.finish_reason = "stop"
        yield [Answer(prompt, completions[row]) for row, (prompt, _) in enumerate(group)]


def warn_of_cut_answers(cut: int, total: int, sampling: Sampling) -> None:
    if cut:
        message = "%d of %d answer(s) had not ended after %d tokens, and were cut there. --max-new-tokens allows more."
        log.warning(message, cut, total, sampling.max_new_tokens)


def _number_copies(prompts: Iterable[Prompt]) -> Iterator[tuple[Prompt, int]]:
    """Yields each prompt with the number of its copies that came before it.

    The counts are in a table of fixed size. Two prompts that share an entry merely get other random seeds.
    """
    counts = np.zeros(_COPY_COUNTERS, np.uint32)
    for prompt in prompts:
        entry = zlib.crc32(repr(prompt.ids).encode()) % _COPY_COUNTERS
        yield prompt, int(counts[entry])
        counts[entry] += 1


def _make_batches(prompts: Sequence[Prompt], batch_size: int, max_new_tokens: int) -> Iterator[list[int]]:
    """Yields the indices of prompts that have similar lengths and the same end tokens, with the longest first."""
    longest_first = sorted(range(len(prompts)), key=lambda index: (prompts[index].end_ids, -len(prompts[index].ids)))
    for _, with_same_end in itertools.groupby(longest_first, key=lambda index: prompts[index].end_ids):
        indices = list(with_same_end)
        while indices:
            cache_length = next_power_of_two(next_power_of_two(len(prompts[indices[0]].ids)) + max_new_tokens)
            size = min(batch_size, max(_MAX_CACHED_TOKENS // cache_length, 1))
            yield indices[:size]
            indices = indices[size:]

"""Answers any number of prompts in order, with few of them in memory at a time."""

import dataclasses
import itertools
import logging
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxlm.config.sections import Sampling
from jaxlm.data.prompts import Prompt
from jaxlm.inference.generation import Completion, stream_completions
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_QUEUE_LENGTH = 1024
_COPY_COUNTERS = 2**22


class Answer(NamedTuple):
    prompt: Prompt
    completion: Completion


def answer_prompts(
    model: LanguageModel, tokenizer: Tokenizer, prompts: Iterable[Prompt], sampling: Sampling, skip: int = 0
) -> Iterator[Answer]:
    """Yields the answers in the order of the prompts, as soon as they are known. The first `skip` are left out.

    An answer does not depend on the other prompts, except that each copy of a prompt gets a sample of its own.
    """
    remaining = itertools.islice(_number_copies(prompts), skip, None)
    while numbered := list(itertools.islice(remaining, _QUEUE_LENGTH)):
        queue, copy_numbers = zip(*numbered, strict=True)
        label_words = queue[0].label_words
        if label_words:
            sampling = dataclasses.replace(sampling, max_new_tokens=1)
        ids = [prompt.ids for prompt in queue]
        end_ids = [prompt.end_ids for prompt in queue]

        waiting = {}  # for an earlier prompt's answer
        next_row = 0
        for row, completion in stream_completions(model, tokenizer, ids, sampling, end_ids, copy_numbers=copy_numbers):
            if label_words:
                completion.text = label_words.get(completion.token_ids[0], completion.text)
                completion.finish_reason = "stop"
            waiting[row] = Answer(queue[row], completion)
            while next_row in waiting:
                yield waiting.pop(next_row)
                next_row += 1


def warn_of_cut_answers(cut: int, total: int, sampling: Sampling) -> None:
    if cut:
        message = (
            "%d of %d answers had not ended after %d tokens, and were cut there. "
            "To allow more, raise --max-new-tokens, or max_new_tokens in Python."
        )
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

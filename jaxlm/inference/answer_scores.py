"""Answers a set of records and scores the answers, for both validation and `jaxlm evaluate`."""

import itertools
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxlm.config.sections import Sampling
from jaxlm.data.prompts import Prompt
from jaxlm.inference.answering import Answer, answer_prompts
from jaxlm.inference.scorers import Score, Scorer, list_columns
from jaxlm.models.base import LanguageModel
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")

_SCORED_TOGETHER = 64


class ScoredAnswer(NamedTuple):
    answer: Answer
    scores: dict[str, Score]
    """By the scorer's name."""


def score_answers(
    model: LanguageModel,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    scorers: Sequence[Scorer],
    step: int = 0,
    last_step: int = 1,
) -> Iterator[ScoredAnswer]:
    """Answers are scored as they come, so that a faulty scorer fails early. The steps are for `trainer_state`."""
    columns = list_columns(prompts)
    all_answers = answer_prompts(model, tokenizer, prompts, sampling)
    while answers := list(itertools.islice(all_answers, _SCORED_TOGETHER)):
        scores = {scorer.name: scorer(answers, columns, step, last_step) for scorer in scorers}
        for index, answer in enumerate(answers):
            yield ScoredAnswer(answer, {name: values[index] for name, values in scores.items()})


def summarize_scores(scored: Sequence[ScoredAnswer]) -> dict[str, float]:
    """Returns each scorer's mean as `NAME`, and the standard error of that mean as `NAME_stderr`."""
    metrics = {}
    for name in scored[0].scores:
        judged = [score for one in scored if (score := one.scores[name]) is not None]
        if not judged:
            log.warning("%s judged none of the %d answers, so it has no result.", name, len(scored))
            continue
        if len(judged) < len(scored):
            log.info("%s judged %d of the %d answers.", name, len(judged), len(scored))
        metrics[name] = statistics.fmean(judged)
        if len(judged) > 1:
            metrics[f"{name}_stderr"] = statistics.stdev(judged) / math.sqrt(len(judged))
    return metrics


def choose_answer_length(prompts: Sequence[Prompt], tokenizer: Tokenizer) -> int:
    """Returns the default for `max_new_tokens`. It leaves room for twice the longest reference."""
    references = tokenizer.encode_plain([prompt.reference or "" for prompt in prompts])
    return max(Sampling.max_new_tokens, 2 * max(map(len, references)))


def spread_evenly(items: Sequence[T], limit: int | None) -> list[T]:
    """Returns up to `limit` items from all over the sequence, which may be sorted. None and 0 stand for all."""
    if not limit or len(items) <= limit:
        return list(items)
    return [items[index * len(items) // limit] for index in range(limit)]

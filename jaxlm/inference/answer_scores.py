"""Scores the answers to a set of records, for both validation and `jaxlm evaluate`."""

import itertools
import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from jaxlm.config.sections import Sampling
from jaxlm.data.prompts import Prompt
from jaxlm.inference.answering import Answer
from jaxlm.inference.rewards import Rewards
from jaxlm.inference.scorers import Score, Scorer
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

T = TypeVar("T")

_SCORED_TOGETHER = 64


class ScoredAnswer(NamedTuple):
    answer: Answer
    scores: dict[str, Score]
    """By the scorer's name."""


def score_answers(
    all_answers: Iterator[Answer],
    columns: Sequence[str],
    scorers: Sequence[Scorer],
    rewards: Rewards | None = None,
    step: int = 0,
    last_step: int = 1,
) -> Iterator[ScoredAnswer]:
    """Answers are scored as they come, so that a faulty scorer fails early. The steps are for `trainer_state`."""
    while answers := list(itertools.islice(all_answers, _SCORED_TOGETHER)):
        results = rewards(answers, step, last_step) if rewards else [{} for _ in answers]
        for scorer in scorers:
            for scores, score in zip(results, scorer(answers, columns, step, last_step), strict=True):
                scores[scorer.name] = score
        yield from map(ScoredAnswer, answers, results)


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

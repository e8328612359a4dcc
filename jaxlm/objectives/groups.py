"""Samples a group of answers to each prompt of a step, scores them, and describes them for the logs."""

import collections
import functools
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxlm.config import Config
from jaxlm.config.sections import REWARD, Sampling
from jaxlm.data.prompts import Prompt
from jaxlm.files import as_json_values
from jaxlm.inference.answering import Answer
from jaxlm.inference.generation import stream_completions
from jaxlm.inference.scorers import Score
from jaxlm.models.base import LanguageModel
from jaxlm.parallel.hosts import gather_results, is_multihost
from jaxlm.tokenizer.base import Tokenizer

if TYPE_CHECKING:
    from jaxlm.training.run import Run

_KEPT_GROUPS = 8  # a resume and the mirror read the whole file

GROUP_METRICS = ("equal_groups", "cut_answers", "answer_tokens", "entropy")
"""What `summarize_groups` gives besides the rewards."""


class Sample(NamedTuple):
    """One answer. It holds only what JSON can, since the hosts exchange it."""

    ids: list[int]
    """The ids as they were drawn, with the end token."""
    text: str
    is_cut: bool
    entropy: float
    """The entropy of the distribution that each token was drawn from, summed over the tokens."""
    scores: dict[str, Score]


class Group(NamedTuple):
    prompt: Prompt
    samples: list[Sample]

    @property
    def rewards(self) -> np.ndarray:
        """NaN stands for an answer that no scorer has judged."""
        return np.array([sample.scores[REWARD] for sample in self.samples], float)

    @property
    def has_equal_rewards(self) -> bool:
        """Such a group teaches nothing, since no answer is better than another."""
        return len({sample.scores[REWARD] for sample in self.samples} - {None}) < 2


def sample_groups(run: "Run") -> list[Group]:
    """Returns the groups of the run's next step. Each host samples and scores its share, and all get the whole."""
    stage = run.stage
    rewards = stage.rewards
    assert rewards is not None
    size = stage.config.objective.group_size
    prompts = stage.next_prompts(run.progress)
    rows = [row for row in stage.local_rows if row < len(prompts)]  # the last step of the data may be short
    numbered = {row * size + member: prompts[row] for row in rows for member in range(size)}

    answer = functools.partial(_answer, run.model, run.tokenizer, numbered, stage.config, run.step)

    def sample_and_score() -> list[Sample]:
        answers = answer() if is_multihost() else run.interrupts.wait_for(answer)  # a host that fails must not wait
        with run.interrupts.immediate():  # Ctrl-C must end a reward function that hangs
            scores = rewards(answers, run.step, stage.config.train.steps) if answers else []
        return [
            Sample(completion.token_ids, completion.text, completion.finish_reason == "length", completion.entropy, one)
            for (_, completion), one in zip(answers, scores, strict=True)
        ]

    samples = [Sample(*fields) for of_host in gather_results(sample_and_score) for fields in of_host]
    return [Group(prompt, samples[row * size : (row + 1) * size]) for row, prompt in enumerate(prompts)]


def _answer(
    model: LanguageModel, tokenizer: Tokenizer, prompts: dict[int, Prompt], config: Config, step: int
) -> list[Answer]:
    """`prompts` has a prompt for each answer, by the answer's number in the whole step.

    That number, the step and the run's seed decide the draws. So a resume draws the same, on any number of hosts.
    """
    (seed,) = np.random.SeedSequence([config.train.seed, step]).generate_state(1).tolist()
    numbers_by_limit = collections.defaultdict(list)
    for number, prompt in prompts.items():
        room = config.row_length + 1 - len(prompt.ids)  # the last token is only a target
        numbers_by_limit[min(config.objective.sample_tokens, room)].append(number)

    completions = {}
    for limit, numbers in numbers_by_limit.items():
        sampling = Sampling(limit, config.objective.temperature, seed=seed)
        ids = [prompts[number].ids for number in numbers]
        end_ids = [prompts[number].end_ids for number in numbers]
        stream = stream_completions(
            model, tokenizer, ids, sampling, end_ids, copy_numbers=numbers, measure_entropy=True
        )
        for index, completion in stream:
            completions[numbers[index]] = completion
    return [Answer(prompt, completions[number]) for number, prompt in prompts.items()]


def summarize_groups(groups: Sequence[Group]) -> dict[str, float]:
    """Returns the means over a step, with the reward first. A reward that has judged no answer is NaN."""
    samples = [sample for group in groups for sample in group.samples]
    tokens = sum(len(sample.ids) for sample in samples)
    metrics = {}
    for name in samples[0].scores:
        judged = [score for sample in samples if (score := sample.scores[name]) is not None]
        metrics[name if name == REWARD else f"{REWARD}/{name}"] = statistics.fmean(judged or [np.nan])
    return metrics | {
        "equal_groups": statistics.fmean(group.has_equal_rewards for group in groups),
        "cut_answers": statistics.fmean(sample.is_cut for sample in samples),
        "answer_tokens": tokens / len(samples),
        "entropy": sum(sample.entropy for sample in samples) / tokens,
    }


def list_answers(groups: Sequence[Group], advantages: np.ndarray) -> list[dict[str, Any]]:
    """Returns the lines of rollouts.jsonl, for the first groups of a step."""
    lines = []
    for number, (group, of_group) in enumerate(zip(groups[:_KEPT_GROUPS], advantages, strict=False)):
        for sample, advantage in zip(group.samples, of_group, strict=True):
            scores = dict(sample.scores)
            lines.append(
                {
                    "group": number,
                    "prompt": as_json_values(group.prompt.content),
                    "answer": sample.text,
                    "reward": scores.pop(REWARD),
                    "scores": scores,
                    "advantage": float(advantage),
                    "tokens": len(sample.ids),
                    "cut": sample.is_cut,
                }
            )
    return lines

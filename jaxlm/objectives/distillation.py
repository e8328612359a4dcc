"""Trains a student to match a frozen teacher's distribution over each next token.

In on-policy distillation, some steps replace the data's answers by text that the student samples itself.
"""

import functools
import itertools
import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlm.config import Config
from jaxlm.convert.from_run import FrozenRef
from jaxlm.data.batch import Batch
from jaxlm.errors import UserError
from jaxlm.inference.generation import generate_ids
from jaxlm.kernels import divergence
from jaxlm.losses.sums import LossSums
from jaxlm.models.base import LanguageModel
from jaxlm.objectives.base import Objective, Rollout

if TYPE_CHECKING:
    from jaxlm.training.run import Run


class Distillation(Objective):
    settings = ("teacher", "mix", "temperature", "cross_entropy", "on_policy", "sample_tokens")
    tasks = ("text", "chat", "tokenized")

    def __call__(self, model: LanguageModel, batch: Batch, **frozen_models: LanguageModel) -> LossSums:
        """After a rollout, `batch.extras` is 1 for the rows that the student sampled. Those get no cross-entropy."""
        config = self.config
        is_from_data = 1 if batch.extras is None else 1 - batch.extras[:, None]
        cross_entropy_weights = jnp.ravel(batch.weights * is_from_data * config.cross_entropy)
        divergence_weights = jnp.ravel(batch.weights) - cross_entropy_weights
        labels = divergence.Labels(jnp.ravel(batch.targets), divergence_weights, cross_entropy_weights)
        settings = divergence.Settings(config.mix, config.temperature, config.cross_entropy > 0)
        teacher = jax.lax.stop_gradient(_forward(frozen_models["teacher"], batch._replace(seeds=None)))
        student = _forward(model, batch)
        with jax.named_scope("loss"):
            chunk = math.ceil(model.execution.loss_chunk / 2)  # each token has the logits of two models
            loss = divergence.chunked(student, teacher, labels, settings, chunk)
        return LossSums(loss, batch.weights.sum())

    def check(self, config: Config) -> None:
        if not self.config.teacher:
            raise UserError("--objective.kind distill needs a model to learn from. Name it with --objective.teacher.")
        super().check(config)

    @property
    def frozen_models(self) -> list[FrozenRef]:
        return [FrozenRef("teacher", str(self.config.teacher))]

    @property
    def rollout(self) -> Rollout | None:
        return self._make_rollout(self.config.on_policy) if self.config.on_policy else None

    def step_kinds(self) -> list[tuple[float, Rollout | None]]:
        on_policy = self.config.on_policy
        if not on_policy:
            return super().step_kinds()
        return [(on_policy, self._make_rollout(probability=1)), (1 - on_policy, self._make_rollout(probability=0))]

    def describe(self) -> str:
        names = {0.0: "forward KL", 1.0: "reverse KL"}
        name = names.get(self.config.mix, f"Jensen-Shannon at {self.config.mix:g}")
        return f"distill from {self.config.teacher}, {name}"

    def _make_rollout(self, probability: float) -> Rollout:
        return functools.partial(_sample_from_student, probability=probability, max_tokens=self.config.sample_tokens)


def _forward(model: LanguageModel, batch: Batch) -> divergence.Side:
    states = model.forward(batch).states
    return divergence.Side(states.reshape(-1, states.shape[-1]), model.head_arrays)


class _Prompt(NamedTuple):
    row: int
    ids: list[int]
    max_new_tokens: int


def _sample_from_student(run: "Run", batch: Batch, probability: float, max_tokens: int) -> Batch:
    """With this probability, replaces the batch's answers by the student's samples.

    The run's seed and the step decide all random draws, so a resumed run draws the same.
    """
    config = run.stage.config
    rows = len(batch.tokens)
    random = np.random.default_rng([config.train.seed, run.step])
    if random.random() >= probability:
        return batch._replace(extras=np.zeros(rows, np.int32))

    find_prompts = _prompts_from_chats if config.data.task == "chat" else _prompts_from_text
    prompts = []
    for row in range(rows):
        prompts += find_prompts(batch, row, max_tokens)
    samples = generate_ids(
        run.model,
        [prompt.ids for prompt in prompts],
        max_new_tokens=max((prompt.max_new_tokens for prompt in prompts), default=1),
        temperature=1,
        seed=int(random.integers(2**32)),
    )
    return _pack_samples(batch, prompts, samples)._replace(extras=np.ones(rows, np.int32))


def _prompts_from_text(batch: Batch, row: int, max_tokens: int) -> list[_Prompt]:
    """Cuts off the end of a row, at most half of it, for the student to write.

    If the row's documents are masked from each other, the prompt holds only the document that is cut.
    """
    length = int(batch.weights[row].sum())
    if not length:
        return []
    new_tokens = min(max_tokens, math.ceil(length / 2))
    end = length + 1 - new_tokens
    start = 0 if batch.positions is None else end - 1 - batch.positions[row, end - 1]
    return [_Prompt(row, batch.tokens[row, start:end].tolist(), new_tokens)]


def _prompts_from_chats(batch: Batch, row: int, max_tokens: int) -> list[_Prompt]:
    """Cuts off the last answer of each conversation in a row.

    A sample may be as long as the answer that it replaces, plus an equal share of the row's padding.
    """
    tokens = batch.tokens[row]
    supervised = batch.weights[row] > 0
    if not supervised.any():
        return []
    length = np.flatnonzero(supervised)[-1] + 1
    starts = [0] if batch.positions is None else np.flatnonzero(batch.positions[row, :length] == 0).tolist()
    padding_each = (len(tokens) - length) // len(starts)
    prompts = []
    for start, stop in itertools.pairwise([*starts, length]):
        # The prompt's last token is the one whose target is the first token of the last answer.
        last = start + max(np.flatnonzero(~supervised[start:stop]), default=-1) + 1
        new_tokens = int(min(stop - last + padding_each, max_tokens))
        prompts.append(_Prompt(row, tokens[start : last + 1].tolist(), new_tokens))
    return prompts


def _pack_samples(original: Batch, prompts: list[_Prompt], samples: list[list[int]]) -> Batch:
    """Makes a batch of the original's shape, with each prompt and its sample in the row that the prompt came from."""
    shape = original.tokens.shape
    tokens, targets, positions, segment_ids = np.zeros((4, *shape), np.int32)
    weights = np.zeros(shape, np.float32)
    filled = [0] * len(tokens)
    for segment, (prompt, sample) in enumerate(zip(prompts, samples, strict=True), start=1):
        ids = prompt.ids + sample[: prompt.max_new_tokens]
        length = len(ids) - 1
        place = np.s_[prompt.row, filled[prompt.row] : filled[prompt.row] + length]
        filled[prompt.row] += length
        tokens[place] = ids[:-1]
        targets[place] = ids[1:]
        positions[place] = range(length)
        segment_ids[place] = segment
        weights[place] = np.arange(1, len(ids)) >= len(prompt.ids)
    if original.positions is None:
        return Batch(tokens, targets, weights)
    return Batch(tokens, targets, weights, positions=positions, segment_ids=segment_ids)

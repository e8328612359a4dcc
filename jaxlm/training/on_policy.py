"""Distillation on what the student writes itself, in the place of the data's answers."""

import itertools
from typing import NamedTuple

import numpy as np

from jaxlm.data.batch import Batch
from jaxlm.inference.generation import generate_ids
from jaxlm.objectives.distillation import Distillation
from jaxlm.training.run import Run


class _Prompt(NamedTuple):
    row: int
    ids: list[int]
    room: int
    """The most tokens that may follow it."""


class OnPolicyDistillation(Distillation):
    def rollout(self, run: Run, batch: Batch) -> Batch:
        """Whether a step samples, and what it draws, follow from the seed and the step."""
        settings, rows = run.stage.config, len(batch.tokens)
        random = np.random.default_rng([settings.train.seed, run.step])
        if random.random() >= self.config.on_policy:
            return batch._replace(extras=np.zeros(rows, np.int32))
        cut = _cut_chats if settings.data.task == "chat" else _cut_text
        prompts = [prompt for row in range(rows) for prompt in cut(batch, row, self.config.sample_tokens)]
        longest, seed = max((prompt.room for prompt in prompts), default=1), int(random.integers(2**32))
        samples = generate_ids(run.model, [x.ids for x in prompts], max_new_tokens=longest, temperature=1, seed=seed)
        return _fill(batch, prompts, samples)._replace(extras=np.ones(rows, np.int32))


def _cut_text(batch: Batch, row: int, most: int) -> list[_Prompt]:
    """The sample takes the row's end, and no more than half of it. A masked row keeps only that document."""
    length = int(batch.weights[row].sum())
    room = min(most, -(-length // 2))
    end = length + 1 - room
    start = 0 if batch.positions is None else end - 1 - batch.positions[row, end - 1]
    return [_Prompt(row, batch.tokens[row, start:end].tolist(), room)] if length else []


def _cut_chats(batch: Batch, row: int, most: int) -> list[_Prompt]:
    """Each conversation up to its last answer. It has that answer's room, and a share of the row's padding."""
    tokens, supervised = batch.tokens[row], batch.weights[row] > 0
    if not supervised.any():
        return []
    length = np.flatnonzero(supervised)[-1] + 1
    starts = [0] if batch.positions is None else np.flatnonzero(batch.positions[row, :length] == 0).tolist()
    prompts, spare = [], (len(tokens) - length) // len(starts)
    for start, stop in itertools.pairwise([*starts, length]):
        last = start + max(np.flatnonzero(~supervised[start:stop]), default=-1) + 1  # its target opens the answer
        prompts.append(_Prompt(row, tokens[start : last + 1].tolist(), int(min(stop - last + spare, most))))
    return prompts


def _fill(like: Batch, prompts: list[_Prompt], samples: list[list[int]]) -> Batch:
    tokens, targets, positions, segment_ids = np.zeros((4, *like.tokens.shape), np.int32)
    weights, ends = np.zeros(tokens.shape, np.float32), [0] * len(tokens)
    for number, ((row, prompt, room), sample) in enumerate(zip(prompts, samples, strict=True), start=1):
        ids = prompt + sample[:room]
        at = np.s_[row, ends[row] : ends[row] + len(ids) - 1]
        ends[row] += len(ids) - 1
        tokens[at], targets[at], positions[at], segment_ids[at] = ids[:-1], ids[1:], range(len(ids) - 1), number
        weights[at] = np.arange(1, len(ids)) >= len(prompt)
    batch = Batch(tokens, targets, weights)
    return batch if like.positions is None else batch._replace(positions=positions, segment_ids=segment_ids)

"""What the model trains on."""

from typing import Any, NamedTuple

import numpy as np

ByRow = Any
"""A NumPy array on the host, and a JAX array inside the step."""


class Batch(NamedTuple):
    """Arrays of shape [rows, time]. Positions and segment ids are None when attention spans the whole row."""

    tokens: ByRow
    targets: ByRow = None
    weights: ByRow = None
    """Of each target in the loss: 0 for padding and for what is not supervised."""
    positions: ByRow = None
    segment_ids: ByRow = None
    choices: ByRow = None
    """[rows, labels]: for labelled texts, the token of each label."""
    seeds: ByRow = None
    """[rows, 2]: random bits that follow from the run's seed, the step and the row. None outside training."""
    extras: ByRow = None
    """Whatever an objective's `rollout` adds: arrays with a leading axis of rows, alone or in a dict."""

    def with_seeds(self, seed: int, step: int, first_row: int = 0) -> "Batch":
        seeds = np.random.SeedSequence([seed, step]).generate_state(2 * (first_row + len(self.tokens)))
        return self._replace(seeds=seeds.reshape(-1, 2)[first_row:])


def pack(spans: list[np.ndarray], seq_len: int, eos_id: int, mask_documents: bool) -> Batch:
    """One row for each span of up to `seq_len + 1` tokens. What a span leaves empty has weight 0."""
    grid = np.full((len(spans), seq_len + 1), eos_id, np.int32)
    for row, span in zip(grid, spans, strict=True):
        row[: len(span)] = span
    time = np.arange(seq_len, dtype=np.int32)
    weights = (time + 1 < np.array([len(span) for span in spans])[:, None]).astype(np.float32)
    batch = Batch(grid[:, :-1], grid[:, 1:], weights)
    if not mask_documents:
        return batch
    starts = np.pad(batch.tokens[:, :-1] == eos_id, ((0, 0), (1, 0)))
    positions = time - np.maximum.accumulate(time * starts, axis=1)
    return batch._replace(positions=positions, segment_ids=starts.cumsum(axis=1, dtype=np.int32))

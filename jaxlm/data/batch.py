"""The batch that a model trains on, and how rows of running text become one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

ByRow = Any
"""An array whose first axis is the batch's rows: a NumPy array on the host, and a JAX array inside the step."""

MAX_BRANCHES = 8
"""The most answers that can share a prompt in a packed row."""


class Batch(NamedTuple):
    """A batch of token sequences.

    `tokens`, `targets` (the next tokens) and `weights` (the loss mask) are [rows, time]. So are `positions` and
    `segment_ids`, which gives each token's document; both are None when attention spans the whole row. `seeds` has
    random bits for each row, and `extras` is for your own arrays. jaxlm fills `choices` with the labels' tokens in
    classification, and `branch_ids` when answers share a prompt.
    """

    tokens: ByRow
    targets: ByRow = None
    weights: ByRow = None
    """The weight of each target in the loss. It is 0 for padding and for tokens that are not supervised."""
    positions: ByRow = None
    segment_ids: ByRow = None
    choices: ByRow = None
    """[rows, labels]: for classification, the token that stands for each label."""
    seeds: ByRow = None
    """[rows, 2]: random bits that depend only on the run's seed, the step and the row. None outside training."""
    extras: ByRow = None
    """Whatever an objective's `rollout` adds: one array with a leading axis of rows, or a dict of such arrays."""

    branch_ids: ByRow = None
    """0 on a shared prompt, and 1, 2 and so on for its answers. In a preference pair, 1 is the chosen answer."""

    def with_seeds(self, seed: int, step: int, first_row: int = 0) -> "Batch":
        """Returns the batch with its `seeds`. `first_row` is where this host's rows begin in the global batch."""
        row_count = first_row + len(self.tokens)
        seeds = np.random.SeedSequence([seed, step]).generate_state(2 * row_count).reshape(row_count, 2)
        return self._replace(seeds=seeds[first_row:])


def map_arrays(function: Callable[[np.ndarray], np.ndarray], batch: Batch) -> Batch:
    """Applies a function to each array that the batch has."""
    return Batch._make(None if array is None else function(array) for array in batch)


def pack(spans: list[np.ndarray], seq_len: int, eos_id: int, mask_documents: bool) -> Batch:
    """Makes a batch with one row for each span of up to `seq_len + 1` tokens. Short spans are padded, with weight 0."""
    grid = np.full((len(spans), seq_len + 1), eos_id, np.int32)
    for row, span in zip(grid, spans, strict=True):
        row[: len(span)] = span
    lengths = np.array([len(span) for span in spans])
    time = np.arange(seq_len, dtype=np.int32)
    weights = (time + 1 < lengths[:, None]).astype(np.float32)
    batch = Batch(tokens=grid[:, :-1], targets=grid[:, 1:], weights=weights)
    if not mask_documents:
        return batch

    starts_document = np.pad(batch.tokens[:, :-1] == eos_id, ((0, 0), (1, 0)))  # true after each end token
    document_start = np.maximum.accumulate(np.where(starts_document, time, 0), axis=1)
    segment_ids = starts_document.cumsum(axis=1, dtype=np.int32)
    return batch._replace(positions=time - document_start, segment_ids=segment_ids)

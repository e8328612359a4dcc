"""Scores given continuations of prompts, such as the choices of a multiple-choice question.

The choices of one question become one segment of a packed row. The tokens with which they all begin are computed once,
and the rest of each choice is a branch, as `kernels/masks.py` describes.
"""

import collections
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxlm.console import track
from jaxlm.data.batch import MAX_BRANCHES, Batch
from jaxlm.data.tasks.example_rows import pack_best_fit
from jaxlm.inference.scoring import scoring_batch_size
from jaxlm.inference.slots import next_power_of_two, round_up_length
from jaxlm.kernels.cross_entropy import scan_chunks
from jaxlm.models.base import LanguageModel

_PACKED_WIDTH = 256  # most questions fit, so they share one compiled program


class Continuation(NamedTuple):
    ids: list[int]
    """The prompt and the continuation together."""
    length: int
    """The number of tokens at the end that are scored."""


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool
    """Whether greedy decoding would give the continuation."""


class _Segment(NamedTuple):
    """Each array has an entry for each token."""

    tokens: np.ndarray
    targets: np.ndarray
    positions: np.ndarray
    branch_ids: np.ndarray
    scored: dict[int, np.ndarray]
    """For each continuation, by its index, the places in the segment whose targets it consists of."""


def score_continuations(model: LanguageModel, continuations: Sequence[Continuation]) -> list[Likelihood]:
    packs = model.takes_branches
    if packs:
        groups = list(_group_by_prompt(continuations, model))
    else:
        groups = [{index: continuation} for index, continuation in enumerate(continuations)]

    segments_by_width = collections.defaultdict(list)
    for group in groups:
        segment = _make_segment(group)
        if packs:
            width = max(next_power_of_two(len(segment.tokens)), _PACKED_WIDTH)
        else:
            width = min(round_up_length(len(segment.tokens)), model.context)
        segments_by_width[width].append(segment)

    batches = []
    for width, segments in segments_by_width.items():
        rows = _pack_rows(segments, width) if packs else [[segment] for segment in segments]
        size = min(scoring_batch_size(model, width), len(rows))
        batches += [(rows[first : first + size], (size, width)) for first in range(0, len(rows), size)]

    results: dict[int, Likelihood] = {}
    for rows, shape in track(batches, "log-likelihood"):
        results |= _score_rows(model, rows, shape, packs)
    return [results[index] for index in range(len(continuations))]


def _group_by_prompt(continuations: Sequence[Continuation], model: LanguageModel) -> Iterator[dict[int, Continuation]]:
    """A group is limited by the number of branches, and by the model's `sharing_limit`."""
    by_prompt: dict[tuple[int, ...], dict[int, Continuation]] = collections.defaultdict(dict)
    for index, continuation in enumerate(continuations):
        ids, length = continuation
        by_prompt[tuple(ids[: len(ids) - length])][index] = continuation

    max_tokens = model.sharing_limit or model.context
    for prompt, same_prompt in by_prompt.items():
        group: dict[int, Continuation] = {}
        for index, continuation in same_prompt.items():
            tokens = len(prompt) + continuation.length + sum(other.length for other in group.values())
            if group and (len(group) == MAX_BRANCHES or tokens > max_tokens):
                yield group
                group = {}
            group[index] = continuation
        yield group


def _make_segment(group: dict[int, Continuation]) -> _Segment:
    """A token is shared if it is the same in all continuations, and so is its target."""
    all_ids = [continuation.ids for continuation in group.values()]
    shared = len(commonprefix(all_ids)) - 1  # noqa: RUF071 - these are lists of ids, and not paths
    tokens = all_ids[0][:shared]
    targets = all_ids[0][1 : shared + 1]
    positions = list(range(shared))
    branch_ids = [0] * shared
    scored = {}
    for branch_id, (index, (ids, length)) in enumerate(group.items(), start=1):
        own_positions = range(shared, len(ids) - 1)
        places = np.concatenate([np.arange(shared), len(tokens) + np.arange(len(own_positions))])
        scored[index] = places[len(places) - length :]
        tokens += ids[shared:-1]
        targets += ids[shared + 1 :]
        positions += own_positions
        branch_ids += [branch_id] * len(own_positions)
    return _Segment(np.array(tokens), np.array(targets), np.array(positions), np.array(branch_ids), scored)


def _pack_rows(segments: list[_Segment], width: int) -> list[list[_Segment]]:
    longest_first = sorted(segments, key=lambda segment: -len(segment.tokens))
    lengths = np.array([len(segment.tokens) for segment in longest_first])
    rows = collections.defaultdict(list)
    for segment, row in zip(longest_first, pack_best_fit(lengths, width), strict=True):
        rows[row].append(segment)
    return list(rows.values())


def _score_rows(
    model: LanguageModel, rows: list[list[_Segment]], shape: tuple[int, int], packs: bool
) -> dict[int, Likelihood]:
    tokens, targets, positions, segment_ids, branch_ids = np.zeros((5, *shape), np.int32)
    weights = np.zeros(shape, np.float32)
    scored = {}
    for row, segments in enumerate(rows):
        start = 0
        for segment_id, segment in enumerate(segments, start=1):
            place = np.s_[row, start : start + len(segment.tokens)]
            tokens[place] = segment.tokens
            targets[place] = segment.targets
            positions[place] = segment.positions
            segment_ids[place] = segment_id
            branch_ids[place] = segment.branch_ids
            for index, places in segment.scored.items():
                scored[index] = (row, start + places)
                weights[scored[index]] = 1
            start += len(segment.tokens)

    batch = Batch(tokens, targets, weights)
    if packs:
        batch = batch._replace(positions=positions, segment_ids=segment_ids, branch_ids=branch_ids)
    states = _final_states(model, batch) if model.runs_layer_by_layer else jax.jit(_final_states)(model, batch)
    log_probs, is_greedy = jax.device_get(_score_tokens(model, states, batch))
    model.require_no_overflow(log_probs)
    return {
        index: Likelihood(float(log_probs[place].sum(dtype=np.float64)), bool(is_greedy[place].all()))
        for index, place in scored.items()
    }


def _final_states(model: LanguageModel, batch: Batch) -> Float[Array, "rows time embed"]:
    return model.forward(batch).states


@jax.jit
def _score_tokens(
    model: LanguageModel, states: Float[Array, "rows time embed"], batch: Batch
) -> tuple[Float[Array, "rows time"], Bool[Array, "rows time"]]:
    """Returns the log-probability of each target that has a weight, and whether it is the likeliest token."""

    def score_chunk(_: None, arrays: tuple[Array, Array]) -> tuple[None, tuple[Array, Array]]:
        states, targets = arrays
        logits = model.head(states)  # [tokens, vocab]
        target_logits = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
        return None, (target_logits - jax.nn.logsumexp(logits, axis=1), logits.argmax(1) == targets)

    states = states.reshape(batch.tokens.size, -1)
    wanted = batch.weights.ravel() != 0
    _, (log_probs, is_greedy) = scan_chunks(
        score_chunk, None, (states, batch.targets.ravel()), model.execution.loss_chunk, wanted
    )
    return log_probs.reshape(batch.tokens.shape), is_greedy.reshape(batch.tokens.shape)

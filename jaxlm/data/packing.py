"""Packs a batch of preference pairs, labelled texts or sampled answers into few rows, so that little is padding.

`train.batch_size` counts pairs or texts, and a corpus gives each a padded row of its own. Packing changes only where
the tokens of one step lie, so the loss is the same. A pair becomes one segment, with its prompt once:

    tokens       the prompt   chosen answer   rejected answer   next prompt ...
    segment_ids  1  1  1      1  1            1  1  1           2  2
    branch_ids   0  0  0      1  1            2  2  2           0  0
    positions    0  1  2      3  4            3  4  5           0  1

A packed batch has the shape [micro-batches, rows, time]. It always has room for the worst case, and the step skips the
empty micro-batches. So one compiled program serves batches with any number of tokens.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxlm.data.batch import MAX_BRANCHES, Batch, map_arrays
from jaxlm.data.tasks.example_rows import pack_best_fit

_WIDTH_MULTIPLE = 64
_WIDTH_RATIO = 1.15  # between one candidate for the width and the next
_SAMPLED_RECORDS = 2048
_MIN_SAMPLED_BATCHES = 4
_MAX_SAMPLED_BATCHES = 64


class Layout(NamedTuple):
    """The shape of one device's micro-batch. Each layout is compiled separately."""

    rows: int
    width: int


class _Segment(NamedTuple):
    """One record. Its arrays have an entry for each token, which says where the token is in the padded batch."""

    rows: np.ndarray
    positions: np.ndarray
    branch_ids: np.ndarray


@dataclass(frozen=True)
class Packer:
    sides: int
    """The rows that a record has in a padded batch: 2 for a pair, and otherwise 1."""
    devices: int
    widest: int
    """The length that no record exceeds, with all its sides."""
    layouts: tuple[Layout, ...]
    """The narrowest comes first. A batch takes the cheapest that holds its records, or else rows of `widest`."""
    sharing_limit: int | None = None
    """A pair with more tokens than this, such as the model's sliding window, does not share its prompt."""
    overhead: int = 0
    """The fixed cost of a micro-batch, such as adding up its gradients, as a number of tokens."""

    def pack(self, batch: Batch) -> Batch:
        """Returns [micro-batches, rows, time] arrays. Each device's share has its empty micro-batches at the end."""
        segments, rows, layout = self._arrange(batch)
        # Rows go to the devices in turn, so that all finish at the same time.
        rows_per_device = layout.rows * math.ceil(self._most_rows(batch) / (self.devices * layout.rows))
        turn, device = np.divmod(rows, self.devices)
        packed = _fill_rows(batch, segments, device * rows_per_device + turn, self.devices * rows_per_device, layout)
        if self.sides == 1:
            packed = packed._replace(branch_ids=None)
        return map_arrays(lambda x: x.reshape(-1, layout.rows, *x.shape[1:]), packed)

    def micro_batches(self, packed: Batch) -> Iterator[Batch]:
        """Yields [rows, time] batches, each with one micro-batch for every device, until the rest is empty."""
        turns = len(packed.tokens) // self.devices
        for turn in range(turns):
            of_each_device = map_arrays(operator.itemgetter(slice(turn, None, turns)), packed)
            if of_each_device.segment_ids.any():
                yield map_arrays(np.concatenate, of_each_device)

    def tuned(self, lengths: np.ndarray, batch_size: int, max_tokens: int, compile_cost: float) -> "Packer":
        """Returns a packer with the one or two layouts that make an epoch cheapest, found by trying random batches.

        Args:
            lengths: The tokens of each record of the training data, once it is packed.
            batch_size: The records in a step.
            max_tokens: The size beyond which a micro-batch gets no more rows.
            compile_cost: The time to compile one more layout, as a number of tokens.
        """
        batch_count = min(max(_SAMPLED_RECORDS // batch_size, _MIN_SAMPLED_BATCHES), _MAX_SAMPLED_BATCHES)
        batches = np.random.default_rng(0).choice(lengths, (batch_count, batch_size))
        costs = {}
        for width in _list_widths(self.widest):
            row_counts = [_count_rows(batch, width) for batch in batches]
            most_rows = max(min(max_tokens // width, math.ceil(batch_size / self.devices)), 1)
            for exponent in range(most_rows.bit_length()):
                layout = Layout(2**exponent, width)
                costs[layout] = np.array([self._cost(layout, row_count) for row_count in row_counts])

        def cost_of_epoch(layouts: tuple[Layout, ...]) -> float:
            cost_of_step = np.min([costs[layout] for layout in layouts], axis=0).mean()
            return cost_of_step * len(lengths) / batch_size + compile_cost * len(layouts)

        best = min([*itertools.combinations(costs, 1), *itertools.combinations(costs, 2)], key=cost_of_epoch)
        return dataclasses.replace(self, layouts=best)

    def _most_rows(self, batch: Batch) -> int:
        return len(batch.tokens) // self.sides

    def _arrange(self, batch: Batch) -> tuple[list[_Segment], np.ndarray, Layout]:
        """Returns the segments, the packed row of each, and the layout."""
        segments = []
        for first in range(0, len(batch.tokens), self.sides):
            rows = range(first, first + self.sides)
            lengths = [_find_length(batch, row) for row in rows]
            if any(lengths):
                segments.append(_make_segment(rows, lengths, self._count_shared(batch, rows, lengths)))
        sizes = np.array([len(segment.rows) for segment in segments], int)
        layout = self._choose_layout(sizes)
        return segments, _assign_rows(sizes, layout.width), layout

    def _choose_layout(self, lengths: np.ndarray) -> Layout:
        wide_enough = [layout for layout in self.layouts if layout.width >= lengths.max(initial=0)]
        if not wide_enough:
            return Layout(1, self.widest)
        return min(wide_enough, key=lambda layout: self._cost(layout, _count_rows(lengths, layout.width)))

    def _cost(self, layout: Layout, row_count: float) -> float:
        """The tokens that each device computes for a batch that fills so many rows."""
        return np.ceil(row_count / (self.devices * layout.rows)) * (layout.rows * layout.width + self.overhead)

    def _count_shared(self, batch: Batch, rows: range, lengths: list[int]) -> int:
        """The prompt's last token is not shared, since it has another target in each answer."""
        if self.sides == 1:
            return 0
        chosen, rejected = rows
        differs = batch.tokens[chosen] != batch.tokens[rejected]
        has_target = (batch.weights[chosen] != 0) | (batch.weights[rejected] != 0)
        shared = int((differs | has_target).argmax())
        if self.sharing_limit is not None and sum(lengths) - shared > self.sharing_limit:
            return 0
        return shared


@dataclass(frozen=True)
class GroupPacker(Packer):
    """Packs groups of sampled answers, with `sides` answers to each prompt. It has a single layout.

    A whole group would make a very wide row. So a group may be split over several rows, each with a copy of the prompt.
    """

    def _most_rows(self, batch: Batch) -> int:
        return len(batch.tokens)

    def _arrange(self, batch: Batch) -> tuple[list[_Segment], np.ndarray, Layout]:
        (layout,) = self.layouts
        lengths = np.array([_find_length(batch, row) for row in range(len(batch.tokens))])
        free = np.full(len(batch.tokens), layout.width)  # in each packed row
        segments = []
        packed_rows = []
        for group in np.arange(len(lengths)).reshape(-1, self.sides):
            waiting = sorted(group[lengths[group] > 0].tolist(), key=lambda row: -lengths[row])
            while waiting:
                # The longest answer goes into the first row with room for it, and takes others with it that fit.
                packed_row = int((free >= lengths[waiting[0]]).argmax())
                room = min(free[packed_row], self.sharing_limit or layout.width)
                shared = int((batch.weights[waiting[0]] != 0).argmax())
                answers = [waiting.pop(0)]
                size = lengths[answers[0]]
                for row in list(waiting):
                    if len(answers) < MAX_BRANCHES and size + lengths[row] - shared <= room:
                        waiting.remove(row)
                        answers.append(row)
                        size += lengths[row] - shared
                free[packed_row] -= size
                segments.append(_make_segment(answers, lengths[answers].tolist(), shared))
                packed_rows.append(packed_row)
        return segments, np.array(packed_rows, int), layout


def _find_length(batch: Batch, row: int) -> int:
    """Whatever follows a row's last target is padding."""
    return int(np.flatnonzero(batch.weights[row]).max(initial=-1)) + 1


def _make_segment(rows: Sequence[int], lengths: list[int], shared: int) -> _Segment:
    """Joins rows that begin with the same `shared` tokens. The rest of each row becomes a branch."""
    parts = [np.arange(shared)] + [np.arange(shared, length) for length in lengths]
    branch_ids = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    return _Segment(np.array(rows)[np.maximum(branch_ids - 1, 0)], np.concatenate(parts), branch_ids)


def _list_widths(widest: int) -> list[int]:
    widths = []
    width = _WIDTH_MULTIPLE
    while width < widest:
        widths.append(width)
        width = _WIDTH_MULTIPLE * math.ceil(width * _WIDTH_RATIO / _WIDTH_MULTIPLE)
    return [*widths, widest]


def _assign_rows(lengths: np.ndarray, width: int) -> np.ndarray:
    """Returns the row of each record. The longest are placed first, and the short ones fill the gaps."""
    longest_first = np.argsort(-lengths, kind="stable")
    return pack_best_fit(lengths[longest_first], width)[np.argsort(longest_first)]


def _count_rows(lengths: np.ndarray, width: int) -> float:
    """Returns the rows that the records fill, or infinity if one of them is too long for a row."""
    if lengths.max(initial=0) > width:
        return math.inf
    return _assign_rows(lengths, width).max(initial=-1) + 1


def _fill_rows(batch: Batch, segments: Sequence[_Segment], rows: np.ndarray, row_count: int, layout: Layout) -> Batch:
    """Copies each segment's tokens from the padded batch to the end of what its row holds so far."""
    sources, positions, segment_ids, branch_ids = np.zeros((4, row_count, layout.width), np.int32)
    ends = np.zeros(row_count, int)
    for segment, row in zip(segments, rows, strict=True):
        place = np.s_[row, ends[row] : ends[row] + len(segment.rows)]
        ends[row] += len(segment.rows)
        sources[place] = segment.rows
        positions[place] = segment.positions
        segment_ids[place] = segment_ids[row].max() + 1
        branch_ids[place] = segment.branch_ids

    def for_each_token(array: np.ndarray) -> np.ndarray:
        return np.where(segment_ids > 0, array[sources, positions], 0).astype(array.dtype)

    def for_each_row(array: np.ndarray) -> np.ndarray:
        return array[sources[:, 0]]

    by_token = map_arrays(for_each_token, Batch(batch.tokens, batch.targets, batch.weights, extras=batch.extras))
    by_row = map_arrays(for_each_row, Batch(None, choices=batch.choices, seeds=batch.seeds))
    return by_token._replace(
        positions=positions, segment_ids=segment_ids, branch_ids=branch_ids, choices=by_row.choices, seeds=by_row.seeds
    )

"""Decides which row comes at which position: a seeded shuffle, and the interleaving of weighted sources.

Both are plain arithmetic, so the row at any position is found at once, and no library upgrade can change the order.
A checkpoint stores only a position, so a change here would change the data of every resumed run.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MIXTURE_PERIOD = 10_000
_MASK_64_BITS = 2**64 - 1


class SourceOrder(NamedTuple):
    """What decides the order of a training source's rows. All but the weight is fixed when a run first reads it.

    Checkpoints store these fields as a list, in this order.
    """

    fingerprint: str = ""
    """A hash of the source's content, and of the settings that cut it into rows."""
    weight: float = 1
    number: int = 0
    """Seeds the shuffle together with the run's seed, so that each source is shuffled differently."""
    share: float = 1
    """The source's fraction of `data.shuffle_window`."""
    shard_seed: int | None = None
    """The seed that shuffles the source's files. With None, they are read in the order of their names."""


def shuffle_key(*seeds: int) -> int:
    """Hashes some integers into a 64-bit key for `permute`."""
    return int.from_bytes(hashlib.sha256(repr(seeds).encode()).digest()[:8], "little")


def permute(index: int, count: int, key: int) -> int:
    """Returns item `index` of a random permutation of `range(count)`, without building the permutation.

    A Feistel network permutes a range whose size is a power of four. It is repeated until the result is below `count`.
    """
    half_bits = _count_half_bits(count)
    while True:
        index = _feistel(index, half_bits, key)
        if index < count:
            return index


def permute_many(indices: np.ndarray, count: int, key: int) -> np.ndarray:
    """Applies `permute` to each element of an array."""
    half_bits = _count_half_bits(count)
    result = indices.astype(np.uint64)
    pending = np.arange(len(indices))
    while pending.size:
        result[pending] = _feistel(result[pending], half_bits, key)
        pending = pending[result[pending] >= count]
    return result.astype(np.int64)


def shuffled(items: Sequence[Any], key: int) -> list[Any]:
    """Returns the items in the order that `permute` gives."""
    return [items[permute(index, len(items), key)] for index in range(len(items))]


def _count_half_bits(count: int) -> int:
    return max(((count - 1).bit_length() + 1) // 2, 2)


def _feistel(index: Any, half_bits: int, key: int) -> Any:
    """Permutes the integers of `2 * half_bits` bits. `index` is a Python integer or an array of uint64."""
    left = index >> half_bits
    right = index & ((1 << half_bits) - 1)
    for round_number in range(6):
        mixed = ((key ^ ((right << 3) | round_number)) * 0x9E3779B97F4A7C15) & _MASK_64_BITS
        mixed = ((mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9) & _MASK_64_BITS
        left, right = right, left ^ (mixed >> (64 - half_bits))
    return (left << half_bits) | right


class Mixture:
    """Interleaves weighted sources evenly. With weights 3 and 1, the sources come as 0, 0, 1, 0, 0, 0, 1, 0, ...

    The pattern repeats after about 10,000 rows, and every source has at least one row in it.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.divide(weights, sum(weights) or 1)
        self._rows_per_period = np.maximum(np.rint(shares * _MIXTURE_PERIOD), 1).astype(int).tolist()
        slots = []
        for source, row_count in enumerate(self._rows_per_period):
            for row in range(row_count):
                time = (row + 0.5) / row_count  # spreads the source's rows evenly over the period
                slots.append((time, source, row))
        self._pattern = [(source, row) for _, source, row in sorted(slots)]

    def locate(self, position: int) -> tuple[int, int]:
        """Returns which source has the row at this position, and how many rows that source has given before."""
        period, offset = divmod(position, len(self._pattern))
        source, row = self._pattern[offset]
        return source, period * self._rows_per_period[source] + row

    def counts(self, positions: int) -> list[int]:
        """Returns how many of the first `positions` rows come from each source."""
        periods, offset = divmod(positions, len(self._pattern))
        counts = [periods * row_count for row_count in self._rows_per_period]
        for source, _ in self._pattern[:offset]:
            counts[source] += 1
        return counts

"""Which row comes when. Pure arithmetic, so any position is found at once, and no library's version can move it."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MIXTURE_PERIOD = 10_000
_64_BITS = 2**64 - 1


class SourceOrder(NamedTuple):
    """What decides a training source's rows and their order. All but the weight is fixed when a run first reads it."""

    fingerprint: str = ""
    """Of its content, and of how that is cut into rows."""
    weight: float = 1
    number: int = 0
    """Gives it a shuffle of its own."""
    share: float = 1
    """Of the shuffle window."""
    shard_seed: int | None = None
    """None: its files come in the order of their names."""


def key_of(*parts: int) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def permute(index: int, count: int, key: int) -> int:
    """Item `index` of a random permutation of `range(count)`: a Feistel network, applied until it lands in range."""
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    while True:
        index = _feistel(index, bits, key)
        if index < count:
            return index


def permute_many(indices: np.ndarray, count: int, key: int) -> np.ndarray:
    """`permute` of each."""
    bits = max(((count - 1).bit_length() + 1) // 2, 2)
    result, waiting = indices.astype(np.uint64), np.arange(len(indices))
    while waiting.size:
        result[waiting] = _feistel(result[waiting], bits, key)
        waiting = waiting[result[waiting] >= count]
    return result.astype(np.int64)


def _feistel(index: Any, bits: int, key: int) -> Any:
    """For an integer, or an array of uint64."""
    left, right = index >> bits, index & (1 << bits) - 1
    for turn in range(6):
        mixed = (key ^ (right << 3 | turn)) * 0x9E3779B97F4A7C15 & _64_BITS
        mixed = (mixed ^ mixed >> 32) * 0xBF58476D1CE4E5B9 & _64_BITS
        left, right = right, left ^ mixed >> (64 - bits)
    return left << bits | right


class Mixture:
    """Interleaves sources evenly, in a pattern that repeats and gives each its share of the rows."""

    def __init__(self, weights: Sequence[float]) -> None:
        quotas = np.maximum(np.rint(np.divide(weights, sum(weights) or 1) * _MIXTURE_PERIOD), 1).astype(int).tolist()
        turns = ((turn + 0.5, source, turn) for source, quota in enumerate(quotas) for turn in range(quota))
        self._pattern = [entry[1:] for entry in sorted(turns, key=lambda entry: entry[0] / quotas[entry[1]])]
        self._quotas = quotas

    def locate(self, position: int) -> tuple[int, int]:
        """The source at this position, and how many rows it has given before."""
        period, offset = divmod(position, len(self._pattern))
        source, turn = self._pattern[offset]
        return source, period * self._quotas[source] + turn

    def counts(self, positions: int) -> list[int]:
        """How many of the first `positions` rows each source gives."""
        periods, offset = divmod(positions, len(self._pattern))
        counts = [periods * quota for quota in self._quotas]
        for source, _ in self._pattern[:offset]:
            counts[source] += 1
        return counts

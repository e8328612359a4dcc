"""A stretch of a token stream, cut into rows so that each token is a target exactly once."""

from dataclasses import dataclass

import numpy as np

from jaxlm.data.order import key_of, permuted
from jaxlm.data.stream import ALL, TokenStream


@dataclass(frozen=True)
class Rows:
    stream: TokenStream
    seq_len: int
    end_id: int
    start: int = 0
    stop: int = ALL

    def count(self, limit: int = ALL) -> int:
        """The number of rows, or `limit` if there are more. The last row may be short."""
        return -(-(self.stream.length(self._offset(limit)) - self.start) // self.seq_len)

    def span(self, row: int) -> np.ndarray:
        """A row's targets, after the one token that precedes them. Before the very first stands an end token."""
        if row == 0:
            return np.insert(self.stream.read(self.start, self._offset(1)), 0, self.end_id)
        return self.stream.read(self._offset(row) - 1, self._offset(row + 1))

    def want(self, count: int) -> None:
        self.stream.want(self._offset(count))

    def _offset(self, row: int) -> int:
        return min(self.start + row * self.seq_len, self.stop)


@dataclass(frozen=True)
class Shuffled:
    """Rows without end, epoch after epoch.

    The first epoch is shuffled within windows, so that it can begin before the end of the data has been seen.
    Each later one is a shuffle of all the rows.
    """

    rows: Rows
    seed: tuple[int, ...]
    window: int

    def row(self, index: int) -> int:
        first = index - index % self.window
        known = self.rows.count(first + self.window)
        if index < known:
            return first + permuted(index - first, known - first, key_of(*self.seed, 0, first))
        epoch, index = divmod(index, known)
        return permuted(index, known, key_of(*self.seed, epoch))

    def look_ahead(self, index: int, needed: int) -> None:
        """Has the next window tokenized in the background, if a run of `needed` rows will reach it."""
        following = index - index % self.window + self.window
        if following < needed:
            self.rows.want(following + self.window)

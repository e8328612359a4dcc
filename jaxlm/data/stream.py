"""A source as one long array of tokens, which a background thread extends as far as it is wanted, and its rows."""

import bisect
import concurrent.futures
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxlm.data.cache import Part, TokenCache
from jaxlm.data.chunk_files import Chunk
from jaxlm.data.order import key_of, permute
from jaxlm.threads import in_background

ALL = 2**62

Shares = Mapping[tuple[Path, int], int]
"""A number of tokens at the start of each of some chunks, by their folder and number."""


class TokenStream:
    def __init__(self, parts: Sequence[Part], cache: TokenCache) -> None:
        self._parts, self._cache = parts, cache
        self._chunks: list[Chunk] = []
        self._starts = [0]  # of each chunk, and then the end of the last
        self._withheld: Shares = {}
        self._wanted = 0
        self._ended = self._closed = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()
        self._filler = threading.Thread(target=self._fill, name="token-cache", daemon=True)

    @property
    def available(self) -> int:
        return self._starts[-1]

    @property
    def complete(self) -> bool:
        """Whether `available` is the whole length. This depends on timing, so it must never decide an order."""
        return self._ended and self._failure is None

    def want(self, count: int) -> None:
        """Has the first `count` tokens made ready, without waiting for them."""
        if count > self._wanted:
            with self._changed:
                if self._filler.ident is None:
                    self._filler.start()
                self._wanted = max(self._wanted, count)
                self._changed.notify_all()

    def length(self, limit: int = ALL) -> int:
        """The number of tokens, or `limit` if there are more. Waits until that is known, so timing never shows."""
        self.want(limit)
        if self.available < limit:
            with self._changed:
                self._changed.wait_for(lambda: self.available >= limit or self._ended)
            if self.available < limit and self._failure is not None:
                raise self._failure
        return min(limit, self.available)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop` or the end."""
        stop = self.length(stop)
        slices = [np.empty(0, np.int32)]
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            chunk, end = self._chunks[index], self._starts[index + 1]
            offset = end - chunk.tokens
            if start < end:
                slices.append(self._cache.read(chunk, start - offset, min(stop, end) - offset, self._rebuild))
            start, index = end, index + 1
        return np.concatenate(slices, dtype=np.int32, casting="unsafe")

    def keep_only(self, count: int) -> Shares:
        """Reads no further than the first `count` tokens, and says in which chunks they are."""
        self.length(count)
        self._end(None)
        placed = zip(self._chunks, self._starts, strict=False)
        return {chunk[:2]: min(chunk.tokens, count - start) for chunk, start in placed if start < count}

    def withhold(self, shares: Shares) -> None:
        """Leaves these tokens out, wherever they come. This has to precede any `read`."""
        with self._changed:
            chunks, self._chunks, self._starts, self._withheld = self._chunks, [], [0], shares
            for chunk in chunks:
                self._append(chunk)
            self._wanted = min(self._wanted, self.available)

    def close(self) -> None:
        """Stops the filler after its current chunk, and releases anyone who waits for it."""
        self._closed = True
        self._end(InterruptedError("the token stream was closed"))

    def _rebuild(self, chunk: Chunk) -> None:
        """In the background, so that a download that hangs never keeps the process from ending."""
        rebuilding = in_background(lambda: self._cache.rebuild(chunk))
        while not concurrent.futures.wait([rebuilding], timeout=0.1).done:
            if self._closed:
                raise InterruptedError("the token stream was closed")
        rebuilding.result()

    def _append(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._starts.append(self.available + chunk.tokens - self._withheld.get(chunk[:2], 0))

    def _fill(self) -> None:
        try:
            for chunk in self._cache.chunks_of(self._parts):
                with self._changed:
                    self._append(chunk)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self.available < self._wanted or self._ended)
                    if self._ended:
                        return
        except Exception as error:  # noqa: BLE001 - raised again in the thread that needs the missing tokens
            self._end(error)
        else:
            self._end(None)

    def _end(self, failure: Exception | None) -> None:
        with self._changed:
            if not self._ended:
                self._ended, self._failure = True, failure
            self._changed.notify_all()


@dataclass(frozen=True)
class Rows:
    """A stream or its start, cut so that each token is a target exactly once."""

    stream: TokenStream
    seq_len: int
    end_id: int
    stop: int = ALL

    def count(self, limit: int = ALL) -> int:
        """The number of rows, or `limit` if there are more. The last row may be short."""
        return -(-self.stream.length(self._offset(limit)) // self.seq_len)

    def span(self, row: int) -> np.ndarray:
        """A row's targets, after the one token that precedes them. Before the very first stands an end token."""
        if row == 0:
            return np.insert(self.stream.read(0, self._offset(1)), 0, self.end_id)
        return self.stream.read(self._offset(row) - 1, self._offset(row + 1))

    def want(self, count: int) -> None:
        self.stream.want(self._offset(count))

    def _offset(self, row: int) -> int:
        return min(row * self.seq_len, self.stop)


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
            return first + permute(index - first, known - first, key_of(*self.seed, 0, first))
        epoch, index = divmod(index, known)
        return permute(index, known, key_of(*self.seed, epoch))

    def look_ahead(self, index: int, needed: int) -> None:
        """Has the next window tokenized in the background, if a run of `needed` rows will reach it."""
        following = index - index % self.window + self.window
        if following < needed:
            self.rows.want(following + self.window)

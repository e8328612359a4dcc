"""A source as one long array of tokens, which a background thread extends as far as it is wanted, and its rows."""

import bisect
import collections
import concurrent.futures
import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.data.cache import Chunk, TokenCache
from jaxlm.data.holdout import CopySearch
from jaxlm.data.order import key_of, permute
from jaxlm.data.parts import Part, identify_part
from jaxlm.data.readers.documents import Reading
from jaxlm.threads import in_background

ALL = 2**62

Shares = Mapping[tuple[Path, int], int]
"""A number of tokens at the start of each of some chunks, by their folder and number."""


@dataclass(frozen=True)
class Arrangement:
    """How a stream differs from its parts put end to end."""

    held_out: CopySearch | None = None
    """Finds the tokens to leave out."""
    withheld: Shares = field(default_factory=dict)
    """Left out too: the holdout of a run that an earlier release began."""
    shuffled: Mapping[Reading, int] = field(default_factory=dict)
    """The files whose chunks come in a random order, each with its key for that."""
    read: Mapping[str, int] = field(default_factory=dict)
    """By part, the tokens at its start that the run has read. They move to the end of the stream."""


class _Slice(NamedTuple):
    """Of the tokens of a chunk that are not held out."""

    chunk: Chunk
    start: int
    stop: int
    earlier: int
    """The tokens of its part that come before the chunk."""


class TokenStream:
    def __init__(self, parts: Sequence[Part], cache: TokenCache, arrangement: Arrangement | None = None) -> None:
        self._parts, self._cache, self._arrangement = parts, cache, arrangement or Arrangement()
        self._slices: list[_Slice] = []
        self._starts = [0]  # of each slice, and then the end of the last
        self._unread = ALL  # where the tokens that the run has read before begin
        self._holes: dict[Chunk, tuple[np.ndarray, np.ndarray]] = {}
        self._part_ids: dict[Path, str] = {}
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

    def unread_length(self, limit: int) -> int:
        """As `length`, but only up to the tokens that the run has read before."""
        return min(self.length(limit), self._unread)

    def read(self, start: int, stop: int) -> np.ndarray:
        """The tokens from `start` up to `stop` or the end."""
        stop = self.length(stop)
        slices = [np.empty(0, np.int32)]
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            piece, end = self._slices[index], self._starts[index + 1]
            offset = end - piece.stop
            if start < end:
                slices.append(self._read_chunk(piece.chunk, start - offset, min(stop, end) - offset))
            start, index = end, index + 1
        return np.concatenate(slices, dtype=np.int32, casting="unsafe")

    def keep_only(self, count: int) -> Shares:
        """Reads no further than the first `count` tokens, and says in which chunks they are."""
        self.length(count)
        self._end(None)
        return {piece.chunk[:2]: piece.stop for piece in self._list_slices(count)}

    def count_by_part(self, count: int) -> dict[str, int]:
        """How far into each part the first `count` tokens reach."""
        return {self._identify_part(piece.chunk): piece.earlier + piece.stop for piece in self._list_slices(count)}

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

    def _list_slices(self, count: int) -> Iterator[_Slice]:
        """Those of the first `count` tokens."""
        for piece, start in zip(self._slices, self._starts, strict=False):
            if start >= count:
                return
            yield piece._replace(stop=min(piece.stop, piece.start + count - start))

    def _identify_part(self, chunk: Chunk) -> str:
        if chunk.folder not in self._part_ids:
            self._part_ids[chunk.folder] = identify_part(self._cache.part_of(chunk))
        return self._part_ids[chunk.folder]

    def _read_chunk(self, chunk: Chunk, start: int, stop: int) -> np.ndarray:
        """`start` and `stop` count only the tokens that are not held out."""
        if not self._count_held_out(chunk):
            return self._cache.read(chunk, start, stop, self._rebuild)
        places, skipped = self._find_holes(chunk)
        wanted = np.arange(start, stop)
        wanted += skipped[np.searchsorted(places, wanted, side="right")]
        return self._cache.read(chunk, int(wanted[0]), int(wanted[-1]) + 1, self._rebuild)[wanted - wanted[0]]

    def _count_held_out(self, chunk: Chunk) -> int:
        search, catalog = self._arrangement.held_out, self._cache.catalog
        if search is None:
            return 0
        count = catalog.count_held_out(chunk, search.fingerprint)
        if count is None:
            count = int(self._find_holes(chunk)[1][-1])
            catalog.note_held_out(chunk, search.fingerprint, count)
        return count

    def _find_holes(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Where each held-out run lies among the tokens that stay, and how many are held out before each and in all."""
        if chunk not in self._holes:
            assert self._arrangement.held_out is not None
            is_held_out = self._arrangement.held_out.find(self._cache.read(chunk, 0, chunk.tokens, self._rebuild))
            starts, stops = np.flatnonzero(np.diff(is_held_out, prepend=False, append=False)).reshape(-1, 2).T
            skipped = np.insert((stops - starts).cumsum(), 0, 0)
            self._holes[chunk] = starts - skipped[:-1], skipped
        return self._holes[chunk]

    def _list_chunks(self) -> Iterator[Chunk]:
        for _, of_part in itertools.groupby(self._cache.chunks_of(self._parts), key=lambda chunk: chunk.folder):
            first = next(of_part)
            key = self._arrangement.shuffled.get(self._cache.part_of(first)[0])
            if key is None:
                yield first
                yield from of_part  # noqa: B031 - it goes on after the first
            else:
                chunks = [first, *of_part]  # noqa: B031
                yield from (chunks[permute(index, len(chunks), key)] for index in range(len(chunks)))

    def _arrange(self) -> Iterator[_Slice]:
        read, postponed = self._arrangement.read, []
        earlier: collections.Counter[Path] = collections.Counter()
        for chunk in self._list_chunks():
            start = self._arrangement.withheld.get(chunk[:2], 0)
            whole = _Slice(chunk, start, chunk.tokens - self._count_held_out(chunk), earlier[chunk.folder])
            earlier[chunk.folder] += whole.stop
            done = min(read.get(self._identify_part(chunk), 0) - whole.earlier, whole.stop) if read else 0
            if done > 0:
                postponed.append(whole._replace(stop=done))
                whole = whole._replace(start=done)
            yield whole
        self._unread = self.available
        yield from postponed

    def _fill(self) -> None:
        try:
            for piece in self._arrange():
                with self._changed:
                    self._slices.append(piece)
                    self._starts.append(self.available + piece.stop - piece.start)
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

    def count_unread(self, limit: int) -> int:
        """As `count`, for the rows that begin before the tokens that the run has read before."""
        return -(-self.stream.unread_length(self._offset(limit)) // self.seq_len)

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

    The first epoch is shuffled within windows, so that it can begin before the end of the data has been seen. It ends
    with any rows that the run has read before. Each later epoch is a shuffle of all the rows.
    """

    rows: Rows
    seed: tuple[int, ...]
    window: int
    first_index: int = 0
    """At which the first epoch begins."""

    def row(self, index: int) -> int:
        index -= self.first_index
        first = index - index % self.window
        unread = self.rows.count_unread(first + self.window)
        if index < unread:
            return first + permute(index - first, unread - first, key_of(*self.seed, 0, first))
        total = self.rows.count()
        if index < total:
            return unread + permute(index - unread, total - unread, key_of(*self.seed, 0))
        epoch, index = divmod(index, total)
        return permute(index, total, key_of(*self.seed, epoch))

    def count_read(self, stop: int) -> dict[str, int] | None:
        """By part, the tokens in the windows that were begun before index `stop`. None in or after the last window."""
        rows = -(-(stop - self.first_index) // self.window) * self.window
        tokens = min(rows * self.rows.seq_len, ALL)
        if self.rows.stream.unread_length(tokens) < tokens:
            return None
        return self.rows.stream.count_by_part(tokens)

    def look_ahead(self, index: int, needed: int) -> None:
        """Has the next window tokenized in the background, if a run of `needed` rows will reach it."""
        index, needed = index - self.first_index, needed - self.first_index
        following = index - index % self.window + self.window
        if following < needed:
            self.rows.want(following + self.window)

"""A source as one long array of tokens. A background thread tokenizes it only as far as it is needed."""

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
from jaxlm.data.holdout import PassageFinder
from jaxlm.data.order import shuffled
from jaxlm.data.parts import Part, identify_part
from jaxlm.data.readers.documents import Reading
from jaxlm.threads import in_background

UNLIMITED = 2**62
"""A count of tokens or rows that no data reaches."""


@dataclass(frozen=True)
class StreamLayout:
    """How a stream differs from its parts put end to end."""

    held_out: PassageFinder | None = None
    """Finds the tokens to leave out."""
    skipped_tokens: Mapping[Path, int] = field(default_factory=dict)
    """For a chunk's path, the number of tokens at its start that are left out too."""
    shuffle_keys: Mapping[Reading, int] = field(default_factory=dict)
    """The files whose chunks come in a random order, each with the key of that order."""
    already_read: Mapping[str, int] = field(default_factory=dict)
    """For a part's hash, the number of tokens at its start that the run has read. They move to the stream's end."""


class _Slice(NamedTuple):
    """A range of a chunk's tokens. All three numbers count only tokens that `held_out` leaves in."""

    chunk: Chunk
    start: int
    stop: int
    offset_in_part: int
    """The number of tokens of the same part that come before the chunk."""


class _Gaps(NamedTuple):
    """The runs of held-out tokens in a chunk."""

    positions: np.ndarray
    """For each run, the number of kept tokens before it."""
    removed_before: np.ndarray
    """For each run, the number of held-out tokens before it. One more entry has the total."""


class TokenStream:
    def __init__(self, parts: Sequence[Part], cache: TokenCache, layout: StreamLayout | None = None) -> None:
        self._parts = parts
        self._cache = cache
        self._layout = layout or StreamLayout()
        self._gaps: dict[Chunk, _Gaps] = {}
        self._part_hashes: dict[Path, str] = {}

        # The background thread extends these. `_changed` guards them, and is notified of every change.
        self._changed = threading.Condition()
        self._slices: list[_Slice] = []
        self._starts = [0]  # where each slice starts in the stream, and where the last one ends
        self._unread_length = UNLIMITED
        self._requested = 0
        self._has_ended = False
        self._is_closed = False
        self._failure: BaseException | None = None

    @property
    def available(self) -> int:
        """The number of tokens that can be read without waiting."""
        return self._starts[-1]

    @property
    def is_complete(self) -> bool:
        """Whether `available` is the whole length. This depends on timing, so it must never decide an order."""
        return self._has_ended and self._failure is None

    def request(self, count: int) -> None:
        """Has the first `count` tokens tokenized in the background, and returns at once."""
        if count <= self._requested:
            return
        with self._changed:
            if self._requested == 0:
                filling = in_background(self._fill, name="token-cache")
                filling.add_done_callback(lambda done: self._end(done.exception()))
            self._requested = max(self._requested, count)
            self._changed.notify_all()

    def length(self, limit: int = UNLIMITED) -> int:
        """Returns the number of tokens, or `limit` if there are more. Waits until that is known."""
        self.request(limit)
        if self.available < limit:
            with self._changed:
                self._changed.wait_for(lambda: self.available >= limit or self._has_ended)
            if self.available < limit and self._failure is not None:
                raise self._failure
        return min(limit, self.available)

    def unread_length(self, limit: int) -> int:
        """Like `length`, but without the tokens that the run has already read, which come last."""
        return min(self.length(limit), self._unread_length)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the tokens from `start` up to `stop`, or up to the end if that comes first."""
        stop = self.length(stop)
        arrays = [np.empty(0, np.int32)]
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            current = self._slices[index]
            end = self._starts[index + 1]
            offset = end - current.stop  # turns a position in the stream into one in the chunk
            if start < end:
                arrays.append(self._read_chunk(current.chunk, start - offset, min(stop, end) - offset))
            start = end
            index += 1
        return np.concatenate(arrays, dtype=np.int32, casting="unsafe")

    def count_by_chunk(self, count: int) -> dict[Path, int]:
        """Returns how far into each chunk the first `count` tokens reach, by the chunk's path."""
        return {piece.chunk.path: piece.stop for piece in self._list_slices(count)}

    def count_by_part(self, count: int) -> dict[str, int]:
        """Returns how far into each part the first `count` tokens reach, by the part's hash."""
        return {self._hash_part(piece.chunk): piece.offset_in_part + piece.stop for piece in self._list_slices(count)}

    def close(self) -> None:
        """Stops the background thread after its current chunk, and wakes every thread that waits for it."""
        self._is_closed = True
        self._end(InterruptedError("the token stream was closed"))

    def _list_slices(self, count: int) -> Iterator[_Slice]:
        """Yields the slices that make up the first `count` tokens."""
        for piece, start in zip(self._slices, self._starts, strict=False):
            if start >= count:
                return
            yield piece._replace(stop=min(piece.stop, piece.start + count - start))

    def _hash_part(self, chunk: Chunk) -> str:
        if chunk.folder not in self._part_hashes:
            self._part_hashes[chunk.folder] = identify_part(self._cache.part_of(chunk))
        return self._part_hashes[chunk.folder]

    def _read_chunk(self, chunk: Chunk, start: int, stop: int) -> np.ndarray:
        """`start` and `stop` count only the tokens that are not held out."""
        if self._count_held_out(chunk) == 0:
            return self._cache.read(chunk, start, stop, self._rebuild)
        gaps = self._find_gaps(chunk)
        indices = np.arange(start, stop)
        indices += gaps.removed_before[np.searchsorted(gaps.positions, indices, side="right")]
        ids = self._cache.read(chunk, int(indices[0]), int(indices[-1]) + 1, self._rebuild)
        return ids[indices - indices[0]]

    def _rebuild(self, chunk: Chunk) -> None:
        """Rebuilds a lost chunk in the background, so that a download that hangs cannot keep the process alive."""
        rebuilding = in_background(lambda: self._cache.rebuild(chunk))
        while not concurrent.futures.wait([rebuilding], timeout=0.1).done:
            if self._is_closed:
                raise InterruptedError("the token stream was closed")
        rebuilding.result()

    def _count_held_out(self, chunk: Chunk) -> int:
        """The catalog keeps this count, so that a resume need not read the chunks before its position."""
        finder = self._layout.held_out
        if finder is None:
            return 0
        count = self._cache.catalog.get_held_out_count(chunk, finder.fingerprint)
        if count is None:
            count = int(self._find_gaps(chunk).removed_before[-1])
            self._cache.catalog.set_held_out_count(chunk, finder.fingerprint, count)
        return count

    def _find_gaps(self, chunk: Chunk) -> _Gaps:
        if chunk not in self._gaps:
            assert self._layout.held_out is not None
            is_held_out = self._layout.held_out.find(self._cache.read(chunk, 0, chunk.tokens, self._rebuild))
            edges = np.flatnonzero(np.diff(is_held_out, prepend=False, append=False))
            starts = edges[0::2]
            stops = edges[1::2]
            removed_before = np.insert((stops - starts).cumsum(), 0, 0)
            self._gaps[chunk] = _Gaps(starts - removed_before[:-1], removed_before)
        return self._gaps[chunk]

    def _fill(self) -> None:
        """The background thread: appends slices, and sleeps whenever it has as many tokens as were requested."""
        for piece in self._lay_out_slices():
            with self._changed:
                self._slices.append(piece)
                self._starts.append(self.available + piece.stop - piece.start)
                self._changed.notify_all()
                self._changed.wait_for(lambda: self.available < self._requested or self._has_ended)
                if self._has_ended:
                    return

    def _lay_out_slices(self) -> Iterator[_Slice]:
        """Yields all unread slices, and then those that the run has already read."""
        layout = self._layout
        postponed = []
        tokens_by_part: collections.Counter[Path] = collections.Counter()
        for chunk in self._list_chunks():
            start = layout.skipped_tokens.get(chunk.path, 0)
            stop = chunk.tokens - self._count_held_out(chunk)
            offset_in_part = tokens_by_part[chunk.folder]
            tokens_by_part[chunk.folder] += stop
            if layout.already_read:
                read_up_to = min(layout.already_read.get(self._hash_part(chunk), 0) - offset_in_part, stop)
                if read_up_to > 0:
                    postponed.append(_Slice(chunk, start, read_up_to, offset_in_part))
                    start = read_up_to
            yield _Slice(chunk, start, stop, offset_in_part)
        self._unread_length = self.available
        yield from postponed

    def _list_chunks(self) -> Iterator[Chunk]:
        all_chunks = self._cache.chunks_of(self._parts)
        for _, group in itertools.groupby(all_chunks, key=lambda chunk: chunk.folder):
            first = next(group)
            chunks_of_part = itertools.chain([first], group)  # noqa: B031 - it continues after the first
            key = self._layout.shuffle_keys.get(self._cache.part_of(first)[0])
            if key is None:
                yield from chunks_of_part
            else:
                yield from shuffled(list(chunks_of_part), key)

    def _end(self, failure: BaseException | None) -> None:
        """A failure is raised later, in a thread that asks for tokens which are missing because of it."""
        with self._changed:
            if not self._has_ended:
                self._failure = failure
                self._has_ended = True
            self._changed.notify_all()

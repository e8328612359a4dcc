"""The token cache: immutable chunks of ids on disk, one folder for each part of a source.

A chunk appears by a rename, and has the same bytes whoever writes it. So processes share a cache without locks,
and a killed one leaves nothing to repair. One that is damaged or gone when it is read is made again.

Its key is the tokenizer, the reading settings, and each file's path, size and change times (or its commit or ETag).
Under `v1/KEY/`, each `NNNNNN.npy` holds the ids of about 4M characters, and `index.json` lists their lengths once all
exist. To make a chunk again, Parquet is entered at its row group; other formats are read, but not tokenized, from the
start of the file.
"""

import collections
import contextlib
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.data import chunks
from jaxlm.data.catalog import Catalog
from jaxlm.data.chunk_files import Chunk, OpenChunk, describe_chunk, find_chunk, write_chunk
from jaxlm.data.chunks import Cursor, Piece
from jaxlm.data.parts import Part
from jaxlm.data.readers.documents import Document
from jaxlm.errors import UserError
from jaxlm.files import cache_root, json_bytes, local, write_bytes
from jaxlm.threads import Lookahead
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_READ_AHEAD = 3  # chunks of text, which outlast the opening of the next shard
_NEIGHBOURS = 20  # a shuffle window's worth of chunks

Mine = Callable[[Path, int], bool]
"""Whether this process is to tokenize a chunk, given its folder and its number."""


class _Text(NamedTuple):
    """A chunk that is still to be tokenized."""

    folder: Path
    number: int
    pieces: list[Piece | np.ndarray]
    end: Cursor


class _EndOfPart(NamedTuple):
    folder: Path
    chunk_count: int


def documents(part: Part, tokenizer: Tokenizer | None) -> Iterator[Document]:
    return (document for reading in part for document in reading.documents(tokenizer))


class TokenCache:
    def __init__(
        self, folder: str | None, tokenizer: Tokenizer, catalog: Catalog | None = None, dtype: str | None = None
    ) -> None:
        self.folder = local(folder) if folder else cache_root() / "tokens"
        self.tokenizer, self.catalog = tokenizer, catalog or Catalog()
        self.dtype = np.dtype(dtype or tokenizer.dtype)
        self._parts: dict[Path, Part] = {}
        self._open = functools.lru_cache(maxsize=128)(OpenChunk)  # each holds a file descriptor
        self._verified: dict[Chunk, object] = {}
        self._rebuilds: collections.Counter[Path] = collections.Counter()
        self._folders: dict[Path, Path] = {}

    def folder_of(self, part: Part) -> Path:
        files = [reading.key for reading in part]
        key = json.dumps([self.tokenizer.fingerprint, chunks.CHUNK_CHARACTERS, chunks.PIECE_CHARACTERS, files])
        folder = self.folder / f"v{FORMAT_VERSION}" / hashlib.sha256(key.encode()).hexdigest()[:32]
        if folder not in self._folders:
            self._folders[folder] = self._avoid_other_reading(folder, part)
        return self._folders[folder]

    def _avoid_other_reading(self, folder: Path, part: Part) -> Path:
        """jaxlm 0.1 misread some files. Its tokens of those serve only its own runs, and no others serve them."""
        first = find_chunk(folder, 0, self.dtype)
        was_first_release, wants_it = bool(first and first.checksum is None), part[0].file.as_first_release
        if was_first_release != wants_it and any(one.differs_from_first_release(self.tokenizer) for one in part):
            return folder.with_name(f"{folder.name}-{'old' if wants_it else 'new'}")
        return folder

    def part_of(self, chunk: Chunk) -> Part:
        return self._parts[chunk.folder]

    def chunks(self, part: Part) -> Iterator[Chunk]:
        return self.chunks_of([part])

    def chunks_of(self, parts: Iterable[Part], mine: Mine = lambda folder, number: True) -> Iterator[Chunk]:
        """Their chunks in order. Those that nobody has made yet are tokenized on the way, or left out unless `mine`."""
        work = Lookahead(item for part in parts for item in self._list_work(part, mine))
        for item in work:
            if isinstance(item, _EndOfPart):
                self._write_index(item)
                continue
            if isinstance(item, _Text):
                work.prefetch(_READ_AHEAD)
                item = find_chunk(item.folder, item.number, self.dtype) or self._tokenize(item)
            self.catalog.add(item)
            yield item

    def read(self, chunk: Chunk, start: int, stop: int, rebuild: Callable[[Chunk], None] | None = None) -> np.ndarray:
        """Ids that have passed their checksum. `rebuild` is a way to call `self.rebuild`."""
        for _ in range(3):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                file = self._open(chunk, self.dtype)
                version = file.version()
                if self._verified.get(chunk) == version or file.is_whole():
                    self._verified[chunk] = version
                    return file.read(start, stop)
                log.warning("%s in the token cache is damaged, and is made again.", chunk.path)
            (rebuild or self.rebuild)(chunk)
            self._open.cache_clear()
        raise UserError(f"The token cache keeps losing {chunk.path}. Set --data.cache-dir to a sound disk.")

    def rebuild(self, lost: Chunk) -> None:
        """Parquet is entered at the chunk's row. Other files are read up to it, so its neighbours are made too."""
        folder, part = lost.folder, self._parts[lost.folder]
        known = dict(enumerate(self.catalog.chunks(folder))) | {lost.number: lost}
        seeks = lost.end and all(reading.seeks for reading in part)
        reach = 0 if seeks else _NEIGHBOURS << self._rebuilds[folder]
        if not self._rebuilds:
            log.info("The token cache lacks tokens that the run needs, so they are made again.")
        self._rebuilds[folder] += 1
        wanted = [number for number in known if abs(number - lost.number) <= reach]
        last = known[max(wanted)]
        for text in self._read_text(folder, known.get(min(wanted) - 1), last.end):
            if text.number == lost.number or (
                text.number in wanted and not find_chunk(folder, text.number, self.dtype)
            ):
                self._tokenize(text, known[text.number])
            if text.number == last.number:
                return
        raise self._changed(folder)

    def _list_work(self, part: Part, mine: Mine) -> Iterator[Chunk | _Text | _EndOfPart]:
        """The text is opened only at the first gap, so a run within what is cached needs neither disk nor network."""
        folder = self.folder_of(part)
        self._parts[folder] = part
        complete = self.catalog.is_complete(folder)
        known = self.catalog.chunks(folder)
        yield from known
        if complete:
            return
        while chunk := find_chunk(folder, len(known), self.dtype):
            known.append(chunk)
            yield chunk
        count = len(known)
        if _read_index(folder) != [chunk.tokens for chunk in known]:
            for text in self._read_text(folder, known[-1] if known else None):
                if text.number == count:
                    count += 1
                    chunk = find_chunk(folder, text.number, self.dtype)
                    if chunk or mine(folder, text.number):
                        yield chunk or text
        yield _EndOfPart(folder, count)

    def _read_text(self, folder: Path, after: Chunk | None, stop: Cursor | None = None) -> Iterator[_Text]:
        """From the chunk that follows `after` or, if it is not known where that is, from the first."""
        first, start = (after.number + 1, after.end) if after and after.end else (0, Cursor())
        for number, (pieces, end) in enumerate(chunks.chunks(self._parts[folder], self.tokenizer, start, stop), first):
            yield _Text(folder, number, pieces, end)

    def _tokenize(self, text: _Text, expected: Chunk | None = None) -> Chunk:
        ids = chunks.tokenize(text.pieces, self.tokenizer, self.dtype)
        chunk = describe_chunk(text.folder, text.number, ids, text.end)
        if expected and (chunk.tokens != expected.tokens or expected.checksum not in (None, chunk.checksum)):
            raise self._changed(text.folder)
        with self._writing():
            write_chunk(chunk, ids)
        return chunk

    def _write_index(self, end: _EndOfPart) -> None:
        if self.catalog.close(end.folder, end.chunk_count):
            lengths = [chunk.tokens for chunk in self.catalog.chunks(end.folder)]
            files = [reading.file.location for reading in self._parts[end.folder]]
            if _read_index(end.folder) != lengths:
                with self._writing():
                    write_bytes(end.folder / "index.json", json_bytes({"files": files, "tokens": lengths}))

    def _changed(self, folder: Path) -> UserError:
        return UserError(
            f"The token cache has lost tokens of {self._parts[folder][0].file.location}, which now gives others than "
            "it did. Restore the file, or the version of the tokenizers library in launches.jsonl."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise UserError(f"The token cache {self.folder} was deleted as it was written. Try again.") from error
        except OSError as error:
            raise UserError(
                f"Cannot write to the token cache {self.folder}: {error}. Free some space, or set --data.cache-dir."
            ) from error


def _read_index(folder: Path) -> list[int] | None:
    """The length of each chunk, once the part is complete."""
    try:
        return json.loads((folder / "index.json").read_bytes())["tokens"]
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None

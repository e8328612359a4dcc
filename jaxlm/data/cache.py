"""The token cache: immutable chunks of ids on disk, one folder for each part of a source.

A chunk appears by a rename, and has the same bytes whoever writes it. So processes share a cache without locks,
and a killed one leaves nothing to repair. One that is damaged or gone when it is read is made again.

Its key is the tokenizer, the reading settings, and each file's path, size and change times (or its commit or ETag).
Under `v1/KEY/`, each `NNNNNN.npy` holds the ids of about 4M characters, and `index.json` lists their lengths once all
exist. To make a chunk again, Parquet is entered at its row group; other formats are read, but not tokenized, from the
start of the file.

A chunk of the token cache on disk: a `.npy` file that checks itself.

A comment in its header holds the CRC-32 of the ids, where in the text the chunk ends, and a CRC-32 of all that and of
its name. jaxlm 0.1 wrote no comment, so only the length of its chunks can be checked.

The chunks that a run has come by. A checkpoint keeps the list, so a resume finds its place without the cache.

Fills the token cache before a run: all of it in one process, or one share of it in each of several.

The start of each training source, to train a tokenizer on.
"""

import collections
import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.config import DataConfig
from jaxlm.console import console, make_bar, printable
from jaxlm.data import chunks
from jaxlm.data.chunks import Cursor, Piece, pieces
from jaxlm.data.parts import Part
from jaxlm.data.readers.documents import Document
from jaxlm.data.sources import Source, Sources
from jaxlm.errors import UserError
from jaxlm.files import cache_root, json_bytes, local, write_bytes
from jaxlm.threads import Lookahead
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

_HEADER_BYTES = 128
_HEADER = re.compile(rb"\((\d+),\), \}(?:#([0-9a-f]{8}) (\d+) (\d+) (\d+) )?")


class Chunk(NamedTuple):
    folder: Path
    number: int
    tokens: int
    checksum: int | None = None
    end: Cursor | None = None

    @property
    def path(self) -> Path:
        return self.folder / f"{self.number:06d}.npy"


def find_chunk(folder: Path, number: int, dtype: np.dtype) -> Chunk | None:
    """What its header says, unless that is missing or damaged, or the file is cut short. The ids are not read."""
    try:
        with Chunk(folder, number, 0).path.open("rb", buffering=0) as file:
            header, size = file.read(_HEADER_BYTES), os.fstat(file.fileno()).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None
    found = _HEADER.search(header)
    if found is None:
        return None
    chunk = Chunk(folder, number, int(found[1]))
    if found[2]:
        chunk = chunk._replace(checksum=int(found[2], 16), end=Cursor(*map(int, found.groups()[2:])))
    is_whole = header == _make_header(chunk, dtype) and size == _HEADER_BYTES + chunk.tokens * dtype.itemsize
    return chunk if is_whole else None


def describe_chunk(folder: Path, number: int, ids: np.ndarray, end: Cursor) -> Chunk:
    return Chunk(folder, number, len(ids), zlib.crc32(ids.data), end)


def write_chunk(chunk: Chunk, ids: np.ndarray) -> None:
    write_bytes(chunk.path, _make_header(chunk, ids.dtype) + ids.tobytes())


def _make_header(chunk: Chunk, dtype: np.dtype) -> bytes:
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': ({chunk.tokens},), }}"
    if chunk.end:
        text += f"#{chunk.checksum:08x} {' '.join(map(str, chunk.end))} "
        text += f"{zlib.crc32(f'{chunk.folder.name} {chunk.number} {text}'.encode()):08x}"
    return (b"\x93NUMPY\x01\x00\x76\x00" + text.encode()).ljust(_HEADER_BYTES - 1) + b"\n"


class OpenChunk:
    """It is read and not mapped, since a mapped file that is cut short would kill the process."""

    def __init__(self, chunk: Chunk, dtype: np.dtype) -> None:
        self._chunk, self._dtype = chunk, dtype
        self._descriptor = os.open(chunk.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def version(self) -> tuple[int, int, int]:
        """Changes with the file."""
        status = os.fstat(self._descriptor)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def is_whole(self) -> bool:
        content = self._read_bytes(0, self._chunk.tokens)
        complete = len(content) == self._chunk.tokens * self._dtype.itemsize
        return complete and self._chunk.checksum in (None, zlib.crc32(content))

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self._read_bytes(start, stop), self._dtype)

    def _read_bytes(self, start: int, stop: int) -> bytes:
        size = self._dtype.itemsize
        return os.pread(self._descriptor, (stop - start) * size, _HEADER_BYTES + start * size)


class Catalog:
    """For each part, by its folder's name: its first chunks, whether those are all, and their held-out tokens."""

    def __init__(self, stored: bytes = b"{}") -> None:
        self._parts = json.loads(stored)
        self._lock = threading.Lock()

    def chunks(self, folder: Path) -> list[Chunk]:
        rows = self._parts.get(folder.name, {"chunks": []})["chunks"][:]
        return [
            Chunk(folder, n, tokens, checksum, end and Cursor(*end)) for n, (tokens, checksum, end) in enumerate(rows)
        ]

    def is_complete(self, folder: Path) -> bool:
        return self._parts.get(folder.name, {}).get("complete", False)

    def add(self, chunk: Chunk) -> None:
        with self._lock:
            rows = self._parts.setdefault(chunk.folder.name, {"chunks": []})["chunks"]
            if chunk.number == len(rows):
                rows.append((chunk.tokens, chunk.checksum, chunk.end))

    def close(self, folder: Path, count: int) -> bool:
        """Notes that the part has this many chunks, and returns whether all of them are listed."""
        with self._lock:
            part = self._parts.setdefault(folder.name, {"chunks": []})
            part["complete"] = len(part["chunks"]) == count
            return part["complete"]

    def count_held_out(self, chunk: Chunk, holdout: str) -> int | None:
        """The chunk's tokens that belong to the holdout with this fingerprint, if those have been counted."""
        return self._parts.get(chunk.folder.name, {}).get(holdout, {}).get(str(chunk.number))

    def note_held_out(self, chunk: Chunk, holdout: str, count: int) -> None:
        with self._lock:
            part = self._parts.setdefault(chunk.folder.name, {"chunks": []})
            part.setdefault(holdout, {})[str(chunk.number)] = count

    def to_bytes(self) -> bytes:
        with self._lock:
            return json.dumps(self._parts, separators=(",", ":")).encode()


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
        for number, (texts, end) in enumerate(chunks.chunks(self._parts[folder], self.tokenizer, start, stop), first):
            yield _Text(folder, number, texts, end)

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


_SECONDS_BETWEEN_LINES = 10


def prefill(
    name: str, parts: Sequence[Part], cache: TokenCache, enough: int | None, shard: int, shards: int
) -> dict[str, int]:
    """Tokenizes this shard's share of the parts, or of about their first `enough` tokens, and counts what it holds."""
    counts = collections.Counter(documents=0, tokens=0)
    with make_bar() as bar:
        task, spoke = bar.add_task("", total=1), time.monotonic()
        for chunk, read in _share(parts, cache, shard, shards):
            ends = np.count_nonzero(cache.read(chunk, 0, chunk.tokens) == cache.tokenizer.end_id)
            counts.update(documents=int(ends), tokens=chunk.tokens)
            done = read if enough is None else counts["tokens"] * shards / enough
            status = f"{name[:40]}: {counts['tokens']:,} tokens"
            bar.update(task, completed=done, description=printable(status))
            if not console.is_terminal and time.monotonic() - spoke > _SECONDS_BETWEEN_LINES:
                log.info("%s, about %.0f%%", status, 100 * min(done, 1))
                spoke = time.monotonic()
            if enough is not None and done >= 1:
                break
    return dict(counts)


def _share(parts: Sequence[Part], cache: TokenCache, shard: int, shards: int) -> Iterator[tuple[Chunk, float]]:
    """This shard's chunks, each with an estimate of how much of the share is done."""
    # With few parts, each shard reads all the text, which is quick, and tokenizes its own chunks.
    by_part = len(parts) >= 4 * shards
    own = parts[shard::shards] if by_part else parts
    places = {cache.folder_of(part): place for place, part in enumerate(own)}
    sizes = [sum(reading.file.size or 0 for reading in part) or float("inf") for part in own]

    def mine(folder: Path, number: int) -> bool:
        return by_part or (places[folder] + number) % shards == shard

    for chunk in cache.chunks_of(own, mine):
        if mine(chunk.folder, chunk.number):
            place = places[chunk.folder]
            yield chunk, (place + min((chunk.number + 1) * chunks.CHUNK_CHARACTERS / sizes[place], 1)) / len(own)


_CHARACTERS = 2**25


def sample_text(sources: Sources, config: DataConfig) -> list[str]:
    texts = []
    for source in sources.train:
        left = _CHARACTERS // len(sources.train)
        for text in _read_texts(source, config):
            texts.append(text)
            left -= len(text)
            if left <= 0:
                break
    return texts


def _read_texts(source: Source, config: DataConfig) -> Iterator[str]:
    if config.has_turns:
        return (text for one in source.readings for _, record in one.records(()) for text in _find_texts(record))
    return (piece.text for piece in pieces(documents(list(source.readings), None)) if isinstance(piece, Piece))


def _find_texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.encode(errors="ignore").decode()
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _find_texts(inner)

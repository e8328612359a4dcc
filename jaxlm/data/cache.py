"""The token cache: immutable chunks of ids on disk, in one folder for each part of a source.

The folder `v1/KEY/` holds the chunks `000000.npy`, `000001.npy` and so on, and once all exist, an `index.json` with
their lengths. `KEY` is a hash of the tokenizer, the reading settings, and each file's path, size and change times (or
its commit or ETag).

A chunk is written under another name and then renamed, and has the same bytes whichever process writes it. So processes
share a cache without locks, and a killed process leaves nothing to repair.

A comment in each chunk's header holds the CRC-32 of its ids, the place in the text where it ends, and a CRC-32 of the
header and the chunk's name. A chunk that is missing, damaged or without that comment is tokenized again when it is
needed. For that, a Parquet file is opened at the right row group. Other formats are read from their start, but the
earlier text is not tokenized.

A checkpoint has a catalog of the chunks that its run has seen, so a resume finds its place even if the cache is gone.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import logging
import os
import re
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxlm.data import chunks
from jaxlm.data.chunks import Cursor, Piece
from jaxlm.data.parts import Part
from jaxlm.errors import UserError
from jaxlm.files import cache_root, json_bytes, local, write_bytes
from jaxlm.threads import Lookahead
from jaxlm.tokenizer.base import Tokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_HEADER_BYTES = 128
_HEADER_FIELDS = re.compile(rb"\((\d+),\), \}#([0-9a-f]{8}) (\d+) (\d+) (\d+) ")
_READ_AHEAD_CHUNKS = 3  # enough text to keep the tokenizer busy while the next shard is opened
_NEIGHBOURS_TO_REBUILD = 20  # about one shuffle window
_READ_ATTEMPTS = 3

ChunkFilter = Callable[[Path, int], bool]
"""Says whether this process should tokenize a chunk, given its folder and its number."""


class Chunk(NamedTuple):
    """Describes one file of the cache. Only an old checkpoint's catalog can lack `checksum` and `end`."""

    folder: Path
    number: int
    tokens: int
    checksum: int | None
    end: Cursor | None

    @property
    def path(self) -> Path:
        return _chunk_path(self.folder, self.number)


class _ChunkText(NamedTuple):
    """A chunk that has still to be tokenized."""

    folder: Path
    number: int
    pieces: list[Piece | np.ndarray]
    end: Cursor


class _EndOfPart(NamedTuple):
    folder: Path
    chunk_count: int


class Catalog:
    """Lists each part's chunks seen so far, whether those are all, and how many of their tokens are held out."""

    def __init__(self, stored: bytes = b"{}") -> None:
        self._parts = json.loads(stored)  # by the name of the part's folder
        self._lock = threading.Lock()

    def chunks(self, folder: Path) -> list[Chunk]:
        entries = self._parts.get(folder.name, {}).get("chunks", [])
        listed = []
        for number, (tokens, checksum, end) in enumerate(list(entries)):  # a copy, since another thread may append
            listed.append(Chunk(folder, number, tokens, checksum, Cursor(*end) if end else None))
        return listed

    def is_complete(self, folder: Path) -> bool:
        return self._parts.get(folder.name, {}).get("complete", False)

    def add(self, chunk: Chunk) -> None:
        """Lists the chunk if it is the next one of its part. The list never has gaps."""
        with self._lock:
            entries = self._get_part(chunk.folder)["chunks"]
            if chunk.number == len(entries):
                entries.append((chunk.tokens, chunk.checksum, chunk.end))

    def finish_part(self, folder: Path, chunk_count: int) -> bool:
        """Records that the part has this many chunks, and returns whether all of them are listed."""
        with self._lock:
            part = self._get_part(folder)
            part["complete"] = len(part["chunks"]) == chunk_count
            return part["complete"]

    def get_held_out_count(self, chunk: Chunk, holdout: str) -> int | None:
        """Returns how many of the chunk's tokens belong to the holdout with this fingerprint, if that is known."""
        return self._parts.get(chunk.folder.name, {}).get(holdout, {}).get(str(chunk.number))

    def set_held_out_count(self, chunk: Chunk, holdout: str, count: int) -> None:
        with self._lock:
            self._get_part(chunk.folder).setdefault(holdout, {})[str(chunk.number)] = count

    def to_bytes(self) -> bytes:
        with self._lock:
            return json.dumps(self._parts, separators=(",", ":")).encode()

    def _get_part(self, folder: Path) -> dict[str, Any]:
        return self._parts.setdefault(folder.name, {"chunks": []})


class TokenCache:
    def __init__(
        self, folder: str | None, tokenizer: Tokenizer, catalog: Catalog | None = None, dtype: str | None = None
    ) -> None:
        self.folder = local(folder) if folder else cache_root() / "tokens"
        self.tokenizer = tokenizer
        self.catalog = catalog or Catalog()
        self.dtype = np.dtype(dtype or tokenizer.dtype)
        self._parts: dict[Path, Part] = {}
        self._open = functools.lru_cache(maxsize=128)(_ChunkFile)  # limits the number of open file descriptors
        self._verified: dict[Chunk, tuple[object, Chunk | None]] = {}  # a file's version, and what it then held
        self._rebuild_counts: collections.Counter[Path] = collections.Counter()

    def folder_of(self, part: Part) -> Path:
        files = [reading.cache_key for reading in part]
        key = json.dumps([self.tokenizer.fingerprint, chunks.CHUNK_CHARACTERS, chunks.PIECE_CHARACTERS, files])
        return self.folder / f"v{FORMAT_VERSION}" / hashlib.sha256(key.encode()).hexdigest()[:32]

    def part_of(self, chunk: Chunk) -> Part:
        return self._parts[chunk.folder]

    def chunks(self, part: Part) -> Iterator[Chunk]:
        return self.chunks_of([part])

    def chunks_of(self, parts: Iterable[Part], should_tokenize: ChunkFilter = lambda *_: True) -> Iterator[Chunk]:
        """Yields the chunks of these parts in order. A missing one is tokenized, or skipped if the filter says so."""
        work = Lookahead(itertools.chain.from_iterable(self._list_work(part, should_tokenize) for part in parts))
        for item in work:
            if isinstance(item, _EndOfPart):
                self._write_index(item)
                continue
            if isinstance(item, _ChunkText):
                work.prefetch(_READ_AHEAD_CHUNKS)
                # Another process may have written it since its text was read.
                item = self._find(item.folder, item.number) or self._tokenize(item)
            self.catalog.add(item)
            yield item

    def read(self, chunk: Chunk, start: int, stop: int, rebuild: Callable[[Chunk], None] | None = None) -> np.ndarray:
        """Returns ids that have passed their checksum. `rebuild` may wrap `self.rebuild`, to run it in a thread."""
        rebuild = rebuild or self.rebuild
        for _ in range(_READ_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                file = self._open(chunk.folder, chunk.number, self.dtype)
                stored = self._verify(chunk, file)
                if stored == chunk:
                    return file.read(start, stop)
                if stored and self._may_change(chunk.folder):
                    # An old release misread this text. The chunk is cut or repeated to the length that it had then,
                    # so that the run keeps its place in all other chunks.
                    first = start % stored.tokens
                    return np.resize(file.read(first, first + stop - start), stop - start)
                log.warning("%s in the token cache is damaged, so it is tokenized again.", chunk.path)
            rebuild(chunk)
            self._open.cache_clear()
        raise UserError(f"The token cache keeps losing {chunk.path}. Set --data.cache-dir to a reliable disk.")

    def rebuild(self, lost: Chunk) -> None:
        """Tokenizes a chunk again. If its file has to be read from the start, its missing neighbours are made too."""
        folder = lost.folder
        if not self._rebuild_counts:
            log.info("The token cache lacks tokens that the run needs, so they are tokenized again.")
        reach = _NEIGHBOURS_TO_REBUILD * 2 ** self._rebuild_counts[folder]  # doubles, so that re-reading stays linear
        if lost.end and all(reading.is_seekable for reading in self._parts[folder]):
            reach = 0
        self._rebuild_counts[folder] += 1

        known = dict(enumerate(self.catalog.chunks(folder)))
        known[lost.number] = lost
        wanted = [number for number in known if abs(number - lost.number) <= reach]
        last = known[max(wanted)]
        text = None
        for text in self._read_text(folder, after=known.get(min(wanted) - 1), stop=last.end):
            is_missing = text.number in wanted and not self._find(folder, text.number)
            if is_missing or text.number == lost.number:
                self._tokenize(text, expected=known[text.number])
            if text.number == last.number:
                return
        # The text now ends earlier than the catalog says.
        if text is None or not self._may_change(folder):
            raise self._changed_error(folder)
        if text.number < lost.number:
            self._tokenize(text._replace(number=lost.number))

    def _may_change(self, folder: Path) -> bool:
        return self._parts[folder][0].tokens_may_change

    def _find(self, folder: Path, number: int) -> Chunk | None:
        try:
            return _ChunkFile(folder, number, self.dtype).read_header()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _verify(self, chunk: Chunk, file: "_ChunkFile") -> Chunk | None:
        """Returns what the file holds, or None if it is damaged. The checksum is computed once for each version."""
        version = file.version()
        verified_version, stored = self._verified.get(chunk, (None, None))
        if version != verified_version or stored is None:
            stored = file.read_header()
            if stored and zlib.crc32(file.read(0, stored.tokens).data) != stored.checksum:
                stored = None
            self._verified[chunk] = version, stored
        return stored

    def _list_work(self, part: Part, should_tokenize: ChunkFilter) -> Iterator[Chunk | _ChunkText | _EndOfPart]:
        """The data is opened only at the first missing chunk, so a run within the cache needs no network."""
        folder = self.folder_of(part)
        self._parts[folder] = part
        is_complete = self.catalog.is_complete(folder)  # asked first, since another thread may be adding chunks
        known = self.catalog.chunks(folder)
        yield from known
        if is_complete:
            return
        while chunk := self._find(folder, len(known)):
            known.append(chunk)
            yield chunk

        count = len(known)
        if _read_index(folder) != [chunk.tokens for chunk in known]:
            for text in self._read_text(folder, after=known[-1] if known else None):
                if text.number < count:
                    continue
                count += 1
                chunk = self._find(folder, text.number)
                if chunk:
                    yield chunk
                elif should_tokenize(folder, text.number):
                    yield text
        yield _EndOfPart(folder, count)

    def _read_text(self, folder: Path, after: Chunk | None, stop: Cursor | None = None) -> Iterator[_ChunkText]:
        """Yields the text of each chunk that follows `after`, or of all chunks if its end is not known."""
        first_number = 0
        start = Cursor()
        if after and after.end:
            first_number = after.number + 1
            start = after.end
        texts = chunks.chunks(self._parts[folder], self.tokenizer, start, stop)
        for number, (pieces, end) in enumerate(texts, first_number):
            yield _ChunkText(folder, number, pieces, end)

    def _tokenize(self, text: _ChunkText, expected: Chunk | None = None) -> Chunk:
        ids = chunks.tokenize(text.pieces, self.tokenizer, self.dtype)
        chunk = Chunk(text.folder, text.number, len(ids), zlib.crc32(ids.data), text.end)
        if expected and chunk != expected and not self._may_change(text.folder):
            raise self._changed_error(text.folder)
        self._write(chunk.path, _make_header(chunk, self.dtype) + ids.tobytes())
        return chunk

    def _write_index(self, end: _EndOfPart) -> None:
        if not self.catalog.finish_part(end.folder, end.chunk_count):
            return
        lengths = [chunk.tokens for chunk in self.catalog.chunks(end.folder)]
        if _read_index(end.folder) != lengths:
            files = [reading.file.location for reading in self._parts[end.folder]]
            self._write(end.folder / "index.json", json_bytes({"files": files, "tokens": lengths}))

    def _write(self, path: Path, content: bytes) -> None:
        try:
            write_bytes(path, content)
        except FileNotFoundError as error:
            raise UserError(f"The token cache {self.folder} was deleted during a write. Try again.") from error
        except OSError as error:
            raise UserError(
                f"Cannot write to the token cache {self.folder}: {error}. Free some space, or set --data.cache-dir."
            ) from error

    def _changed_error(self, folder: Path) -> UserError:
        return UserError(
            f"The token cache has lost tokens of {self._parts[folder][0].file.location}, and tokenizing the file again "
            "gives different ones. Restore the file, or install the version of tokenizers that launches.jsonl names."
        )


class _ChunkFile:
    """An open chunk. It is not memory-mapped, since a mapped file that is truncated would kill the process."""

    def __init__(self, folder: Path, number: int, dtype: np.dtype) -> None:
        self._folder = folder
        self._number = number
        self._dtype = dtype
        self._descriptor = os.open(_chunk_path(folder, number), os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def version(self) -> tuple[int, int, int]:
        """Returns a value that changes whenever the file does."""
        status = os.fstat(self._descriptor)
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read_header(self) -> Chunk | None:
        """Returns None if the header is damaged or has no checksum, or if the file has the wrong size."""
        header = os.pread(self._descriptor, _HEADER_BYTES, 0)
        match = _HEADER_FIELDS.search(header)
        if match is None:
            return None
        tokens, checksum, *end = match.groups()
        chunk = Chunk(self._folder, self._number, int(tokens), int(checksum, 16), Cursor(*map(int, end)))
        has_right_size = os.fstat(self._descriptor).st_size == _HEADER_BYTES + chunk.tokens * self._dtype.itemsize
        if has_right_size and header == _make_header(chunk, self._dtype):
            return chunk
        return None

    def read(self, start: int, stop: int) -> np.ndarray:
        id_size = self._dtype.itemsize
        content = os.pread(self._descriptor, (stop - start) * id_size, _HEADER_BYTES + start * id_size)
        return np.frombuffer(content, self._dtype)


def _chunk_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06d}.npy"


def _make_header(chunk: Chunk, dtype: np.dtype) -> bytes:
    """Returns a header that `np.load` accepts, with the checksums in a comment."""
    assert chunk.end is not None
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': ({chunk.tokens},), }}"
    text += f"#{chunk.checksum:08x} {chunk.end.file} {chunk.end.document} {chunk.end.pieces} "
    header_checksum = zlib.crc32(f"{chunk.folder.name} {chunk.number} {text}".encode())
    text += f"{header_checksum:08x}"
    return (b"\x93NUMPY\x01\x00\x76\x00" + text.encode()).ljust(_HEADER_BYTES - 1) + b"\n"


def _read_index(folder: Path) -> list[int] | None:
    """Returns the length of each chunk, or None if the part is not complete or its index is damaged."""
    try:
        return json.loads((folder / "index.json").read_bytes())["tokens"]
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return None

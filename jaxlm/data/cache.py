"""The token cache: immutable chunks of ids on disk, one folder for each part of a source.

A chunk appears by a rename, and has the same bytes whoever writes it. So processes share a cache without locks,
and a killed one leaves nothing to repair.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.data import chunks
from jaxlm.data.readers.documents import Document, Reading
from jaxlm.data.sources import Source
from jaxlm.errors import UserError
from jaxlm.files import atomic, cache_root, json_bytes, local, write_bytes
from jaxlm.tokenizer.base import Tokenizer

FORMAT_VERSION = 1
PART_BYTES = 2**26
_NPY_HEADER_BYTES = 128

Part = list[Reading]
"""Files that are read in one go: a large or remote one alone, small ones together."""


class Chunk(NamedTuple):
    path: Path
    tokens: int


def parts(source: Source) -> list[Part]:
    grouped: list[Part] = []
    filled = PART_BYTES
    for reading in source.readings:
        size = PART_BYTES if reading.file.remote else reading.file.size or 0
        if filled + size > PART_BYTES or not grouped:
            grouped.append([])
            filled = 0
        grouped[-1].append(reading)
        filled += size
    return grouped


def documents(part: Part, tokenizer: Tokenizer | None) -> Iterator[Document]:
    return (document for reading in part for document in reading.documents(tokenizer))


class TokenCache:
    def __init__(self, folder: str | None, tokenizer: Tokenizer) -> None:
        self.folder = local(folder) if folder else cache_root() / "tokens"
        self.tokenizer = tokenizer

    def chunks(self, part: Part, mine: Callable[[int], bool] = lambda index: True) -> Iterator[Chunk]:
        """The part's chunks in order. Those not yet on disk are tokenized on the way, or left out unless `mine`."""
        folder = self._folder(part)
        lengths: list[int | None] = []
        listed = _read_index(folder)
        # The text is opened only at the first gap, so a run within what is cached needs neither disk nor network.
        while chunk := self._find_chunk(folder, len(lengths), listed):
            lengths.append(chunk.tokens)
            yield chunk
        if listed is not None and len(lengths) == len(listed):
            return
        for index, text in enumerate(chunks.chunks(documents(part, self.tokenizer))):
            if index < len(lengths):
                continue
            chunk = self._find_chunk(folder, index, None)
            if chunk is None and mine(index):
                chunk = _store(folder, index, chunks.tokenize(text, self.tokenizer))
            lengths.append(chunk.tokens if chunk else None)
            if chunk:
                yield chunk
        if None not in lengths:
            write_bytes(
                folder / "index.json", json_bytes({"files": [r.file.location for r in part], "tokens": lengths})
            )

    def _find_chunk(self, folder: Path, index: int, listed: list[int] | None) -> Chunk | None:
        """The chunk, unless it is missing or cut short."""
        path = folder / f"{index:06d}.npy"
        try:
            if listed is None:
                return Chunk(path, len(np.load(path, mmap_mode="r")))
            # A stat is far cheaper than opening each of a hundred thousand chunks.
            tokens = (path.stat().st_size - _NPY_HEADER_BYTES) / np.dtype(self.tokenizer.dtype).itemsize
            return Chunk(path, listed[index]) if listed[index : index + 1] == [tokens] else None
        except (FileNotFoundError, NotADirectoryError, ValueError, EOFError):
            return None

    def _folder(self, part: Part) -> Path:
        files = [(r.file.location, r.file.version, r.column, r.split, r.encoding, r.pad_id, r.bin_dtype) for r in part]
        key = json.dumps([self.tokenizer.fingerprint, chunks.CHUNK_CHARACTERS, chunks.PIECE_CHARACTERS, files])
        return self.folder / f"v{FORMAT_VERSION}" / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read_index(folder: Path) -> list[int] | None:
    """The length of each chunk, once the part is complete."""
    try:
        return json.loads((folder / "index.json").read_bytes())["tokens"]
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _store(folder: Path, index: int, ids: np.ndarray) -> Chunk:
    path = folder / f"{index:06d}.npy"
    try:
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.save(file, ids)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error}. Free some space, or set --data.cache-dir.") from error
    return Chunk(path, len(ids))

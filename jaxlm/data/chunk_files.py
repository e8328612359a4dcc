"""A chunk of the token cache on disk: a `.npy` file that checks itself.

A comment in its header holds the CRC-32 of the ids, where in the text the chunk ends, and a CRC-32 of all that and of
its name. jaxlm 0.1 wrote no comment, so only the length of its chunks can be checked.
"""

import os
import re
import weakref
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxlm.data.chunks import Cursor
from jaxlm.files import write_bytes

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

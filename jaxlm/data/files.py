"""A file of data, wherever it is kept."""

import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import zstandard

from jaxlm.data.remote import RemoteFile
from jaxlm.errors import UserError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **{f".{name}": name for name in ("json", "csv", "tsv", "parquet", "arrow", "npy", "bin", "pt")},
}
ID_FORMATS = ("npy", "bin", "pt")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")
_REMOTE_READ_BYTES = 2**22


@dataclass(frozen=True)
class DataFile:
    location: str
    """An absolute path, a URL, or the name of a file in memory."""
    version: str
    """Changes whenever the content may have."""
    size: int | None = None
    content: bytes | None = field(default=None, repr=False)

    @property
    def remote(self) -> bool:
        return "://" in self.location

    @property
    def name(self) -> PurePosixPath:
        """The last part of the location, less a suffix for compression."""
        name = PurePosixPath(urlsplit(self.location).path if self.location.startswith("http") else self.location)
        return PurePosixPath(name.stem if name.suffix.lower() in _COMPRESSED else name.name)

    @property
    def format(self) -> str | None:
        return FORMATS.get(self.name.suffix.lower())

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """The bytes, unpacked if they begin as gzip or zstd do."""
        try:
            with self._open_raw() as file:
                magic = file.peek(4)[:4]
                if magic[:3] == b"\x1f\x8b\x08":
                    yield gzip.GzipFile(fileobj=file)
                elif magic == b"\x28\xb5\x2f\xfd":
                    yield io.BufferedReader(_Zstd(file))
                else:
                    yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise UserError(f"{self.location} is damaged or cut short ({error}). Fetch it again.") from error
        except OSError as error:
            raise UserError(f"Cannot read {self.location}: {error.strerror or error}.") from error

    def _open_raw(self) -> io.BufferedReader:
        if self.content is not None:
            return io.BufferedReader(io.BytesIO(self.content))
        if self.remote:
            # The Parquet reader asks for just the ranges that it needs.
            return io.BufferedReader(RemoteFile(self.location), 16 if self.format == "parquet" else _REMOTE_READ_BYTES)
        return Path(self.location).open("rb")


class _Zstd(io.RawIOBase):
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._frame: Any = None
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            packed = (self._frame and self._frame.unused_data) or self._file.read(2**14)
            if not packed:
                if between_frames:
                    return 0
                raise EOFError("it ends within a frame")
            if between_frames:
                self._frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

"""A file of data, wherever it is kept."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from jaxlm.data.readers.remote import RemoteFile
from jaxlm.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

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
                    yield zstd.ZstdFile(file, options={zstd.DecompressionParameter.window_log_max: 31})
                else:
                    yield file
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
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
